"""Reads the class list files that annotation tools export with masks and YOLO labels."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from popseg_datasets.custom.class_names import IGNORE_LABEL
from popseg_datasets.custom.file_tree import FileTree
from popseg_datasets.custom.schema import COLOUR_OFFSET
from popseg_datasets.id_lists import read_text
from popseg_datasets.source import DataError

_FILE_NAMES = (
    "class_names.txt", "classes.txt", "labelmap.txt", "label_colors.txt", "_classes.csv", "classes.csv",
    "class_dict.csv", "labels_class_dict.csv", "labels.txt", "obj.names", "classes.names",
)  # fmt: skip
_NAME, _RGB = r"(?P<name>.+?)", r"(?P<red>\d{1,3})[\s,;]+(?P<green>\d{1,3})[\s,;]+(?P<blue>\d{1,3})"
_LINE_PATTERNS = (
    rf"{_NAME}\s*[:,;\t]\s*{_RGB}(?::.*)?",  # CVAT's labelmap.txt, and class_dict.csv.
    rf"{_RGB}[\s,;]+{_NAME}",  # CamVid's label_colors.txt.
    rf"(?P<value>\d{{1,5}})\s*[:,;\s]\s*{_NAME}",  # Roboflow's _classes.csv.
    rf"{_NAME}\s*[:,;\t]\s*(?P<value>\d{{1,5}})",
)


class ClassList(NamedTuple):
    origin: str
    name_by_value: dict[int, str]
    """The class name of each mask value or encoded colour."""
    has_explicit_values: bool
    """Whether the file states the values. Otherwise they are its 0-based line indices."""


def find_class_list(tree: FileTree) -> ClassList | None:
    files = [file for file in tree.files if file.name.lower() in _FILE_NAMES]
    if not files:
        return None
    file = min(files, key=lambda file: (_FILE_NAMES.index(file.name.lower()), len(file.parts)))
    return _read_class_list(tree.root / file, file.as_posix())


def _read_class_list(file: Path, origin: str) -> ClassList:
    lines = [line for text in read_text(file).splitlines() if (line := text.strip()) and line[0] != "#"]
    is_table = file.suffix.lower() == ".csv"
    if is_table:
        lines = [",".join(row).rstrip(",;") for row in csv.reader(line[:1000] for line in lines)]
        lines = lines[bool(lines) and not re.search(r"\d", lines[0]) :]  # Without the header.
    for pattern in _LINE_PATTERNS:
        matches = [match.groupdict() for line in lines if (match := re.fullmatch(pattern, line[:1000]))]
        if lines and len(matches) == len(lines):
            name_by_value = {_parse_value(match): match["name"] for match in matches}
            if len(name_by_value) < len(matches):
                raise DataError(f"{file} gives one value to several classes. Give each class its own.")
            return ClassList(origin, name_by_value, has_explicit_values=True)
    if not lines or is_table:
        raise DataError(f"{file} is not a class list. Write NAME, VALUE,NAME or NAME,R,G,B on each line.")
    return ClassList(origin, dict(enumerate(lines, -(lines[0] == IGNORE_LABEL))), has_explicit_values=False)


def _parse_value(fields: dict[str, str]) -> int:
    if "value" in fields:
        return int(fields["value"])
    return COLOUR_OFFSET + (int(fields["red"]) << 16 | int(fields["green"]) << 8 | int(fields["blue"]))
