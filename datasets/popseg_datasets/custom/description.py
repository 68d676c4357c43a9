"""Reads the description of a custom dataset from a dataset file or a directory."""

from pathlib import Path

from popseg_datasets.custom import discovery
from popseg_datasets.custom.parsing import parse_description
from popseg_datasets.custom.schema import DatasetDescription
from popseg_datasets.source import DataError
from popseg_datasets.yaml_text import read_yaml


def read_description(path: Path, *, hold_out: bool = True) -> DatasetDescription:
    """Reads a dataset file, or discovers the layout of a directory or around YOLO's data.yaml.

    With `hold_out`, a directory that has no validation split gets one.
    """
    if path.is_dir():
        return discovery.discover_description(path, hold_out=hold_out)
    document = read_yaml(path, DataError, typed=False)
    if discovery.is_yolo_config(document):
        return discovery.discover_description(path.parent, hold_out=hold_out, yolo_file=path)
    return parse_description(document, path)
