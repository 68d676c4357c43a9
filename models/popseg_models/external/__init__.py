"""Methods that are not part of popseg: a Python file, or a module of an installed package."""
