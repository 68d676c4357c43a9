"""A generated dataset of coloured, patterned shapes.

A class is a range of hues with a pattern. Its shapes vary in hue, brightness, outline and the pattern's angle
and period, so one support image does not cover the variation of its class.
"""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from popseg_datasets.source import DatasetSpec, Listing, ProgressCallback, Sample, find_directory

_HUES = {"red": 0, "yellow": 60, "green": 120, "cyan": 180, "blue": 240, "violet": 300}
_PATTERNS = ("plain", "striped")
_CLASS_STYLES = [(hue, pattern) for hue in _HUES for pattern in _PATTERNS]
_IMAGE_SIZE = 64
_SPLIT_SIZES = {"train": 480, "val": 120}


def generate_dataset(root: Path) -> None:
    for split_index, (split, image_count) in enumerate(_SPLIT_SIZES.items()):
        for directory in ("images", "masks"):
            (root / directory / split).mkdir(parents=True, exist_ok=True)
        for image_index in range(image_count):
            image, mask = _generate_sample(np.random.default_rng([split_index, image_index]))
            Image.fromarray(image).save(root / "images" / split / f"{split}{image_index:04}.png")
            Image.fromarray(mask).save(root / "masks" / split / f"{split}{image_index:04}.png")


def _generate_sample(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    background = rng.uniform(0.25, 0.7, (3, 3, 1)) + rng.normal(0, 0.03, (3, 3, 3))
    image = cv2.resize(background, (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    mask = np.zeros((_IMAGE_SIZE, _IMAGE_SIZE), np.uint8)
    for style_index in rng.choice(len(_CLASS_STYLES), rng.integers(1, 4), replace=False):
        shape_mask = _generate_shape_mask(rng)
        hue, pattern = _CLASS_STYLES[style_index]
        image[shape_mask] = _generate_texture(hue, pattern, rng)[shape_mask]
        mask[shape_mask] = style_index + 1
    noisy_image = image + rng.normal(0, 0.02, (_IMAGE_SIZE, _IMAGE_SIZE, 3))
    return (noisy_image.clip(0, 1) * 255).astype(np.uint8), mask


def _generate_shape_mask(rng: np.random.Generator) -> np.ndarray:
    vertex_count = rng.choice([3, 4, 5, 24])
    angles = rng.uniform(0, 2 * np.pi) + np.arange(vertex_count) * 2 * np.pi / vertex_count
    vertices = (
        rng.uniform(12, _IMAGE_SIZE - 12, 2) + rng.uniform(13, 21) * np.c_[np.cos(angles), np.sin(angles)]
    )
    return cv2.fillPoly(np.zeros((_IMAGE_SIZE, _IMAGE_SIZE), np.uint8), [vertices.astype(np.int32)], (1,)) > 0


def _generate_texture(hue: str, pattern: str, rng: np.random.Generator) -> np.ndarray:
    hsv = [(_HUES[hue] + rng.uniform(-16, 16)) % 360, rng.uniform(0.55, 1), rng.uniform(0.55, 1)]
    colour = cv2.cvtColor(np.array([[hsv]], np.float32), cv2.COLOR_HSV2RGB)
    brightness = np.ones((_IMAGE_SIZE, _IMAGE_SIZE))
    if pattern == "striped":
        y, x = np.indices(brightness.shape)
        angle, period = rng.uniform(0, np.pi), rng.uniform(4, 7)
        brightness = 0.62 + 0.38 * np.sin(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / period)
    return colour * brightness[..., None]


def list_samples(root: Path, mask_cache_directory: Path, progress: ProgressCallback) -> Listing:
    directory = find_directory(
        root, ["."], "images/train", "images/ and masks/ (or omit --data-root to generate them)"
    )
    train, val = (
        [
            Sample(image.stem, str(image), str(directory / "masks" / split / image.name))
            for image in sorted((directory / "images" / split).glob("[!.]*.png"))
        ]
        for split in _SPLIT_SIZES
    )
    return Listing(train, val)


DATASET_SPEC = DatasetSpec(
    name="shapes",
    title="Shapes",
    classes=("background", *(f"{pattern} {hue}" for hue, pattern in _CLASS_STYLES)),
    folds=[(1, 6, 9), (2, 5, 10), (3, 8, 11), (4, 7, 12)],
    sizes=(_SPLIT_SIZES["train"], _SPLIT_SIZES["val"]),
    list_samples=list_samples,
    generate=generate_dataset,
)
