"""Finds images with the same content, even if their files differ."""

import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import cv2
import numpy as np

_THUMBNAIL_SIDE = 8
_BLOCK_SIDE = 8
_MAX_MEAN_DIFFERENCE = 5
"""The tolerance, in grey levels, between the means of a block in two encodings of one image."""
_CANDIDATE_COUNT = 3


class ImageSignature(NamedTuple):
    digest: str
    thumbnail: str
    """The grey levels of the downsampled image, in hexadecimal."""
    size: str
    is_lossy: bool


def compute_pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(repr(pixels.shape).encode() + np.asarray(pixels).tobytes()).hexdigest()[:24]


def compute_signature(samples: np.ndarray, rgb: np.ndarray, is_lossy: bool) -> ImageSignature:
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    thumbnail = cv2.resize(grey, (_THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    digest = compute_pixel_digest(rgb if samples.dtype == np.uint8 else samples)
    return ImageSignature(digest, thumbnail.tobytes().hex(), repr(grey.shape), is_lossy)


def find_duplicates(
    queries: Mapping[int, ImageSignature],
    references: Mapping[int, ImageSignature],
    read_image: Callable[[int], np.ndarray],
) -> dict[int, int]:
    """Maps each query that is a copy of a reference, perhaps recompressed or resized, to that reference."""
    from scipy.spatial import KDTree  # Slow to import, and only needed when a data set has changed.

    if not references:
        return {}
    keys = list(references)
    key_by_digest = {references[key].digest: key for key in reversed(keys)}
    tree = KDTree([list(bytes.fromhex(references[key].thumbnail)) for key in keys])
    duplicates = {}
    for key, query in queries.items():
        if query.digest in key_by_digest:
            duplicates[key] = key_by_digest[query.digest]
            continue
        thumbnail = list(bytes.fromhex(query.thumbnail))
        _, rows = tree.query(thumbnail, _CANDIDATE_COUNT, p=np.inf, distance_upper_bound=_MAX_MEAN_DIFFERENCE)
        for candidate in (keys[row] for row in rows if row < len(keys)):
            reference = references[candidate]
            is_possibly_reencoded = query.is_lossy or reference.is_lossy or query.size != reference.size
            if is_possibly_reencoded and _has_same_content(read_image(key), read_image(candidate)):
                duplicates[key] = candidate
                break
    return duplicates


def _has_same_content(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether all block means agree and the pixel error is small relative to the image gradient."""
    height, width = min(first.shape[:2], second.shape[:2])
    first, second = (
        cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (width, height), interpolation=cv2.INTER_AREA)
        for rgb in (first, second)
    )
    difference = first.astype(np.float32) - second
    block_counts = (max(width // _BLOCK_SIDE, 1), max(height // _BLOCK_SIDE, 1))
    if (
        np.abs(cv2.resize(difference, block_counts, interpolation=cv2.INTER_AREA)).max()
        > _MAX_MEAN_DIFFERENCE
    ):
        return False
    detail = np.abs(first[2:, 2:].astype(np.float32) - first[:-2, :-2])
    return bool(detail.size and np.abs(difference).mean() < detail.mean() / 2)
