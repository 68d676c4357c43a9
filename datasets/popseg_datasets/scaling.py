"""Converts image samples to 8-bit RGB, with one scaling for a whole dataset."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from popseg_datasets.rasters import Raster
from popseg_datasets.source import DataError, PixelScaling

_CLIPPED_PERCENT = 0.1
_OUTLIER_IMAGE_PERCENT = 10
_MAX_SAMPLED_PIXELS = 1 << 20
_MAX_MEDIAN_DISTANCE = 3
"""The maximum distance of an image's median from the range, in multiples of the range's width."""


class SampleRange(NamedTuple):
    """The distribution of the samples of one image with more than 8 bits per sample."""

    is_float: bool
    low: float
    median: float
    high: float


def select_bands(raster: Raster, bands: tuple[int, ...] | None, path: str | Path) -> np.ndarray:
    """Returns the `bands` of `raster` as intensities [H, W, 1 or 3], with no-data samples masked.

    The result is uint8 unless the samples have more than 8 bits.
    """
    samples = raster.samples
    if samples.dtype == bool:
        samples = (samples ^ (raster.white_level is not None)) * np.uint8(255)
    elif raster.palette is not None:
        samples = raster.palette[samples, :3].reshape(*samples.shape[:2], -1)
    elif raster.white_level is not None:
        samples = raster.white_level - samples
    if bands and raster.alpha is not None:
        samples = np.dstack([samples, raster.alpha])
    band_count = samples.shape[2]
    if bands:
        if max(bands) > band_count:
            raise DataError(f"{path} has {band_count} band(s), but bands selects band {max(bands)}.")
        samples = samples[..., [band - 1 for band in bands]]
    elif raster.page_count > 1 or band_count not in (1, 3):
        pages = f" in {raster.page_count} pages" * (raster.page_count > 1)
        raise DataError(
            f"{path} has {band_count} bands of {samples.dtype}{pages}, and the encoder takes 1 or 3. "
            "Select them in the data set file, as bands: [3, 2, 1] or bands: [1]."
        )
    if raster.no_data is not None and samples.dtype != np.uint8:
        return np.ma.masked_array(samples, samples == raster.no_data)
    return samples


def measure_range(samples: np.ndarray) -> SampleRange | None:
    """Returns the distribution of `samples`, or None if they are uint8 or none is valid."""
    if samples.dtype == np.uint8:
        return None
    step = max(1, round((samples.size / _MAX_SAMPLED_PIXELS) ** 0.5))
    values = np.ma.compressed(samples[::step, ::step]).astype(np.float64)
    if not len(values := values[np.isfinite(values)]):
        return None
    low, median, high = np.percentile(values, [_CLIPPED_PERCENT, 50, 100 - _CLIPPED_PERCENT]).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return SampleRange(samples.dtype.kind == "f", low, median, high)


def fit_scaling(scaling: PixelScaling, ranges: Iterable[SampleRange | None]) -> PixelScaling:
    """Returns `scaling` with a value range fitted to `ranges`, or unchanged if all are None.

    The result is the nominal range of a bit depth, or 0 to 1, if the samples span half of it. Otherwise it is
    the measured range.
    """
    if not (valid_ranges := [item for item in ranges if item]):
        return scaling
    is_float = 2 * sum(item.is_float for item in valid_ranges) > len(valid_ranges)
    valid_ranges = [item for item in valid_ranges if item.is_float == is_float]
    valid_ranges = [item for item in valid_ranges if item.low < item.high] or valid_ranges
    low = float(np.percentile([item.low for item in valid_ranges], _OUTLIER_IMAGE_PERCENT, method="lower"))
    high = float(
        np.percentile([item.high for item in valid_ranges], 100 - _OUTLIER_IMAGE_PERCENT, method="higher")
    )
    nominal_maximum = 1 if is_float and high <= 1 else 2 ** max(8, int(high).bit_length()) - 1
    if low >= 0 and (high - low >= nominal_maximum / 2 or low == high):
        low, high = 0.0, float(nominal_maximum)
    return replace(scaling, value_range=(low, high if high > low else low + 1), is_float=is_float)


def check_sample_type(sample_range: SampleRange | None, scaling: PixelScaling, path: str | Path) -> None:
    if sample_range and scaling.value_range and sample_range.is_float != scaling.is_float:
        actual, expected = ("floats", "integers") if sample_range.is_float else ("integers", "floats")
        raise DataError(
            f"{path} holds {actual}, but the scaling was fitted to images of {expected}. "
            "Save all images with one sample type."
        )


def check_sample_range(sample_range: SampleRange | None, scaling: PixelScaling, path: str | Path) -> None:
    """Raises `DataError` if `scaling` would clip most of the image at `path` to black or white."""
    check_sample_type(sample_range, scaling, path)
    if sample_range and scaling.value_range:
        low, high = scaling.value_range
        margin = _MAX_MEDIAN_DISTANCE * (high - low)
        if sample_range.low < sample_range.high and not low - margin <= sample_range.median <= high + margin:
            raise DataError(
                f"{path} has the median {sample_range.median:g}, far outside the scaling's range of {low:g} "
                f"to {high:g}. Save it at the bit depth of the training images."
            )


def convert_to_rgb(samples: np.ndarray, scaling: PixelScaling) -> np.ndarray:
    """Returns `samples` as [H, W, 3] uint8. If `scaling` has no value range, one is fitted to `samples`."""
    if samples.dtype != np.uint8:
        low, high = (
            scaling.value_range or fit_scaling(scaling, [measure_range(samples)]).value_range or (0, 1)
        )
        values = np.ma.filled(samples.astype(np.promote_types(samples.dtype, np.float32)), low)
        values = np.nan_to_num(values, copy=False, nan=low).clip(low, high)
        samples = np.rint((values - low) * (255 / (high - low))).astype(np.uint8)
    return np.ascontiguousarray(samples if samples.shape[2] == 3 else samples.repeat(3, axis=2))


def describe_scaling(scaling: PixelScaling) -> str:
    bands = f"Bands {', '.join(map(str, scaling.bands))}. " if scaling.bands else ""
    if scaling.value_range is None:
        return f"{bands}8-bit samples, used as they are."
    low, high = scaling.value_range
    sample_type = "Floating-point samples" if scaling.is_float else "Integer samples of over 8 bits"
    return f"{bands}{sample_type} are scaled from {low:g} (black) to {high:g} (white)."
