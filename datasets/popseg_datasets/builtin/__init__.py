"""The benchmark datasets and the synthetic shapes dataset."""
