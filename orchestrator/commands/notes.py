"""Prints how a dataset directory was interpreted."""

import sys
from pathlib import Path


def print_dataset_notes(dataset: str, *, hold_out: bool = True) -> None:
    """Prints the notes of layout discovery for `dataset` to stderr, such as a held-out split."""
    from popseg_datasets.catalog import is_custom_dataset  # `--help` need not import the datasets.
    from popseg_datasets.custom.description import read_description

    if is_custom_dataset(dataset):
        for note in read_description(Path(dataset).expanduser().absolute(), hold_out=hold_out).notes:
            print(f"Note: {note}", file=sys.stderr)
