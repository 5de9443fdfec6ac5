"""Agents, environments, and the loops that step them."""
