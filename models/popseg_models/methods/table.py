"""The built-in methods. Deleting a package and its line here removes its methods."""

from importlib import import_module

from popseg_models.spec import MethodSpec

_PACKAGES = (
    "pop",
    "ft",
    "capl",
    "bam",
    "panet",
    "pfenet",
    "canet",
    "diam",
    "bcm",
    "pop_mine",
    "pop_adapt",
    "linear",
)

METHODS: dict[str, MethodSpec] = {
    name: spec
    for package in _PACKAGES
    for name, spec in import_module(f"{__package__}.{package}.spec").METHODS.items()
}

DEFAULT_METHOD = "pop"
"""Supplies the base model of `popseg train`, and of an external method that declares none."""
ADAPT_METHOD = "pop-adapt"
"""Supplies the update of `popseg adapt`."""
