"""Decodes an image file to its stored samples, without interpreting them."""

import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from popseg_datasets.source import DataError

MAX_PIXELS = 150_000_000
_MAX_SAMPLES = 4 * MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is checked instead.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# imagecodecs raises subclasses of RuntimeError. The last four come from malformed headers.
_DECODING_ERRORS = (
    OSError, SyntaxError, ValueError, RuntimeError, cv2.error,
    struct.error, LookupError, TypeError, ZeroDivisionError,
)  # fmt: skip
_PHOTOMETRIC = tifffile.PHOTOMETRIC
_JPEG_COMPRESSIONS = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG, tifffile.COMPRESSION.JPEG_LOSSY)
_GDAL_NODATA_TAG = 42113


class RasterHeader(NamedTuple):
    size: tuple[int, int]
    """The stored width and height."""
    orientation: int
    may_exceed_8_bits: bool
    """False if the samples certainly have at most 8 bits."""


@dataclass(frozen=True)
class Raster:
    samples: np.ndarray
    """[H, W, bands] as stored, without alpha. The bands of later pages follow those of the first."""
    orientation: int = 1
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None
    """[entries, 4] uint8 RGBA, if the samples are indices."""
    white_level: int | None = None
    """Set for a WhiteIsZero TIFF, whose brightness is this minus the sample."""
    page_count: int = 1
    is_lossy: bool = False
    no_data: float | None = None


@contextmanager
def translate_errors(path: str | Path, file_kind: str) -> Iterator[None]:
    """Raises a `DataError` that names `path`, instead of a decoder's exception."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{path} has more than {MAX_PIXELS:,} pixels. Downscale it, or split it into tiles."
        ) from error
    except _DECODING_ERRORS as error:
        is_heif = str(path).lower().endswith((".heic", ".heif"))
        remedy = "HEIF is not supported: convert it to JPEG or PNG" if is_heif else "Replace it"
        raise DataError(f"{path} is not a readable {file_kind} ({error}). {remedy}.") from error


@contextmanager
def open_image(path: str | Path, file_kind: str) -> Iterator[Image.Image]:
    with translate_errors(path, file_kind), Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Returns a view of the stored `array` [H, W, ...] as it is displayed."""
    if orientation > 4:
        array = array.swapaxes(0, 1)
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def read_header(path: str | Path) -> RasterHeader:
    with translate_errors(path, "image"):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                page = tiff.pages.first
                orientation = _parse_orientation(page.tags.valueof(ExifTags.Base.Orientation.value))
                return RasterHeader((page.imagewidth, page.imagelength), orientation, page.dtype != np.uint8)
    with open_image(path, "image") as image:
        may_be_deep = _is_16_bit_png(image) or image.format in ("PPM", "JPEG2000") or image.mode[0] in "IF"
        return RasterHeader(image.size, _read_orientation(image), may_be_deep)


def read_raster(path: str | Path, file_kind: str) -> Raster:
    """Decodes the file `path`. `file_kind` is "image" or "mask", for error messages."""
    with translate_errors(path, file_kind):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                return _decode_tiff(tiff)
    with open_image(path, file_kind) as image:
        return _decode_image(image, Path(path))


def _is_tiff(path: str | Path) -> bool:
    with Path(path).open("rb") as stream:
        return stream.read(4) in _TIFF_SIGNATURES


def _is_16_bit_png(image: Any) -> bool:
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _parse_orientation(value: Any) -> int:
    """Returns the orientation in a tag `value` of any TIFF type, or 1 if it is outside 1 to 8."""
    value = value[0] if isinstance(value, tuple | bytes | str) and value else value
    return next((orientation for orientation in range(1, 9) if value in (orientation, str(orientation))), 1)


def _read_orientation(image: Image.Image) -> int:
    try:
        return _parse_orientation(image.getexif().get(ExifTags.Base.Orientation))
    except SyntaxError, struct.error:  # The EXIF block has no valid header. The pixels may be intact.
        return 1


def _decode_image(image: Image.Image, path: Path) -> Raster:
    if image.format != "MPO" and (frame_count := getattr(image, "n_frames", 1)) > 1:
        raise DataError(f"{path} is an animation of {frame_count} frames. Save one frame as an image.")
    palette = None
    # Pillow reduces 16-bit colour to 8 bits, and rescales Netpbm samples by the file's maximum value.
    if _is_16_bit_png(image):
        samples = imagecodecs.png_decode(path.read_bytes())
    elif image.format == "JPEG2000":
        samples = imagecodecs.jpeg2k_decode(path.read_bytes())
    elif image.format == "PPM" and image.mode != "1":
        decoded = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if decoded is None:
            raise ValueError("its pixel data is truncated")
        samples = np.atleast_3d(decoded)[..., ::-1]
    elif image.mode == "P":
        samples, palette = np.asarray(image), _read_palette(image)
    elif image.mode in ("1", "L", "LA", "RGB", "RGBA", "F") or image.mode.startswith("I"):
        samples = np.asarray(image)
    else:
        samples = np.asarray(image.convert("RGB"))
    samples, alpha = np.atleast_3d(samples), None
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], samples[..., -1]
    is_lossy = image.format in ("JPEG", "MPO", "AVIF") or (image.format == "WEBP" and _is_lossy_webp(path))
    return Raster(samples, _read_orientation(image), alpha, palette, is_lossy=is_lossy)


def _read_palette(image: Image.Image) -> np.ndarray:
    image.apply_transparency()
    entries = np.array(image.getpalette("RGBA") or [], np.uint8).reshape(-1, 4)
    return np.pad(entries, ((0, 256 - len(entries)), (0, 0)))


def _is_lossy_webp(path: Path) -> bool:
    content, offset = path.read_bytes(), 12
    while (chunk_type := content[offset : offset + 4]) not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(content[offset + 4 : offset + 8], "little")
        offset += 8 + size + size % 2
    return chunk_type == b"VP8 "


def _decode_tiff(tiff: tifffile.TiffFile) -> Raster:
    page = tiff.pages.first
    size = (page.imagelength, page.imagewidth)
    series = [item for item in tiff.series if not (item.keyframe.is_reduced or item.keyframe.is_mask)]
    series = series or tiff.series[:1]
    if math.prod(size) > MAX_PIXELS or sum(item.size for item in series) > _MAX_SAMPLES:
        raise Image.DecompressionBombError
    stacks = [
        _read_bands(item) for item in series if item.keyframe.shape == page.shape and item.dtype == page.dtype
    ]
    samples = stacks[0] if len(stacks) == 1 else np.concatenate(stacks, axis=2)
    if samples.dtype.kind not in "buif":
        raise ValueError(f"its samples are {samples.dtype}")
    page_count = sum(item.size // item.keyframe.size for item in series)
    is_lossy = page.compression in _JPEG_COMPRESSIONS
    alpha = palette = white_level = None
    if page.photometric == _PHOTOMETRIC.PALETTE and page.colormap is not None:
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        palette = np.pad(colours, ((0, 0), (0, 1)), constant_values=255).astype(np.uint8)
        samples = samples.astype(np.uint16)
    elif page.photometric == _PHOTOMETRIC.MINISWHITE:
        # tifffile, and so scikit-image, labels a boolean array WhiteIsZero without inverting it.
        if not (samples.dtype == bool and tiff.is_shaped):
            white_level = {"f": 1, "i": -1}.get(samples.dtype.kind, 2**page.bitspersample - 1)
    elif page.photometric not in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.RGB):
        samples = _convert_to_rgb(samples, page, is_lossy)
    if page_count == 1 and samples.shape[2] in (2, 4) and _is_alpha(samples[..., -1], page):
        samples, alpha = samples[..., :-1], samples[..., -1]
    no_data = page.tags.valueof(_GDAL_NODATA_TAG)
    return Raster(
        samples,
        _parse_orientation(page.tags.valueof(ExifTags.Base.Orientation.value)),
        alpha,
        palette,
        white_level,
        page_count,
        is_lossy,
        float(no_data) if no_data else None,
    )


def _read_bands(series: tifffile.TiffPageSeries) -> np.ndarray:
    """Returns [H, W, pages * samples per pixel]."""
    planar_count, depth, height, width, interleaved_count = series.keyframe.shaped
    planes = series.asarray().reshape(-1, planar_count * depth, height, width, interleaved_count)
    return planes.transpose(2, 3, 0, 1, 4).reshape(height, width, -1)


def _is_alpha(band: np.ndarray, page: tifffile.TiffPage) -> bool:
    """Returns whether `band` contains opacities. Writers tag any fourth band as alpha, even infrared."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind in "ui" else 1
    if not any(page.extrasamples):
        return bool((band == opaque).all())
    return bool(((band == 0) | (band == opaque)).mean() > 0.5)


def _convert_to_rgb(samples: np.ndarray, page: tifffile.TiffPage, is_jpeg: bool) -> np.ndarray:
    if page.photometric == _PHOTOMETRIC.YCBCR and is_jpeg:  # The JPEG decoder has converted it.
        return samples
    modes = {(_PHOTOMETRIC.SEPARATED, 4): "CMYK", (_PHOTOMETRIC.YCBCR, 3): "YCbCr"}
    mode = modes.get((_PHOTOMETRIC(page.photometric), samples.shape[2]))
    if mode is None or samples.dtype != np.uint8:
        raise ValueError(
            f"it holds {samples.dtype} in the colour space {_PHOTOMETRIC(page.photometric).name}"
        )
    return np.asarray(Image.frombytes(mode, samples.shape[1::-1], samples.tobytes()).convert("RGB"))
