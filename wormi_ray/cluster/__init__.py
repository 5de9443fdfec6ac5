"""Ray integration. No other package imports Ray."""
