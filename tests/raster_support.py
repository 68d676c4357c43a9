"""Writes small datasets whose images and masks are saved in a given raster format."""

import numpy as np
from PIL import Image

from orchestrator.api.data import ignore_progress, open_dataset

LABELS = np.zeros((24, 32), np.uint8)
LABELS[4:12, 6:18], LABELS[14:22, 2:10] = 1, 2
BINARY = (LABELS == 1).astype(np.uint8)
THREE_CLASSES = "classes: [background, road, car]"
ONE_CLASS = "classes: [road]"


def generate_photo(seed, shape=LABELS.shape):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def save_array(array, stem, extension=".png", **options):
    Image.fromarray(array).save(f"{stem}{extension}", **options)


def save_palette(indices, stem, colours, extension=".png", **options):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    image.save(f"{stem}{extension}", **options)


def write_dataset(root, header, masks, *, val_masks=(), save_mask=save_array, save_photo=save_array):
    """Returns the dataset file. Image N is `generate_photo(N)`, where N continues from train into val."""
    lines, seed = [header], 0
    for split, split_masks in (("train", masks), ("val", val_masks)):
        for index, mask in enumerate(split_masks):
            for kind in ("images", "masks"):
                (root / split / kind).mkdir(parents=True, exist_ok=True)
            save_photo(generate_photo(seed, mask.shape[:2]), root / split / f"images/{index}")
            save_mask(mask, root / split / f"masks/{index}")
            seed += 1
        lines += [f"{split}: {{images: {split}/images, masks: {split}/masks}}"] * bool(split_masks)
    (root / "data.yaml").write_text("\n".join(lines), "utf-8")
    return root / "data.yaml"


def open_index(file):
    return open_dataset(file, None, ignore_progress)[1]


def assert_labels(file, expected):
    split = open_index(file).train
    np.testing.assert_array_equal([split.read_labels(image) for image in range(len(split))], expected)
