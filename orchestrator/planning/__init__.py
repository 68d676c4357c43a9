"""The grid of trials, the jobs behind it, and their estimated cost. Imports no PyTorch."""
