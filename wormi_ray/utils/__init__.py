"""Errors and progress reporting, which every package uses."""
