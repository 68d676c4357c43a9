"""Base training and novel updates, on one training loop."""
