"""The interface of an output format, and the directory layout that the dataset formats share."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orchestrator.api.classes import ModelClass
from orchestrator.api.writers.output_directory import OutputDirectory
from popseg_datasets.custom.class_names import BACKGROUND, normalize_class_name
from popseg_datasets.rasters import translate_errors

IMAGE_DIRECTORY = "images"


class Photo(NamedTuple):
    file: Path
    output_name: str
    """The relative path of the photo's output files, without an extension. It is unique in a run."""

    @property
    def copy_name(self) -> str:
        """The path of the photo's copy, relative to `IMAGE_DIRECTORY`."""
        return self.output_name + self.file.suffix


class MaskWriter:
    """Writes the masks of one run. The constructor writes no file, and raises if the run cannot succeed."""

    preview_prefix = ""
    """The prefix of the paths of overlays and confidence maps, relative to the output directory."""

    def __init__(self, directory: OutputDirectory, classes: Sequence[ModelClass]) -> None:
        self.directory, self.classes = directory, classes
        self.foreground_classes = [
            model_class for model_class in classes if normalize_class_name(model_class.name) != BACKGROUND
        ]

    def choose_relative_path(self, file: Path, relative_path: Path) -> Path:
        """Returns the path from which the `output_name` of the photo `file` is derived."""
        return relative_path

    def write_mask(self, mask: np.ndarray, photo: Photo) -> Path:
        """Writes `mask` [H, W], which has class values and is upright. Returns the file that holds it."""
        raise NotImplementedError

    def write_index(self) -> None:
        """Writes the files that describe the whole run. It is called after the last `write_mask`."""


class DatasetWriter(MaskWriter):
    """A format whose readers need the photos, which it copies to `IMAGE_DIRECTORY`."""

    preview_prefix = "previews/"

    def choose_relative_path(self, file: Path, relative_path: Path) -> Path:
        """A photo that is already in `IMAGE_DIRECTORY` keeps its path, so that it is not duplicated."""
        image_directory = self.directory.path / IMAGE_DIRECTORY
        return file.relative_to(image_directory) if file.is_relative_to(image_directory) else relative_path

    def write_sample(self, photo: Photo, label_files: Mapping[str, bytes]) -> None:
        """Writes a copy of `photo` and `label_files`, or none of them if any is not replaceable."""
        with translate_errors(photo.file, "image"):
            content = photo.file.read_bytes()
        self.directory.write_files({f"{IMAGE_DIRECTORY}/{photo.copy_name}": content, **label_files})


def encode_json(document: Any) -> bytes:
    """Returns compact ASCII JSON, which readers decode correctly in any locale."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
