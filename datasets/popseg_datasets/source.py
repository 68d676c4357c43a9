"""The types that a dataset module provides."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

IGNORE = 255
"""The label of pixels that are neither trained on nor scored."""

ProgressCallback = Callable[[str, int, int], None]
"""Called with (label, completed units, total units)."""


class DataError(Exception):
    """The data cannot be used. The message names the file and the remedy."""


class Sample(NamedTuple):
    name: str
    image: str
    mask: str
    upright: bool = False
    """Whether the mask is aligned with the image after its EXIF orientation is applied."""


class RejectedSample(NamedTuple):
    name: str
    files: tuple[str, ...]
    problem: str


@dataclass(frozen=True)
class PixelScaling:
    """The conversion of image samples to 8-bit RGB. The default suits 8-bit images."""

    bands: tuple[int, ...] | None = None
    """One or three 1-based band indices."""
    value_range: tuple[float, float] | None = None
    """The sample values that map to 0 and 255, in images with more than 8 bits per sample."""
    is_float: bool = False
    """Whether `value_range` was fitted to floating-point samples."""

    def __post_init__(self) -> None:
        if self.bands is not None and (len(self.bands) not in (1, 3) or min(self.bands) < 1):
            raise ValueError(f"bands is {self.bands}, but must be one or three numbers from 1")
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise ValueError(f"value_range is {self.value_range}, but must be increasing")


DEFAULT_SCALING = PixelScaling()


@dataclass(frozen=True)
class Archive:
    url: str
    size: int
    """The approximate size in bytes, reported before the download."""
    checksum: str
    """`algorithm:hex digest`."""


@dataclass(frozen=True)
class Listing:
    train: Sequence[Sample]
    val: Sequence[Sample]
    benchmark: bool = False
    """Whether the samples are exactly the published benchmark's."""
    rejected: Sequence[RejectedSample] = ()
    """The invalid samples. Indexing fails unless each is named in `skip_unreadable`."""
    scaling: PixelScaling = DEFAULT_SCALING
    mask_values: Sequence[int | None] = ()
    """Overrides `DatasetSpec.mask_values`, which is set before any mask is read."""
    supports: Sequence[Sample] = ()
    """The candidate supports, if they are not the training images."""


class Transfer(NamedTuple):
    source: DatasetSpec
    """Supplies the classes, the folds and the base training images."""
    target: DatasetSpec
    """Supplies the supports and the validation images."""
    class_ids: tuple[int, ...]
    """The id in `source` of each class of `target`."""


@dataclass(frozen=True)
class DatasetSpec:
    name: str
    title: str
    classes: Sequence[str]
    folds: Sequence[tuple[int, ...]]
    """Each fold's novel classes. Where there are folds, class 0 is the background."""
    sizes: tuple[int, int]
    """The numbers of training and validation images in the complete dataset."""
    list_samples: Callable[[Path, Path, ProgressCallback], Listing]
    """Returns the listing, given (data root, mask cache directory, progress callback)."""
    archives: Sequence[Archive] = ()
    generate: Callable[[Path], None] | None = None
    """Writes a synthetic dataset into the given directory, instead of downloading one."""
    first_value: int = 0
    """The mask value of class 0. Lower values are ignored."""
    variant_of: str | None = None
    """The name of the dataset whose files and recipes this one shares, with different folds."""
    root: Path | None = None
    """The default data root."""
    has_background: bool = True
    """If False, class 0 is a placeholder that the methods require, and is not scored."""
    mask_values: Sequence[int | None] = ()
    """Each class's value in the user's masks, if it differs from the class id."""
    select_bands: Callable[[tuple[int, ...]], DatasetSpec] | None = None
    """Returns the spec with the given bands, unless the dataset file sets `bands`."""
    transfer: Transfer | None = None
    """Set if base training and the rest use different datasets."""

    @property
    def parts(self) -> tuple[DatasetSpec, ...]:
        """The datasets whose files this one reads."""
        return (self.transfer.source, self.transfer.target) if self.transfer else (self,)

    def select_scored_classes(self, class_ids: Iterable[int]) -> tuple[int, ...]:
        """Returns those of `class_ids` that the supports and the validation masks label."""
        return tuple(c for c in class_ids if not self.transfer or c in self.transfer.class_ids)

    @property
    def family(self) -> str:
        return self.variant_of or self.name


def find_directory(root: Path, candidates: Iterable[str], marker: str, expected_layout: str) -> Path:
    """Returns the first of `candidates` under `root` that contains `marker`, or raises `DataError`."""
    for candidate in candidates:
        if (root / candidate / marker).exists():
            return root / candidate
    raise DataError(
        f"{root} has no {marker}. Point --data-root at the directory that contains {expected_layout}."
    )
