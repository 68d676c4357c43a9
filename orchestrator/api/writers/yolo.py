"""Ultralytics' segmentation format: one text file for each photo, with one polygon on each line."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from orchestrator.api.classes import ModelClass
from orchestrator.api.writers.base import IMAGE_DIRECTORY, DatasetWriter, Photo
from orchestrator.api.writers.output_directory import OutputDirectory
from orchestrator.api.writers.polygons import trace_polygons
from orchestrator.errors import OutputError

_CONFIG_FILE = "data.yaml"


class YoloWriter(DatasetWriter):
    def __init__(self, directory: OutputDirectory, classes: Sequence[ModelClass]) -> None:
        super().__init__(directory, classes)
        config = {
            "train": IMAGE_DIRECTORY,
            "val": IMAGE_DIRECTORY,  # Ultralytics requires this key.
            "names": {index: model_class.name for index, model_class in enumerate(self.foreground_classes)},
        }
        self._config = yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode()
        directory.check_replaceable(_CONFIG_FILE, self._config)
        # `names` is the last key, so a model with appended classes extends the existing content.
        if (file := directory.path / _CONFIG_FILE).exists() and not self._config.startswith(
            file.read_bytes()
        ):
            raise OutputError(
                f"{file} lists other classes than this model's, so replacing it would change the meaning of "
                "the class indices in existing label files. Change --out."
            )

    def choose_relative_path(self, file: Path, relative_path: Path) -> Path:
        """Flattens subdirectories: Ultralytics finds no labels below one that is also named `images`."""
        return super().choose_relative_path(file, Path("__".join(relative_path.parts)))

    def write_mask(self, mask: np.ndarray, photo: Photo) -> Path:
        decimal_count = len(str(max(mask.shape))) + 2  # The rounding error is below 0.005 pixels.
        point_format, lines = f" %.{decimal_count}f" * 2, []
        for class_index, model_class in enumerate(self.foreground_classes):
            polygons = trace_polygons(mask == model_class.value)
            lines += [
                f"{class_index}{point_format * len(points) % tuple(points.ravel().tolist())}\n"
                for points in polygons.split_points(polygons.compute_inset_points() / mask.shape[::-1])
            ]
        name = f"labels/{photo.output_name}.txt"
        self.write_sample(photo, {name: "".join(lines).encode()})
        return self.directory.path / name

    def write_index(self) -> None:
        self.directory.write_files({_CONFIG_FILE: self._config})
