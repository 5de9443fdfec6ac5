"""World models on disk, their prototypes, and retrieval."""
