"""Benchmarks of each feature against its fastest baseline, with a check that their results agree."""
