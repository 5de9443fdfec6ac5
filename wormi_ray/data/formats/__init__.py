"""Imports episodes from external formats, and exports them to Minari."""
