"""Losses and tensor operations that several methods share."""
