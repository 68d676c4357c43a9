"""Finds the external methods that `--methods` names."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from orchestrator.errors import InputError, build_unknown_name_error
from popseg_models.external.loading import load_method
from popseg_models.external.source import MethodError, MethodSource, read_entry_point, read_method_file
from popseg_models.methods.table import METHODS

ENTRY_POINT_GROUP = "popseg.methods"


def is_method_file(entry: str) -> bool:
    return entry.endswith(".py")


def get_method_name(entry: str) -> str:
    return Path(entry).stem if is_method_file(entry) else entry


def load_external_method(entry: str) -> MethodSource:
    """Executes a Python file, or the module of an entry point with that name. Returns its source."""
    try:
        if is_method_file(entry):
            source = read_method_file(Path(entry).expanduser().absolute())
        else:
            installed = entry_points(group=ENTRY_POINT_GROUP)
            if entry not in installed.names:
                raise build_unknown_name_error("method", entry, [*METHODS, *installed.names, "FILE.py"])
            source = read_entry_point(installed[entry])
        if source.name in METHODS or "." in source.name or "@" in source.name:
            raise InputError(
                f"{entry} cannot name a method: {source.name!r} is built in, or contains . or @. Rename it."
            )
        load_method(source)
    except MethodError as error:
        raise InputError(f"Cannot load the method {get_method_name(entry)}: {error}") from error
    return source


def load_external_methods(entries: Iterable[str]) -> tuple[MethodSource, ...]:
    sources: dict[str, MethodSource] = {}
    for source in (load_external_method(entry) for entry in entries if entry not in METHODS):
        if (other := sources.setdefault(source.name, source)).digest != source.digest:
            raise InputError(
                f"{other.files[0].path} and {source.files[0].path} would both be the method {source.name}. "
                "Rename one."
            )
    return tuple(sources.values())
