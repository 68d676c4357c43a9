"""LabelMe's format: one JSON file beside each photo."""

import base64
import io
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.api.writers.base import IMAGE_DIRECTORY, DatasetWriter, Photo, encode_json
from orchestrator.api.writers.polygons import trace_polygons

_FORMAT_VERSION = "5.4.0"


class LabelMeWriter(DatasetWriter):
    def write_mask(self, mask: np.ndarray, photo: Photo) -> Path:
        encoded_shapes = []
        for model_class in self.foreground_classes:
            polygons = trace_polygons(mask == model_class.value)
            encoded_shapes += [
                encode_json(_build_shape(model_class.name, points))
                for points in polygons.split_points(polygons.compute_inset_points())
            ]
        header = {
            "version": _FORMAT_VERSION,
            "flags": {},
            "imagePath": PurePosixPath(photo.copy_name).name,
            "imageData": None,
            "imageHeight": mask.shape[0],
            "imageWidth": mask.shape[1],
        }
        name = f"{IMAGE_DIRECTORY}/{photo.output_name}.json"
        content = b'%s,"shapes":[%s]}' % (encode_json(header)[:-1], b",".join(encoded_shapes))
        self.write_sample(photo, {name: content})
        return self.directory.path / name


def _build_shape(label: str, points: np.ndarray) -> dict[str, Any]:
    shape = {
        "label": label,
        "shape_type": "polygon",
        "points": points.tolist(),
        "group_id": None,
        "flags": {},
    }
    if points[0, 0] < 1 and points.max() < 1:
        # The region is the top left pixel. popseg's reader would reject its points as normalised.
        Image.new("L", (1, 1), 1).save(buffer := io.BytesIO(), "PNG")
        bitmap = base64.b64encode(buffer.getvalue()).decode()
        return shape | {"shape_type": "mask", "points": [[0, 0], [0, 0]], "mask": bitmap}
    return shape
