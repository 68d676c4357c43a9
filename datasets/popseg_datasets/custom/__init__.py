"""Custom datasets, described by a YAML file or discovered in a directory."""
