"""Model types that need special handling. Importing this needs no torch."""

VISION_LANGUAGE_MODEL_TYPES = ("idefics3", "smolvlm")
"""The values of `model_type` for reasoners that receive images as well as text."""
