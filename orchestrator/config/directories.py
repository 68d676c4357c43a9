"""Resolves the location and budget of the feature cache on the node that calls these functions."""

import os
from pathlib import Path
from string import Template

from orchestrator.config.machine import get_cache_directory
from orchestrator.config.settings import ResourceSettings
from orchestrator.errors import InputError

_VARIABLE_NAME = "POPSEG_FEATURE_CACHE"
# Eviction is confined to this subdirectory, so the configured directory may contain the user's own files.
_SUBDIRECTORY_NAME = "popseg-features"


def get_feature_cache_directory(resources: ResourceSettings) -> Path:
    """Returns the directory of the feature caches, with `~` and this node's environment variables expanded.

    An unset variable stays in the result, as a login node may lack one that the compute nodes have.
    """
    if not (location := _get_configured_location(resources)):
        return get_cache_directory() / "banks"
    variables = {name: value for name, value in os.environ.items() if value}
    expanded = os.path.expanduser(Template(location).safe_substitute(variables))  # noqa: PTH111 (never raises)
    directory = Path(expanded, _SUBDIRECTORY_NAME)
    return directory if _list_unset_variables(location) else directory.absolute()


def get_feature_cache_budget_gb(resources: ResourceSettings) -> float:
    """Returns `resources.bank_gb` if the user set it, or else this node's POPSEG_FEATURE_CACHE_GB."""
    text = os.environ.get("POPSEG_FEATURE_CACHE_GB")
    if not text or "bank_gb" in resources.model_fields_set:
        return resources.bank_gb
    try:
        return ResourceSettings.model_validate({"bank_gb": text}).bank_gb
    except ValueError as error:
        raise InputError(
            f"POPSEG_FEATURE_CACHE_GB is {text!r}, but must be a non-negative number."
        ) from error


def check_feature_cache_variables(resources: ResourceSettings) -> None:
    """Raises `InputError` if the location refers to an environment variable that is unset or empty here."""
    location = _get_configured_location(resources)
    if unset_names := _list_unset_variables(location):
        source = _get_location_source(resources)
        raise InputError(
            f"{source} is {location}, but the environment variable {unset_names[0]} is not set on this "
            f"node. Set it, or change {source}."
        )


def check_feature_cache_outside(data_root: Path | None, resources: ResourceSettings) -> None:
    """Raises `InputError` if the configured location is inside `data_root` on this node."""
    if not data_root or not _get_configured_location(resources):
        return
    directory = get_feature_cache_directory(resources)
    if directory.is_absolute() and directory.resolve().is_relative_to(data_root.resolve()):
        raise InputError(
            f"The feature cache {directory} is inside the data root {data_root}, which is never written to. "
            f"Change {_get_location_source(resources)}."
        )


def _get_configured_location(resources: ResourceSettings) -> str:
    return resources.feature_cache or os.environ.get(_VARIABLE_NAME, "")


def _get_location_source(resources: ResourceSettings) -> str:
    is_from_environment = not resources.feature_cache and os.environ.get(_VARIABLE_NAME)
    return _VARIABLE_NAME if is_from_environment else "resources.feature_cache"


def _list_unset_variables(location: str) -> list[str]:
    return [name for name in Template(location).get_identifiers() if not os.environ.get(name)]
