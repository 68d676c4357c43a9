"""Typed settings, recipes, protocols, and the machine that a command runs on."""
