"""Writes confidence maps, and ranks their photos by uncertainty."""

import csv
import io
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator.api.writers.base import Photo
from orchestrator.api.writers.geotiff import encode_geotiff, read_geotiff_tags
from orchestrator.api.writers.output_directory import OutputDirectory
from orchestrator.storage.outputs import write_png

RANKING_FILE = "uncertainty.csv"


class ConfidenceWriter:
    def __init__(self, directory: OutputDirectory, name_prefix: str) -> None:
        directory.check_replaceable(RANKING_FILE)
        self._directory, self._name_prefix = directory, name_prefix
        self._uncertainty_by_photo: dict[Path, float] = {}

    def write_map(self, confidence: np.ndarray, photo: Photo) -> None:
        """Writes `confidence` [H, W], the probability of each pixel's class from 0 to 255, in uint8."""
        self._uncertainty_by_photo[photo.file] = 1 - float(confidence.mean()) / 255
        stem = f"{self._name_prefix}{photo.output_name}.confidence"
        if tags := read_geotiff_tags(photo.file):
            self._directory.write_files({f"{stem}.tif": encode_geotiff(confidence, tags)})
        else:
            write_png(Image.fromarray(confidence), self._directory.path / f"{stem}.png", "confidence")

    def write_ranking(self) -> None:
        """Lists the photos by least confidence, averaged over pixels, with the most uncertain first.

        The paths are absolute and quoted, so a spreadsheet never evaluates a file name as a formula.
        """
        ranking = sorted(self._uncertainty_by_photo.items(), key=lambda item: -item[1])
        writer = csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_STRINGS)
        writer.writerow(["rank", "photo", "uncertainty"])
        for rank, (file, uncertainty) in enumerate(ranking, start=1):
            writer.writerow([rank, str(file.absolute()), round(uncertainty, 6)])
        self._directory.write_files({RANKING_FILE: buffer.getvalue().encode(errors="surrogateescape")})
