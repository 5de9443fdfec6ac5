"""The baselines of the WorMI paper."""
