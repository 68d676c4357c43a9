"""Benchmarks of popseg against a literal implementation of the papers. This package is not installed."""
