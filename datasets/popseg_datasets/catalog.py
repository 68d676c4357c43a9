"""The table of built-in datasets, and the listing of a dataset's samples."""

import os
from pathlib import Path

from filelock import FileLock

from popseg_datasets.builtin import ade20k, coco, coco_to_voc, shapes, voc
from popseg_datasets.download import download_archives
from popseg_datasets.source import DataError, DatasetSpec, Listing, ProgressCallback

BUILTIN_DATASETS = {
    dataset_spec.name: dataset_spec
    for dataset_spec in (
        shapes.DATASET_SPEC,
        voc.DATASET_SPEC,
        voc.VOC_10I_SPEC,
        coco.DATASET_SPEC,
        coco_to_voc.DATASET_SPEC,
        ade20k.DATASET_SPEC,
    )
}


def is_custom_dataset(dataset: str, base_directory: Path = Path()) -> bool:
    """Returns whether `dataset` names a dataset file, or a directory relative to `base_directory`.

    A built-in name takes precedence over a directory of that name.
    """
    if dataset.lower().endswith((".yaml", ".yml")):
        return True
    if not dataset or dataset in BUILTIN_DATASETS:
        return False
    expanded = os.path.expanduser(dataset)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return (base_directory / expanded).is_dir()


def get_dataset_directory(dataset_spec: DatasetSpec, cache_directory: Path) -> Path:
    """Returns the directory into which the dataset is downloaded or generated if there is no data root."""
    return cache_directory / "data" / ("" if dataset_spec.transfer else dataset_spec.family)


def needs_download(dataset_spec: DatasetSpec, root: Path | None, cache_directory: Path) -> bool:
    return root is None and any(
        part.archives and not (get_dataset_directory(part, cache_directory) / ".ready").exists()
        for part in dataset_spec.parts
    )


def open_listing(
    dataset_spec: DatasetSpec,
    root: Path | None,
    cache_directory: Path,
    progress: ProgressCallback,
    archive_directory: Path | None = None,
) -> Listing:
    """Lists the samples under `root`, without writing to it.

    If there is no data root, the dataset is downloaded or generated in `cache_directory`. Archives that are
    in `archive_directory` are not downloaded.
    """
    if (root := root or dataset_spec.root) is None:
        for part in dataset_spec.parts:
            _ensure_cached_dataset(
                part, get_dataset_directory(part, cache_directory), progress, archive_directory
            )
        root = get_dataset_directory(dataset_spec, cache_directory)
    elif not root.is_dir():
        raise DataError(f"The data root {root} is not a directory. Correct or omit --data-root.")
    return dataset_spec.list_samples(root.resolve(), cache_directory / "masks", progress)


def _ensure_cached_dataset(
    dataset_spec: DatasetSpec, directory: Path, progress: ProgressCallback, archive_directory: Path | None
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        if not (directory / ".ready").exists():
            if dataset_spec.generate:
                dataset_spec.generate(directory)
            download_archives(dataset_spec.archives, directory, progress, archive_directory)
            (directory / ".ready").touch()
