"""Opens a dataset for the API functions."""

import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.config.machine import get_cache_directory
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import find_dataset_spec
from popseg_datasets import catalog
from popseg_datasets.index import DatasetIndex, build_index
from popseg_datasets.source import DatasetSpec, ProgressCallback


def ignore_progress(label: str, done: int, total: int) -> None:
    """Does nothing. It is the default `progress` callback."""


def open_dataset(
    dataset: str | os.PathLike[str],
    data_root: str | os.PathLike[str] | None,
    progress: ProgressCallback,
    *,
    hold_out: bool = True,
    skip_unreadable: Sequence[str] = (),
    bands: tuple[int, ...] | None = None,
) -> tuple[DatasetSpec, DatasetIndex]:
    """Returns the spec and index of `dataset`.

    With `hold_out`, a validation split is held out of a directory that has none. `bands` applies if the
    dataset selects none. `skip_unreadable` has the meaning of the setting `data.skip_unreadable`.
    """
    dataset_spec, cache_directory = (
        find_dataset_spec(os.fspath(dataset), hold_out=hold_out),
        get_cache_directory(),
    )
    if transfer := dataset_spec.transfer:
        raise InputError(
            f"{dataset_spec.name} is only for sweeps. "
            f"Give --dataset {transfer.source.name} or {transfer.target.name}."
        )
    if bands and dataset_spec.select_bands:
        dataset_spec = dataset_spec.select_bands(bands)
    listing = catalog.open_listing(
        dataset_spec, Path(data_root).expanduser() if data_root else None, cache_directory, progress
    )
    return dataset_spec, build_index(
        dataset_spec, listing, cache_directory / "indexes", progress, skip_unreadable
    )
