"""Exact and approximate nearest-neighbor search over latent vectors."""
