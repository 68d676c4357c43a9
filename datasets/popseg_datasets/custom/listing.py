"""Lists the samples of a custom dataset, whose masks are converted once into the mask cache."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from popseg_datasets.custom.conversion import CONVERSION_VERSION, convert_pairs
from popseg_datasets.custom.pairing import RASTERIZATION_VERSION, Pair, list_pairs
from popseg_datasets.custom.schema import DatasetDescription
from popseg_datasets.index import compute_file_signature
from popseg_datasets.mask_cache import MaskCache
from popseg_datasets.source import (
    DataError,
    DatasetSpec,
    Listing,
    PixelScaling,
    ProgressCallback,
    RejectedSample,
    Sample,
)

_MAX_LISTED_SAMPLES = 20


class DatasetInspection(NamedTuple):
    listing: Listing
    problems: list[str]
    """The dataset-level errors. Errors of single samples are in `listing.rejected`."""
    warnings: list[str]
    notes: list[str]
    """The inferred interpretation of mask values and image samples."""


def build_dataset_spec(description: DatasetDescription) -> DatasetSpec:
    def list_samples(root: Path, mask_cache_directory: Path, progress: ProgressCallback) -> Listing:
        listing, problems, _, _ = inspect_dataset(description, root, mask_cache_directory, progress)
        if problems:
            count = len(problems) + len(group_problems(listing.rejected))
            hint = f" `popseg check --dataset {description.file}` lists all {count} problems."
            raise DataError(problems[0] + hint * (count > 1))
        return listing

    first_values = {class_id: value for value, class_id in reversed(list(description.class_by_value.items()))}
    return DatasetSpec(
        name=description.name,
        title=description.name,
        classes=description.classes,
        folds=description.folds,
        sizes=(0, 0),
        list_samples=list_samples,
        variant_of="own",
        root=description.root,
        has_background=description.has_background,
        mask_values=[first_values.get(class_id) for class_id in range(len(description.classes))],
        select_bands=lambda bands: build_dataset_spec(replace(description, bands=description.bands or bands)),
    )


def inspect_dataset(
    description: DatasetDescription, root: Path, mask_cache_directory: Path, progress: ProgressCallback
) -> DatasetInspection:
    """Returns the valid samples, and every problem with the others."""
    problems: list[str] = []
    warnings: list[str] = []
    pairs = [
        pair
        for split in description.sources
        for pair in list_pairs(description, split, root, problems, warnings)
    ]
    cache = MaskCache(mask_cache_directory, "own", description.file, root)
    result = cache.load_or_build(
        _compute_signature(description, pairs), lambda: convert_pairs(description, pairs, cache, progress)
    )
    samples: dict[str, list[Sample]] = {"train": [], "val": []}
    rejected = []
    for pair in pairs:
        if mask := result["masks"].get(pair.name):
            sample = Sample(pair.name, str(pair.image_file), str(cache.directory / mask), upright=True)
            samples[pair.name.partition("/")[0]].append(sample)
        elif problem := result["rejected"].get(pair.name):
            rejected.append(RejectedSample(pair.name, (str(pair.image_file), str(pair.label_file)), problem))
    bands, value_range, is_float = result["scaling"]
    listing = Listing(
        samples["train"],
        samples["val"],
        rejected=rejected,
        scaling=PixelScaling(bands and tuple(bands), value_range and tuple(value_range), is_float),
        mask_values=result["mask_values"],
    )
    return DatasetInspection(
        listing, problems + result["problems"], warnings + result["warnings"], result["notes"]
    )


def _compute_signature(description: DatasetDescription, pairs: Sequence[Pair]) -> str:
    files = dict.fromkeys(file for pair in pairs for file in (pair.image_file, pair.label_file))
    inputs = [
        (CONVERSION_VERSION, RASTERIZATION_VERSION),
        compute_file_signature([str(file) for file in files if file.exists()]),
        [(pair.name, pair.image_file, pair.label_file) for pair in pairs],
        replace(description, folds=(), notes=()),
    ]
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def group_problems(rejected: Sequence[RejectedSample]) -> list[str]:
    """Returns one message for all the problems that differ only in paths and numbers."""
    groups = defaultdict(list)
    for sample in rejected:
        pattern = sample.problem
        for file in sample.files:
            pattern = pattern.replace(file, "")
        groups[re.sub(r"\S*/\S*|(#[0-9a-f]{6}|-?\d+)(, )?", "", pattern)].append(sample)
    messages = []
    for first, *others in groups.values():
        names = ", ".join(sample.name for sample in others[:_MAX_LISTED_SAMPLES])
        suffix = (
            f" {len(others)} more have this problem: {names}{', ..' * (len(others) > _MAX_LISTED_SAMPLES)}."
        )
        messages.append(first.problem + suffix * bool(others))
    return messages
