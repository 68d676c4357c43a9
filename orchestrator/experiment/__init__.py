"""Resolves a recipe, an experiment file and options into each method's settings."""
