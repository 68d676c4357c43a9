"""Renders network inputs. A training view is a pure function of an image and a view index."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

from popseg_datasets.index import Split
from popseg_datasets.source import IGNORE

EVALUATION_VIEW = -1
"""The index of the evaluation view: the whole image, without augmentation."""

FIRST_UNCACHED_VIEW = 1 << 32
"""Views from this index on are used only once, so their features are not cached."""

_LONG_SIDE_FACTOR = 4  # With `short-side`, a 512-pixel view fits within 2048 x 512.
_MAX_CROP_RETRIES = 10
_BLACK_PAD_MULTIPLE = 8
_MEAN_COLOUR = (124, 116, 104)


class ViewId(NamedTuple):
    image: int
    view_index: int


@dataclass(frozen=True)
class ViewTransform:
    size: int
    fit: Literal["pad", "black-pad", "stretch", "short-side"]
    scale: tuple[float, float] = (1.0, 1.0)
    flip: bool = True
    colour_jitter: bool = False
    max_class_share: float = 1.0
    rotation: float = 0.0
    blur: bool = False

    @property
    def is_padded(self) -> bool:
        return self.fit in ("pad", "black-pad")

    def get_canonical_view_index(self, digest: int, view_index: int) -> int:
        """Returns one index for all views with the same pixels as `view_index`.

        If flipping is the only augmentation, the image with `digest` has two distinct views.
        """
        if self != ViewTransform(self.size, "stretch"):
            return view_index
        return digest % 2 if view_index == EVALUATION_VIEW else view_index % 2


def render_view(split: Split, view: ViewId, transform: ViewTransform) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels [H, W, 4] and labels [H, W] of `view`, both uint8.

    The fourth channel is 1 on the image and 0 on padding, so that padding can be zero after normalisation.
    """
    image, labels = split.read_sample(view.image)
    if view.view_index == EVALUATION_VIEW:
        return render_evaluation_view(image, labels, transform)

    digest = int(split.digests[view.image])
    rng = np.random.default_rng([digest, view.view_index])
    # POP trains at the original resolution, and resizes only the evaluation view to fit.
    height, width = labels.shape if transform.is_padded else _compute_fitted_shape(labels.shape, transform)
    scale = rng.uniform(*transform.scale)
    image, labels = _resize_sample(image, labels, (height * scale, width * scale))
    if transform.rotation and rng.random() < 0.5:
        image, labels = _rotate_sample(image, labels, rng.uniform(-transform.rotation, transform.rotation))
    if transform.blur and rng.random() < 0.5:
        image = cv2.GaussianBlur(image, (5, 5), 0)
    window = _draw_crop_window(labels, transform, rng)
    image, labels = image[window], labels[window]
    if transform.flip and (digest + view.view_index) % 2:  # Any two consecutive views differ.
        image, labels = cv2.flip(image, 1), cv2.flip(labels, 1)
    if transform.colour_jitter:
        image = _jitter_colours(image, rng)
    return _pad_sample(image, labels, (transform.size,) * 2)


def render_evaluation_view(
    image: np.ndarray, labels: np.ndarray, transform: ViewTransform
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels and labels of the whole `image` without augmentation, as `render_view` does."""
    image, labels = _resize_sample(image, labels, compute_resized_shape(labels.shape, transform))
    pixels, labels = _pad_sample(
        image, labels, labels.shape if transform.fit == "short-side" else (transform.size,) * 2
    )
    if transform.fit == "black-pad":
        pixels[..., 3] = 1
    return pixels, labels


def compute_resized_shape(shape: tuple[int, ...], transform: ViewTransform) -> tuple[int, int]:
    """Returns the size of an image of `shape` in its evaluation view, excluding padding."""
    multiple = _BLACK_PAD_MULTIPLE if transform.fit == "black-pad" else 1
    height, width = (
        max(int(side + 0.5) // multiple, 1) * multiple for side in _compute_fitted_shape(shape, transform)
    )
    return height, width


def compute_canvas_shape(shape: tuple[int, ...], transform: ViewTransform) -> tuple[int, int]:
    """Returns the size of the evaluation view, including padding, in pixels of the original image."""
    if transform.fit == "black-pad":  # Height and width are scaled by slightly different factors.
        height, width = compute_resized_shape(shape, transform)
        return round(shape[0] * transform.size / height), round(shape[1] * transform.size / width)
    return (max(shape), max(shape)) if transform.is_padded else (shape[0], shape[1])


def _compute_fitted_shape(shape: tuple[int, ...], transform: ViewTransform) -> tuple[float, float]:
    if transform.fit == "stretch":
        return transform.size, transform.size
    factor = transform.size / max(shape)
    if transform.fit == "short-side":
        factor = min(_LONG_SIDE_FACTOR * factor, transform.size / min(shape))
    return shape[0] * factor, shape[1] * factor


def _resize_sample(
    image: np.ndarray, labels: np.ndarray, shape: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    height, width = (max(1, int(side + 0.5)) for side in shape)
    would_alias = height * width < labels.size / 2
    return (
        cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if would_alias else cv2.INTER_LINEAR),
        cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT),
    )


def _rotate_sample(image: np.ndarray, labels: np.ndarray, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    height, width = labels.shape
    rotation_matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return (
        cv2.warpAffine(image, rotation_matrix, (width, height), borderValue=_MEAN_COLOUR),
        cv2.warpAffine(
            labels, rotation_matrix, (width, height), flags=cv2.INTER_NEAREST, borderValue=(IGNORE,)
        ),
    )


def _draw_crop_window(
    labels: np.ndarray, transform: ViewTransform, rng: np.random.Generator
) -> tuple[slice, slice]:
    """Returns a random crop window, resampled while one class covers `max_class_share` of it or more."""
    for _ in range(1 + _MAX_CROP_RETRIES):
        top, left = (rng.integers(max(side - transform.size, 0) + 1) for side in labels.shape)
        window = slice(top, top + transform.size), slice(left, left + transform.size)
        if transform.max_class_share >= 1:
            break
        areas = np.bincount(labels[window].ravel(), minlength=IGNORE + 1)[:IGNORE]
        if areas.max() < transform.max_class_share * areas.sum():
            break
    return window


def _jitter_colours(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns `image` with brightness, contrast, saturation and hue each changed with probability 0.5."""

    def draw_parameter(low: float, high: float, default: float) -> float:
        return rng.uniform(low, high) if rng.random() < 0.5 else default

    def apply_lookup_table(values: np.ndarray, table: np.ndarray) -> np.ndarray:
        return cv2.LUT(values, table.clip(0, 255).astype(np.uint8))

    levels = np.arange(256.0)
    brightness, contrast = draw_parameter(-32, 32, 0), draw_parameter(0.5, 1.5, 1)
    saturation, hue = draw_parameter(0.5, 1.5, 1), round(draw_parameter(-18, 18, 0))
    contrast_before, contrast_after = (contrast, 1.0) if rng.random() < 0.5 else (1.0, contrast)
    image = apply_lookup_table(image, (levels + brightness).clip(0, 255) * contrast_before)
    if saturation != 1 or hue:
        table = np.stack([(levels + hue) % 180, levels * saturation, levels], axis=-1)[None]
        image = cv2.cvtColor(
            apply_lookup_table(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB
        )
    return apply_lookup_table(image, levels * contrast_after)


def _pad_sample(
    image: np.ndarray, labels: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    height, width = labels.shape
    pixels = np.zeros((*shape, 4), np.uint8)
    pixels[:height, :width] = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
    pixels[:height, :width, 3] = 1
    padded_labels = np.full(shape, IGNORE, np.uint8)
    padded_labels[:height, :width] = labels
    return pixels, padded_labels
