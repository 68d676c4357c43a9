"""Sweeps and searches from planning to the report."""
