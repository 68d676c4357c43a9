"""Reports a dataset's class statistics and all of its problems."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from orchestrator.api.classes import append_classes
from orchestrator.api.data import ignore_progress
from orchestrator.api.model import PathLike
from orchestrator.api.overlays import append_legend, draw_overlay
from orchestrator.config.machine import get_cache_directory
from orchestrator.config.settings import UpdateSettings
from orchestrator.errors import InputError, OutputError
from orchestrator.experiment.resolve import find_dataset_spec
from orchestrator.storage.outputs import write_png
from popseg_datasets import catalog
from popseg_datasets.custom.description import DatasetDescription, read_description
from popseg_datasets.custom.listing import (
    DatasetInspection,
    build_dataset_spec,
    group_problems,
    inspect_dataset,
)
from popseg_datasets.custom.saving import render_description
from popseg_datasets.index import DatasetIndex, Split, build_index, skip_samples
from popseg_datasets.source import DatasetSpec, ProgressCallback

_SHEET_IMAGE_COUNT, _SHEET_COLUMN_COUNT, _TILE_SIZE = 24, 6, 240
NO_CLASS_PROBLEM = "No training image shows any class."


class ClassCounts(NamedTuple):
    name: str
    train_images: int
    train_pixels: int
    eligible_supports: int
    val_images: int
    val_pixels: int


@dataclass(frozen=True)
class Findings:
    train_images: int
    val_images: int
    classes: list[ClassCounts]
    """The counts of each class, over the images that have no problem."""
    problems: list[str]
    """Errors that make the other API functions reject the dataset."""
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    """How the dataset was interpreted: its layout, mask values and pixel scaling."""
    output_errors: list[str] = field(default_factory=list)
    """The errors that prevented writing `sheet` or `save`."""
    written: list[Path] = field(default_factory=list)
    """The paths of `sheet` and `save`, if they were written."""


def check(
    dataset: PathLike,
    *,
    data_root: PathLike | None = None,
    sheet: PathLike | None = None,
    save: PathLike | None = None,
    skip_unreadable: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> Findings:
    """Returns the statistics, problems and warnings of `dataset`.

    `sheet` is a PNG file to write, with sample masks overlaid on their images. `save` is a new YAML file to
    write, with the inferred dataset description. `skip_unreadable` has the meaning of the setting
    `data.skip_unreadable`.
    """
    cache_directory, root = (
        get_cache_directory(),
        Path(data_root).expanduser().absolute() if data_root else None,
    )
    description = None
    if catalog.is_custom_dataset(os.fspath(dataset)):
        description = read_description(Path(dataset).expanduser().absolute())
        description = replace(description, root=root or description.root)
        dataset_spec = build_dataset_spec(description)
        inspection = inspect_dataset(
            description, description.root.resolve(), cache_directory / "masks", progress
        )
    elif save:
        raise InputError(f"{dataset} is built in, so it has no description to save. Leave out --save.")
    else:
        dataset_spec = find_dataset_spec(os.fspath(dataset))
        inspection = DatasetInspection(
            catalog.open_listing(dataset_spec, root, cache_directory, progress), [], [], []
        )
    listing, skipped = skip_samples(dataset_spec, inspection.listing, skip_unreadable)
    index = build_index(dataset_spec, replace(listing, rejected=()), cache_directory / "indexes", progress)
    problems = inspection.problems + group_problems(listing.rejected)
    notes = [*(description.notes if description else ()), *inspection.notes]
    if skipped:
        notes.append(f"Left out as unreadable: {', '.join(skipped)}.")
    if len(index.train) and (empty_class_ids := list_empty_classes(index.train)):
        if len(empty_class_ids) < len(dataset_spec.classes) - 1:
            empty_names = ", ".join(dataset_spec.classes[class_id] for class_id in empty_class_ids)
            notes.append(f"train leaves out classes with no pixel: {empty_names}.")
        elif not problems:
            problems.append(f"{NO_CLASS_PROBLEM} Compare the masks' values with classes and ignore.")
    counts = _count_classes(dataset_spec, index)
    warnings = inspection.warnings + [
        f"No training image shows {class_info.name}."
        for class_info in counts
        if len(index.train) and not class_info.train_images
    ]
    warnings += [
        f"No validation image shows {class_info.name}."
        for class_info in counts
        if len(index.val) and not class_info.val_images
    ]
    findings = Findings(len(index.train), len(index.val), counts, problems, warnings, notes)
    if sheet and len(sheet_split := index.train or index.val):
        with _record_output(Path(sheet).expanduser(), findings) as file:
            write_png(_draw_contact_sheet(dataset_spec, sheet_split), file, "sheet")
    if save and description:
        with _record_output(Path(save).expanduser(), findings) as file:
            _save_description(description, file)
    return findings


def list_empty_classes(split: Split) -> list[int]:
    """Returns the classes, besides the background, that no pixel has."""
    return (np.flatnonzero(~split.areas[:, 1:].any(0)) + 1).tolist()


@contextmanager
def _record_output(file: Path, findings: Findings) -> Iterator[Path]:
    """Records whether `file` was written, so that a failure does not discard the findings."""
    try:
        yield file
    except OutputError as error:
        findings.output_errors.append(str(error))
    except OSError as error:
        findings.output_errors.append(f"Cannot write {file} ({error.strerror}). Choose another path.")
    else:
        findings.written.append(file)


def _save_description(description: DatasetDescription, file: Path) -> None:
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise OutputError(f"--save {file} must end in .yaml, or --dataset would not accept it.")
    if file.exists():
        raise OutputError(f"{file} already exists, and is not replaced. Remove it, or change --save.")
    content = render_description(description, file.absolute()).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("xb") as stream:
        stream.write(content)


def _count_classes(dataset_spec: DatasetSpec, index: DatasetIndex) -> list[ClassCounts]:
    train, val, min_area = index.train.areas, index.val.areas, UpdateSettings.model_fields["min_area"].default
    columns = [(train > 0).sum(0), train.sum(0), (train >= min_area).sum(0), (val > 0).sum(0), val.sum(0)]
    rows = [
        ClassCounts(name, *row)
        for name, row in zip(dataset_spec.classes, np.array(columns).T.tolist(), strict=True)
    ]
    return rows[not dataset_spec.has_background :]


def _draw_contact_sheet(dataset_spec: DatasetSpec, split: Split) -> Image.Image:
    """Returns a grid of mask overlays, for the images of `split` that together cover the most classes."""
    subset = DatasetIndex(split, split, False, False).limit_validation(_SHEET_IMAGE_COUNT).val
    classes = append_classes([], dataset_spec, range(len(dataset_spec.classes)))
    classes = [
        class_info.model_copy(update={"value": class_id}) for class_id, class_info in enumerate(classes)
    ]
    tiles = [
        draw_overlay(*subset.read_sample(image_index), classes, _TILE_SIZE)
        for image_index in range(len(subset))
    ]
    width, height = (4 + max(sides) for sides in zip(*(tile.size for tile in tiles), strict=True))
    sheet = Image.new(
        "RGB",
        (width * min(len(tiles), _SHEET_COLUMN_COUNT), height * -(-len(tiles) // _SHEET_COLUMN_COUNT)),
        "white",
    )
    for tile_index, tile in enumerate(tiles):
        sheet.paste(
            tile, (tile_index % _SHEET_COLUMN_COUNT * width, tile_index // _SHEET_COLUMN_COUNT * height)
        )
    return append_legend(
        sheet, [class_info for class_info in classes if subset.areas[:, class_info.value].any()]
    )
