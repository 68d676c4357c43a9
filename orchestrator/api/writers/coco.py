"""COCO's instance segmentation format: one JSON file for all photos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.api.classes import ModelClass
from orchestrator.api.writers.base import DatasetWriter, Photo, encode_json
from orchestrator.api.writers.output_directory import OutputDirectory
from orchestrator.api.writers.polygons import trace_polygons

_ANNOTATION_FILE = "annotations.json"


class CocoWriter(DatasetWriter):
    def __init__(self, directory: OutputDirectory, classes: Sequence[ModelClass]) -> None:
        super().__init__(directory, classes)
        directory.check_replaceable(_ANNOTATION_FILE)
        self._images: list[dict[str, Any]] = []
        self._encoded_annotations: list[bytes] = []  # Lists of coordinates would take 8 times the memory.

    def write_mask(self, mask: np.ndarray, photo: Photo) -> Path:
        self.write_sample(photo, {})
        image_id, (height, width) = len(self._images) + 1, mask.shape
        self._images.append({"id": image_id, "file_name": photo.copy_name, "width": width, "height": height})
        for category_id, model_class in enumerate(self.foreground_classes, start=1):
            polygons = trace_polygons(mask == model_class.value)
            for points, area, box in zip(
                polygons.split_points(polygons.corners),
                polygons.compute_areas().tolist(),
                polygons.compute_boxes().tolist(),
                strict=True,
            ):
                annotation = {
                    "id": len(self._encoded_annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "segmentation": [points.ravel().tolist()],
                    "area": area,
                    "bbox": box,
                    "iscrowd": 0,
                }
                self._encoded_annotations.append(encode_json(annotation))
        return self.directory.path / _ANNOTATION_FILE

    def write_index(self) -> None:
        header = {
            "info": {"description": "Predicted by popseg"},
            "licenses": [],
            "categories": [
                {"id": category_id, "name": model_class.name, "supercategory": ""}
                for category_id, model_class in enumerate(self.foreground_classes, start=1)
            ],
            "images": self._images,
        }
        content = b'%s,"annotations":[%s]}' % (encode_json(header)[:-1], b",".join(self._encoded_annotations))
        self.directory.write_files({_ANNOTATION_FILE: content})
