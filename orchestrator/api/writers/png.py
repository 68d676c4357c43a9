"""The default format: a palette PNG for each photo, and also a GeoTIFF for a georeferenced photo."""

from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator.api.classes import build_palette
from orchestrator.api.writers.base import MaskWriter, Photo
from orchestrator.api.writers.geotiff import encode_geotiff, read_geotiff_tags
from orchestrator.storage.outputs import write_png


class PngWriter(MaskWriter):
    def write_mask(self, mask: np.ndarray, photo: Photo) -> Path:
        image, palette = Image.fromarray(mask), build_palette(self.classes)
        image.putpalette(palette.tobytes())
        write_png(image, file := self.directory.path / f"{photo.output_name}.png", "mask")
        if tags := read_geotiff_tags(photo.file):
            self.directory.write_files({f"{photo.output_name}.mask.tif": encode_geotiff(mask, tags, palette)})
        return file
