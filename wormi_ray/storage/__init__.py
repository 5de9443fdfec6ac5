"""Atomic writes, checksums, paths and URIs."""
