"""popseg: plans experiments, runs them on Ray and reports their results."""

__version__ = "0.1.0"
