"""Planning by search in a memory."""
