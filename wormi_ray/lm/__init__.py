"""A method-independent inference and training runtime for causal language models."""
