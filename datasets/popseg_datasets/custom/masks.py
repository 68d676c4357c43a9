"""Decodes the mask files of a custom dataset, and aligns a mask with its image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from popseg_datasets.custom.schema import COLOUR_OFFSET
from popseg_datasets.rasters import Raster, apply_orientation, read_header, read_raster
from popseg_datasets.source import DataError
from popseg_datasets.threads import map_files

WHITE = 255
_GREY_STEP = 0x010101
_LOSSY_TOLERANCE = 64
_MAX_INTERMEDIATE_FRACTION = 0.05

type MaskKind = Literal["numbers", "colours", "palette", "bilevel", "lossy"]


class ImageGeometry(NamedTuple):
    """An image's stored width and height, and its EXIF orientation."""

    stored_size: tuple[int, int]
    orientation: int

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size

    def align_mask(self, mask: np.ndarray) -> np.ndarray:
        """Returns `mask` upright. It is assumed upright unless its shape matches only the stored image."""
        is_as_stored = mask.shape[::-1] == self.stored_size != self.upright_size
        return np.ascontiguousarray(apply_orientation(mask, self.orientation)) if is_as_stored else mask


def read_image_geometry(image_file: Path) -> ImageGeometry:
    header = read_header(image_file)
    return ImageGeometry(header.size, header.orientation)


class Mask(NamedTuple):
    """A decoded mask. What its values mean is decided for the whole dataset."""

    kind: MaskKind
    values: np.ndarray
    """[H, W], upright: numbers, palette indices, `COLOUR_PATTERN` + 0xRRGGBB, or 0 and `WHITE`."""
    palette: np.ndarray | None = None
    """The entry of each palette index: a grey level, or `COLOUR_PATTERN` + 0xRRGGBB."""
    opaque: np.ndarray | None = None
    """[H, W] bool, if the file has an alpha channel."""


class MaskSummary(NamedTuple):
    kind: MaskKind
    values: frozenset[int]
    palette: Mapping[int, int]
    """The entries in use."""
    opacities: frozenset[int]

    @property
    def displayed_values(self) -> frozenset[int]:
        return frozenset(self.palette.values()) or self.values


def decode_mask(file: Path) -> Mask:
    raster = read_raster(file, "mask")
    samples = apply_orientation(raster.samples, raster.orientation)
    if raster.page_count > 1 or samples.shape[2] not in (1, 3):
        raise DataError(
            f"{file} has {samples.shape[2]} bands in {raster.page_count} page(s), but a mask has one value "
            "or colour for each pixel. Merge them."
        )
    if raster.is_lossy:
        return Mask("lossy", _threshold_lossy(samples, file))
    if samples.dtype == bool:
        return Mask("bilevel", (samples[..., 0] ^ (raster.white_level is not None)) * np.uint8(WHITE))
    if samples.dtype.kind == "f":
        if not (np.abs(samples) < 2**62).all() or (samples % 1).any():
            raise DataError(f"{file} holds values that are not integers. Save class values, not scores.")
        samples = samples.astype(np.int64)
    if (palette := _build_palette(raster)) is not None:
        return Mask("palette", samples[..., 0], palette)
    opaque = None
    if raster.alpha is not None:
        alpha = apply_orientation(raster.alpha, raster.orientation)
        samples, opaque = samples * (alpha > 0)[..., None], alpha > alpha.max() / 2
    if (samples == samples[..., :1]).all():
        return Mask("numbers", samples[..., 0], opaque=opaque)
    if samples.min() < 0 or samples.max() > WHITE:
        raise DataError(f"{file} holds colours of more than 8 bits. Save it with 8 bits for each channel.")
    return Mask("colours", _pack_colours(samples), opaque=opaque)


def _pack_colours(rgb: np.ndarray) -> np.ndarray:
    return COLOUR_OFFSET + rgb.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def convert_to_colours(values: np.ndarray) -> np.ndarray:
    """Replaces each 8-bit grey level by its colour."""
    values = values.astype(np.int64)
    return np.where((values >= 0) & (values <= WHITE), COLOUR_OFFSET + values * _GREY_STEP, values)


def _build_palette(raster: Raster) -> np.ndarray | None:
    """Returns the palette of `raster`, or None.

    Transparent entries are black, and WhiteIsZero is a descending grey palette.
    """
    if raster.palette is not None:
        rgb = raster.palette[:, :3] * (raster.palette[:, 3:] > 0)
        return np.where((rgb == rgb[:, :1]).all(1), rgb[:, 0], _pack_colours(rgb))
    if raster.white_level is not None and raster.samples.dtype in (np.uint8, np.uint16):
        return np.arange(raster.white_level, -1, -1)
    return None


def describe_lossy_mask(file: Path) -> str:
    return (
        f"{file} is a JPEG or has other lossy compression, which changes values. Only a black-and-white "
        "mask of one class can be recovered. Export masks as PNG."
    )


def _threshold_lossy(samples: np.ndarray, file: Path) -> np.ndarray:
    is_white = samples.mean(2) > WHITE / 2
    errors = np.abs(samples.astype(np.int32) - WHITE * is_white[..., None]).max(2)
    intermediate_count = np.count_nonzero(errors > _LOSSY_TOLERANCE)
    # The second bound rejects small regions of a third level, which are few among all pixels.
    limit = min(_MAX_INTERMEDIATE_FRACTION * is_white.size, np.count_nonzero(is_white) / 2)
    if intermediate_count > limit or (samples.any() and not is_white.any()):
        raise DataError(describe_lossy_mask(file))
    return is_white * np.uint8(WHITE)


def list_distinct_values(values: np.ndarray) -> list[int]:
    """Returns the sorted distinct `values`. For speed, it sorts only the first value of each run."""
    flat = values.ravel()
    return np.unique(np.r_[flat[:1], flat[1:][flat[1:] != flat[:-1]]]).tolist()


def summarize_mask(file: Path) -> MaskSummary:
    mask = decode_mask(file)
    values = list_distinct_values(mask.values)
    palette = {} if mask.palette is None else {index: int(mask.palette[index]) for index in values}
    opacities = [] if mask.opaque is None else list_distinct_values(mask.opaque * np.uint8(WHITE))
    return MaskSummary(mask.kind, frozenset(values), palette, frozenset(opacities))


def is_stored_in_alpha(summaries: Sequence[MaskSummary]) -> bool:
    """Returns whether every mask with an alpha channel is black, and the opacity varies in at least one."""
    alpha_summaries = [summary for summary in summaries if summary.opacities]
    return any(len(summary.opacities) > 1 for summary in alpha_summaries) and all(
        summary.values == {0} for summary in alpha_summaries
    )


def find_palette_conflict(summaries: Sequence[MaskSummary]) -> tuple[int, int] | None:
    """Returns the indices in `summaries` of two masks that give one colour different palette indices."""
    first_uses: dict[int, tuple[int, int]] = {}
    for mask_index, summary in enumerate(summaries):
        colours = list(summary.palette.values())
        for index, colour in summary.palette.items():
            if colours.count(colour) == 1:
                first_index, first_mask_index = first_uses.setdefault(colour, (index, mask_index))
                if first_index != index:
                    return first_mask_index, mask_index
    return None


def has_grey_palettes(summaries: Sequence[MaskSummary]) -> bool:
    """Returns whether every palette maps the indices in use to distinct grey levels."""
    return all(
        max(summary.displayed_values) < COLOUR_OFFSET
        and len(summary.displayed_values) == len(summary.palette)
        for summary in summaries
        if summary.palette
    )


def list_mask_values(files: Sequence[Path]) -> list[frozenset[int]]:
    """Returns each mask's values for a dataset whose classes are unknown, or none if it is unreadable."""

    def summarize_if_readable(file: Path) -> MaskSummary:
        try:
            return summarize_mask(file)
        except DataError:
            return MaskSummary("numbers", frozenset(), {}, frozenset())

    summaries = list(map_files(summarize_if_readable, files, "Listing mask values", lambda *progress: None))
    if is_stored_in_alpha(summaries):
        return [summary.opacities or summary.values for summary in summaries]
    is_grey = has_grey_palettes(summaries)
    if any(summary.kind == "colours" for summary in summaries) or (
        not is_grey and find_palette_conflict(summaries)
    ):
        return [
            frozenset(convert_to_colours(np.array(list(summary.displayed_values))).tolist())
            for summary in summaries
        ]
    return [summary.displayed_values if is_grey else summary.values for summary in summaries]
