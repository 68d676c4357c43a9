"""Vector annotations of an image, and their rasterization."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from popseg_datasets.custom.masks import read_image_geometry
from popseg_datasets.source import DataError

_MAX_JSON_BYTES = 2 << 30
_MARGIN_PIXELS, _MARGIN_FRACTION = 2, 0.05
"""A point may lie outside the image by this many pixels, plus this fraction of its width or height."""
_CIRCLE_POINT_COUNT = 128


class Region(NamedTuple):
    label: str
    """A class name, or a YOLO class index."""
    kind: str
    """One of polygons, unit-polygons (coordinates from 0 to 1), run-lengths, circle, bitmap and invalid."""
    geometry: Any
    """The coordinates or pixels. For an invalid region, the error message."""


class Annotation(NamedTuple):
    file_name: str
    size: tuple[int, int] | None
    """The stated width and height."""
    regions: list[Region]


def read_json(file: Path) -> Any:
    try:
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise DataError(f"{file} is over the limit of 2 GB. Split it into several files.")
        return json.loads(file.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {file} ({error.strerror}). Correct its path.") from error
    except RecursionError as error:
        raise DataError(f"{file} is nested too deeply to be an annotation file. Export it again.") from error
    except ValueError as error:
        raise DataError(f"{file} is not valid JSON ({error}). Export it again.") from error


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Returns None if the size is not stated. Raises `ValueError` if it is not a pair of integers."""
    if width in (None, "", 0) or height in (None, "", 0):
        return None
    try:
        if all(float(side).is_integer() and float(side) > 0 for side in (width, height)):
            return int(float(width)), int(float(height))
    except TypeError, ValueError, OverflowError:
        pass
    raise ValueError(f"has the width {width!r:.20} and the height {height!r:.20}, not positive integers")


def rasterize_annotation(
    annotation: Annotation, image_file: Path, class_by_label: Mapping[str, int]
) -> np.ndarray:
    """Returns class indices [H, W], aligned with the upright image. Smaller regions overwrite larger ones.

    Regions whose label is not in `class_by_label` are skipped.
    """
    geometry = read_image_geometry(image_file)
    width, height = annotation.size or geometry.upright_size
    if (width, height) not in (geometry.stored_size, upright := geometry.upright_size):
        raise DataError(
            f"{image_file} is {upright[0]}x{upright[1]}, but was annotated at {width}x{height}. Use the "
            "annotated image."
        )
    encoded_regions = []
    for region in annotation.regions:
        if region.label not in class_by_label:
            continue
        if region.kind == "invalid":
            raise DataError(f"{image_file} has {region.geometry}.")
        try:
            encoded_regions.append((_encode_region(region, width, height), class_by_label[region.label]))
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"{image_file} has a malformed region: {error}. Export it again.") from error
    labels = np.zeros((height, width), np.uint8, order="F")
    for run_lengths, class_index in sorted(
        encoded_regions, key=lambda item: (-int(coco_mask.area(item[0])), item[1])
    ):
        labels[coco_mask.decode(run_lengths).view(bool)] = class_index
    return geometry.align_mask(np.ascontiguousarray(labels))


def _encode_region(region: Region, width: int, height: int) -> Any:
    """Returns the region as COCO's compressed run lengths."""
    match region.kind:
        case "run-lengths":
            return _encode_run_lengths(region.geometry, width, height)
        case "bitmap":
            corner, bitmap = region.geometry
            canvas = Image.new("1", (width, height))
            canvas.paste(bitmap, corner)
            return coco_mask.encode(np.asfortranarray(canvas, np.uint8))
        case "circle":
            centre, edge_point = _parse_points(region.geometry)
            _check_bounds(np.array([centre, edge_point]), width, height)
            angles = np.linspace(0, 2 * np.pi, _CIRCLE_POINT_COUNT, endpoint=False)
            polygons = [centre + np.linalg.norm(edge_point - centre) * np.c_[np.cos(angles), np.sin(angles)]]
        case _:
            polygons = [points for points in map(_parse_points, region.geometry) if len(points) >= 3]
            if not polygons:
                raise ValueError("its outline has fewer than three points")
            if region.kind == "unit-polygons":
                polygons = [points * (width, height) for points in polygons]
            elif all(points.max() <= 1 for points in polygons) and any((p % 1).any() for p in polygons):
                raise ValueError("its points are normalised to the range 0 to 1, but must be in pixels")
            _check_bounds(np.concatenate(polygons), width, height)
    return coco_mask.merge(coco_mask.frPyObjects([p.ravel().tolist() for p in polygons], height, width))


def _parse_points(values: Any) -> np.ndarray:
    try:
        points = np.array(values, float).reshape(-1, 2)
    except (ValueError, TypeError) as error:
        raise ValueError("its outline is not a list of x and y coordinates") from error
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is null or not finite")
    return points


def _check_bounds(points: np.ndarray, width: int, height: int) -> None:
    size = np.array([width, height])
    margin = _MARGIN_PIXELS + _MARGIN_FRACTION * size
    if len(outside := points[((points < -margin) | (points > size + margin)).any(1)]):
        raise ValueError(
            f"the point ({outside[0, 0]:g}, {outside[0, 1]:g}) lies outside the size {width}x{height}, "
            "as when an image is rotated or resized after annotation"
        )


def _encode_run_lengths(geometry: Mapping[str, Any], width: int, height: int) -> Any:
    size, counts = geometry.get("size") or [height, width], geometry.get("counts")
    if [float(side) for side in size] != [height, width]:
        raise ValueError(f"its run lengths are for the size {size!r:.30}, not [{height}, {width}]")
    if not isinstance(counts, str | list):
        raise ValueError("its run lengths have no counts")
    lengths = _decompress_counts(counts) if isinstance(counts, str) else [int(count) for count in counts]
    if min(lengths, default=0) < 0 or sum(lengths) != width * height:
        raise ValueError(
            f"its run lengths are truncated or corrupt: they cover {sum(lengths)} of {width * height} pixels"
        )
    return coco_mask.frPyObjects({"size": [height, width], "counts": lengths}, height, width)


def _decompress_counts(text: str) -> list[int]:
    """Decodes COCO's string form. pycocotools does not expose the counts, and accepts too few of them.

    Each character holds five bits of a signed integer and a continuation bit. From the fourth on,
    an integer is the difference from the count two before it.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > 30:
            raise ValueError("its compressed run lengths are corrupt")
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
