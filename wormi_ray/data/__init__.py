"""Episode datasets, their actions and frames, and conversions from and to other formats."""
