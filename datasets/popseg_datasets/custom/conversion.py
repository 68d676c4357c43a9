"""Validates every image and mask of a custom dataset, and writes its labels to the mask cache."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from popseg_datasets import duplicates, scaling
from popseg_datasets.custom import masks
from popseg_datasets.custom.mask_encoding import MaskEncoding, decide_encoding, read_labels
from popseg_datasets.custom.pairing import Pair
from popseg_datasets.custom.schema import DatasetDescription
from popseg_datasets.loading import read_image
from popseg_datasets.mask_cache import MaskCache
from popseg_datasets.rasters import apply_orientation, read_raster
from popseg_datasets.source import DataError, PixelScaling, ProgressCallback
from popseg_datasets.threads import map_files

CONVERSION_VERSION = 1
"""Part of the mask cache's key. Increment it when the result of `convert_pairs` changes."""


class _Inspection(NamedTuple):
    geometry: masks.ImageGeometry
    sample_range: scaling.SampleRange | None
    signature: duplicates.ImageSignature
    mask: masks.MaskSummary | None


def convert_pairs(
    description: DatasetDescription, pairs: Sequence[Pair], cache: MaskCache, progress: ProgressCallback
) -> dict[str, Any]:
    """Writes the labels of `pairs` to `cache`, and returns a JSON-serializable summary.

    Its `masks` maps a pair's name to the cached file, and its `rejected` maps a name to the error message.
    """
    rejected: dict[str, str] = {}

    def inspect_pair(pair: Pair) -> _Inspection | None:
        try:
            return _inspect_pair(pair, description.bands)
        except DataError as error:
            rejected[pair.name] = str(error)
            return None

    results = map_files(inspect_pair, pairs, "Reading images", progress)
    inspections = {row: result for row, result in enumerate(results) if result}
    training_rows = {row for row in inspections if pairs[row].name.startswith("train/")}
    encoding = decide_encoding(
        description,
        {
            pairs[row].label_file: inspection.mask
            for row, inspection in inspections.items()
            if inspection.mask
        },
    )
    ranges = {
        row: inspection.sample_range for row, inspection in inspections.items() if inspection.sample_range
    }
    # The range is fitted to validation images only if all training images have 8 bits.
    fitting_ranges = [ranges[row] for row in ranges if row in training_rows] or ranges.values()
    pixel_scaling = scaling.fit_scaling(PixelScaling(description.bands), fitting_ranges)
    duplicate_rows = duplicates.find_duplicates(
        {row: inspection.signature for row, inspection in inspections.items() if row not in training_rows},
        {row: inspection.signature for row, inspection in inspections.items() if row in training_rows},
        lambda row: read_image(
            str(pairs[row].image_file), upright=True, scaling=PixelScaling(description.bands)
        ),
    )
    notes = [*encoding.notes, f"Photos: {scaling.describe_scaling(pixel_scaling)}"]
    if not description.holdout:
        for row, original_row in duplicate_rows.items():
            duplicate = pairs[row]
            rejected[duplicate.name] = (
                f"{duplicate.image_file} is for validation, but is {pairs[original_row].image_file} of "
                "training. Remove one."
            )
    elif duplicate_rows:
        notes.append(
            f"{len(duplicate_rows)} held-out image(s) are copies of training images, and are not scored."
        )

    def convert_row(row: int) -> str | None:
        try:
            scaling.check_sample_type(inspections[row].sample_range, pixel_scaling, pairs[row].image_file)
            labels = _read_aligned_labels(pairs[row], inspections[row].geometry, encoding)
        except DataError as error:
            rejected[pairs[row].name] = str(error)
            return None
        cache.write_mask(name := f"{duplicates.compute_pixel_digest(labels)}.png", labels)
        return name

    rows = [row for row in inspections if row not in duplicate_rows]
    names = map_files(convert_row, rows, "Reading masks", progress)
    return {
        "masks": {pairs[row].name: name for row, name in zip(rows, list(names), strict=True) if name},
        "rejected": rejected,
        "scaling": astuple(pixel_scaling),
        "mask_values": encoding.list_class_values(),
        "notes": notes,
        "problems": encoding.problems,
        "warnings": _list_range_warnings(pairs, ranges, pixel_scaling),
    }


def _inspect_pair(pair: Pair, bands: tuple[int, ...] | None) -> _Inspection:
    raster = read_raster(pair.image_file, "image")
    samples = apply_orientation(scaling.select_bands(raster, bands, pair.image_file), raster.orientation)
    sample_range = scaling.measure_range(samples)
    rgb = scaling.convert_to_rgb(samples, scaling.fit_scaling(PixelScaling(), [sample_range]))
    return _Inspection(
        masks.ImageGeometry((raster.samples.shape[1], raster.samples.shape[0]), raster.orientation),
        sample_range,
        duplicates.compute_signature(samples, rgb, raster.is_lossy),
        None if pair.rasterize else masks.summarize_mask(pair.label_file),
    )


def _read_aligned_labels(pair: Pair, geometry: masks.ImageGeometry, encoding: MaskEncoding) -> np.ndarray:
    labels = (
        pair.rasterize() if pair.rasterize else geometry.align_mask(read_labels(pair.label_file, encoding))
    )
    if labels.shape[::-1] != geometry.upright_size:
        raise DataError(
            f"{pair.label_file} is {labels.shape[1]}x{labels.shape[0]}, but {pair.image_file} is "
            f"{geometry.upright_size[0]}x{geometry.upright_size[1]}. Give the mask the size of its image."
        )
    return labels


def _list_range_warnings(
    pairs: Sequence[Pair], ranges: Mapping[int, scaling.SampleRange], pixel_scaling: PixelScaling
) -> list[str]:
    warnings = []
    for row, sample_range in ranges.items():
        try:
            if sample_range.is_float == pixel_scaling.is_float:
                scaling.check_sample_range(sample_range, pixel_scaling, pairs[row].image_file)
        except DataError as error:
            warnings.append(str(error))
    return [warnings[0] + f" So have {len(warnings) - 1} more." * (len(warnings) > 1)] if warnings else []
