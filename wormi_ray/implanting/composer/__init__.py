"""Compound attention (equations 5 to 8) and its meta-learning (equation 9)."""
