"""Names the compared run directories, and keeps the output directory apart from them."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from orchestrator.errors import InputError
from orchestrator.storage.files import Location, parse_location


def normalize_location(text: str) -> Location:
    location = parse_location(text)
    return location.resolve() if isinstance(location, Path) else location


def name_locations(texts: Sequence[str]) -> dict[str, Location]:
    """Returns each distinct location by its path below the common parent of all, or else by its URL."""
    locations = list({str(location): location for location in map(normalize_location, texts)}.values())
    if len({type(location) for location in locations}) > 1:
        return {str(location): location for location in locations}
    paths = [PurePosixPath(str(location)) for location in locations]
    parent = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(parent)): location for path, location in zip(paths, locations, strict=True)}


def check_output_directory(output_directory: Location, run_locations: Sequence[Location]) -> None:
    """Raises `InputError` if `output_directory` is a file, or if writing there would modify a run."""
    if isinstance(output_directory, Path) and output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--out {output_directory} is a file. Give a directory.")
    tables_directory = PurePosixPath(str(normalize_location(str(output_directory / "tables"))))
    is_in_run = any(tables_directory.is_relative_to(str(location)) for location in run_locations)
    if is_in_run or (output_directory / "run.json").exists():
        raise InputError(
            f"--out {output_directory} would write into a run directory. Give another directory."
        )
