"""Next-state prediction by search in a memory."""
