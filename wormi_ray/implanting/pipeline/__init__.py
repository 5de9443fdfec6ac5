"""How a run of the implanting method is built and loaded."""
