"""Typed settings and their YAML form. Data only: nothing here starts a simulator or a model."""
