"""The baseline of the search paper."""
