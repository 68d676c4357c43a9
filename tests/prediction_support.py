"""Masks with difficult topology, and a helper that writes them without a model."""

import numpy as np
from PIL import Image

from orchestrator.api.classes import ModelClass
from orchestrator.api.writers.base import Photo
from orchestrator.api.writers.output_directory import OutputDirectory
from orchestrator.api.writers.table import WRITER_BY_FORMAT
from tests.support import FIXTURES

MODEL, PHOTO_DIRECTORY = FIXTURES / "format-1/model", FIXTURES / "data/images/val"
CLASSES = [
    ModelClass(name="background", value=0, colour="#000000"),
    ModelClass(name="straße: 道路", value=7, colour="#ff0000"),
    ModelClass(name="no", value=255, colour="#00ff00"),
]


def build_masks():
    """Returns masks [23, 37] with the values of `CLASSES`, by name."""
    rows, columns = np.indices((23, 37))
    values, generator = np.array([0, 7, 255], np.uint8), np.random.default_rng(0)
    border_distances = np.minimum(np.minimum(rows, 22 - rows), np.minimum(columns, 36 - columns))
    indices = {
        "empty": 0 * rows,
        "full": 0 * rows + 1,
        "nested_rings": (border_distances + 1) % 2,
        "touching_rings": (border_distances // 2 + 1) % 3,
        "checkerboard": (rows + columns + 1) % 2,
        "thin_lines": np.where(rows == columns, 2, (rows == 5) | (columns == 30)),
        "aligned_holes": 2 - 2 * (rows % 2 & columns % 2),
        "sparse_noise": generator.choice(3, rows.shape),
        "dense_noise": generator.choice(3, rows.shape, p=[0.12, 0.8, 0.08]),
    }
    return {name: values[class_indices] for name, class_indices in indices.items()}


def write_photo(file, shape, seed=0, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)).save(file, **options)
    return file


def write_masks(output_format, output_directory, mask_by_photo, classes=CLASSES):
    """Returns the file that holds each mask."""
    writer = WRITER_BY_FORMAT[output_format](OutputDirectory(output_directory), classes)
    files = [writer.write_mask(mask, Photo(file, file.stem)) for file, mask in mask_by_photo.items()]
    writer.write_index()
    return files
