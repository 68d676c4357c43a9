"""Lists and reads image and mask files."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from popseg_datasets.rasters import apply_orientation, open_image, read_raster, translate_errors
from popseg_datasets.scaling import check_sample_range, convert_to_rgb, measure_range, select_bands
from popseg_datasets.source import DEFAULT_SCALING, IGNORE, DataError, PixelScaling

# Pillow has no decoder for the last three. They are listed so that such an image raises an error.
IMAGE_EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpx", ".tga", ".pcx", ".qoi", ".heic", ".heif", ".jxl",
)  # fmt: skip
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")


def is_hidden_name(name: str) -> bool:
    """Returns whether `name` is a dot file, or a metadata directory of macOS or Synology."""
    return name.startswith(_HIDDEN_PREFIXES)


def list_image_files(directory: Path) -> list[Path]:
    """Lists images at any depth and through symbolic links, without hidden files and directories."""
    return sorted(_list_images(directory, ())) if directory.is_dir() else []


def _list_images(directory: Path, ancestors: tuple[Path, ...]) -> list[Path]:
    target = directory.resolve()
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):  # A symbolic link cycle.
        return []
    try:
        entries = [entry for entry in os.scandir(directory) if not is_hidden_name(entry.name)]
    except OSError as error:
        raise DataError(f"Cannot list {directory} ({error.strerror}). Correct its permissions.") from error
    images = []
    for entry in entries:
        if os.path.isdir(entry):  # noqa: PTH112 (unlike DirEntry.is_dir, it accepts a link to itself)
            images += _list_images(Path(entry), (*ancestors, target))
        elif entry.name.lower().endswith(IMAGE_EXTENSIONS):
            images.append(Path(entry))
    return images


def read_image(
    path: str, *, upright: bool = False, scaling: PixelScaling = DEFAULT_SCALING, check_range: bool = False
) -> np.ndarray:
    """Returns the image at `path` as [H, W, 3] uint8.

    The EXIF orientation is applied only if `upright`, because the benchmarks' masks ignore it. Set
    `check_range` if `scaling` was fitted to other images.
    """
    raster = read_raster(path, "image")
    samples = select_bands(raster, scaling.bands, path)
    if check_range:
        check_sample_range(measure_range(samples), scaling, path)
    return convert_to_rgb(apply_orientation(samples, raster.orientation if upright else 1), scaling)


def read_image_size(path: str) -> tuple[int, int]:
    """Returns the stored (height, width). Raises `DataError` if the image does not decode completely."""
    with open_image(path, "image") as image:
        width, height = image.size
        image.draft("L", (1, 1))  # A JPEG still reads every byte, at an eighth of the size.
        image.load()
    return height, width


def read_mask(path: str, first_value: int = 0) -> np.ndarray:
    """Returns [H, W] uint8 class ids from a palette image, a greyscale image or an SBD `.mat` file."""
    with translate_errors(path, "mask"):
        values = _read_sbd(path) if path.endswith(".mat") else np.asarray(Image.open(path))
    if values.ndim == 3:
        channels = values[..., : 3 if values.shape[2] >= 3 else 1]
        if (channels != channels[..., :1]).any():
            raise DataError(f"{path} holds colours, not class ids. Save it as a palette or greyscale PNG.")
        values = channels[..., 0]
    if values.dtype != np.uint8 and values.max() > IGNORE:
        raise DataError(f"{path} holds the value {values.max()}, which is not a class id. Correct the mask.")
    ids = values.astype(np.uint8, copy=False)
    if first_value:
        ids = np.where((ids < first_value) | (ids == IGNORE), np.uint8(IGNORE), ids - first_value)
    return ids


def _read_sbd(path: str) -> np.ndarray:
    from scipy.io import matlab  # Slow to import, and only SBD needs it.

    try:
        return np.ascontiguousarray(matlab.loadmat(path)["GTcls"]["Segmentation"][0, 0])
    except (KeyError, IndexError, matlab.MatReadError) as error:
        raise ValueError("it has no GTcls.Segmentation") from error
