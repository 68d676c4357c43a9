"""One package for each family of methods: `spec.py` declares them, and `head.py` computes."""
