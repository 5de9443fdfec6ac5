"""The experiments of zero-shot world models by search in memory."""
