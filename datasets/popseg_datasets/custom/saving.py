"""Rendering a description as a dataset file."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from popseg_datasets.custom.schema import PATH_KEYS, SPLITS, DatasetDescription


def render_description(description: DatasetDescription, destination: Path) -> str:
    """Returns YAML text that gives the same dataset when it is read from the file `destination`."""
    root, directory = description.root.resolve(), destination.expanduser().absolute().parent.resolve()

    def relocate_path(text: str) -> str:
        path = root / Path(text).expanduser()
        is_nearby = path.is_relative_to(directory) or directory.is_relative_to(root)
        return Path(os.path.relpath(path, directory) if is_nearby else path).as_posix()

    document = {key: _convert_integers(value) for key, value in description.document.items()}
    for split in SPLITS[:1] if description.holdout else description.sources:
        entries = [
            {
                key: relocate_path(text) if key in PATH_KEYS else text
                for key, text in source.build_document().items()
            }
            for source in description.sources[split]
        ]
        document[split] = entries if len(entries) > 1 else entries[0]
    if description.instances:
        document["instances"] = True
    comments = "".join(
        "# " + "".join(character if character.isprintable() else " " for character in note) + "\n"
        for note in description.notes
    )
    return comments + yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=110)


def _convert_integers(value: Any) -> Any:
    """Replaces decimal strings by integers, which YAML writes without quotes."""
    if isinstance(value, dict):
        return {_convert_integers(key): _convert_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_integers(item) for item in value]
    return int(value) if re.fullmatch("0|-?[1-9][0-9]{0,9}", value) else value
