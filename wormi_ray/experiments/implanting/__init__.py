"""The experiments of WorMI."""
