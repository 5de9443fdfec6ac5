"""Text episodes as training samples."""
