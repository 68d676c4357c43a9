"""Prediction, confusion matrices and metrics."""
