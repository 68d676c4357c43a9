"""The types that describe a custom dataset: its classes, the paths of each split, and its folds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from popseg_datasets.source import IGNORE

MAX_CLASSES = IGNORE - 1
COLOUR_OFFSET = 1 << 24
"""A colour is encoded as the mask value `COLOUR_PATTERN` + 0xRRGGBB."""
SPLITS = ("train", "val")
LABEL_KEYS = ("masks", "annotations", "labelme", "yolo")
PATH_KEYS = ("images", *LABEL_KEYS, "ids")


@dataclass(frozen=True)
class SplitSource:
    """A directory of images with their labels. Exactly one of `LABEL_KEYS` is set."""

    images: str
    masks: str | None = None
    annotations: str | None = None
    """A COCO JSON file."""
    labelme: str | None = None
    """A directory with one labelme JSON file for each image."""
    yolo: str | None = None
    """A directory with one YOLO text file for each image."""
    ids: str | None = None
    """An id list that selects the images to use."""
    mask_suffix: str | None = None
    """Selects the masks whose stem ends with it."""

    def build_document(self) -> dict[str, str]:
        """Returns the fields that are set, as a split's entry in a dataset file."""
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class DatasetDescription:
    file: Path
    """The YAML file or the directory that the user named."""
    classes: tuple[str, ...]
    """The class names. The first is the background, even if no pixel can have that class."""
    has_background: bool
    class_by_value: Mapping[int, int]
    """The class id, or `IGNORE`, of each mask value or of each YOLO class index plus one."""
    has_ignore_key: bool
    sources: Mapping[str, tuple[SplitSource, ...]]
    """The sources of each split. With `holdout`, both splits have the same sources."""
    folds: Sequence[tuple[int, ...]]
    name: str
    """The file's stem, or the directory's name."""
    root: Path
    """The directory that the paths in `sources` are relative to."""
    bands: tuple[int, ...] | None = None
    """The 1-based indices of the image bands that are input to the model."""
    instances: bool = False
    """Whether every non-zero mask value that is not ignored maps to the single foreground class."""
    holdout: tuple[str, ...] = ()
    """The names of the images under `train` that form the validation split."""
    notes: tuple[str, ...] = ()
    """The decisions that discovery made, to show to the user."""
    document: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The YAML document that gives this description."""


def format_mask_value(value: int) -> str:
    return f"#{value - COLOUR_OFFSET:06x}" if value >= COLOUR_OFFSET else str(value)
