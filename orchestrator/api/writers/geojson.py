"""GeoJSON (RFC 7946): one feature collection for each photo, with one feature for each region."""

import itertools
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.api.classes import ModelClass
from orchestrator.api.writers.base import MaskWriter, Photo, encode_json
from orchestrator.api.writers.geotiff import read_geotiff_tags
from orchestrator.api.writers.output_directory import OutputDirectory
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.api.writers.georeferencing import Georeference, Polygon

_PIXEL_CRS = {"type": "name", "properties": {"name": 'LOCAL_CS["pixels",UNIT["pixel",1]]'}}
"""Without this member of the 2008 specification, GDAL would read pixel coordinates as degrees."""
_MAX_EDGE_PIXELS = 64
"""A straight edge is a curve in WGS 84, so a longer one gets intermediate vertices."""
_POLYGON_BATCH_SIZE = 4096


class GeoJsonWriter(MaskWriter):
    def __init__(self, directory: OutputDirectory, classes: Sequence[ModelClass]) -> None:
        super().__init__(directory, classes)
        if not find_spec("rasterio"):
            raise InputError("--format geojson needs rasterio. Install popseg[geo].")

    def write_mask(self, mask: np.ndarray, photo: Photo) -> Path:
        from orchestrator.api.writers.georeferencing import read_georeference

        header: dict[str, Any] = {"type": "FeatureCollection"}
        if tags := read_geotiff_tags(photo.file):
            features = self._build_features(tags.restore_orientation(mask), read_georeference(photo.file))
        else:
            header["crs"], features = _PIXEL_CRS, self._build_features(mask, None)
        content = b'%s,"features":[%s]}' % (encode_json(header)[:-1], b",".join(map(encode_json, features)))
        self.directory.write_files({(name := f"{photo.output_name}.geojson"): content})
        return self.directory.path / name

    def _build_features(
        self, mask: np.ndarray, georeference: Georeference | None
    ) -> Iterator[dict[str, Any]]:
        from rasterio.features import shapes

        name_by_value = {model_class.value: model_class.name for model_class in self.foreground_classes}
        is_foreground = np.isin(np.arange(256), list(name_by_value))[mask]
        regions = shapes(np.ascontiguousarray(mask), is_foreground, connectivity=4)
        for batch in itertools.batched(regions, _POLYGON_BATCH_SIZE, strict=False):
            polygons = [[np.array(ring, int) for ring in geometry["coordinates"]] for geometry, _ in batch]
            multipolygons = (
                georeference.project_polygons([list(map(_subdivide_edges, rings)) for rings in polygons])
                if georeference
                else [[polygon] for polygon in polygons]
            )
            for (_, value), polygon, parts in zip(batch, polygons, multipolygons, strict=True):
                exterior_area, *hole_areas = (abs(_compute_signed_area(ring)) for ring in polygon)
                properties = {
                    "class": name_by_value[int(value)],
                    "value": int(value),
                    "pixel_count": round(exterior_area - sum(hole_areas)),
                }
                yield {"type": "Feature", "properties": properties, "geometry": _build_geometry(parts)}


def _subdivide_edges(ring: np.ndarray) -> np.ndarray:
    """Returns the rectilinear `ring` [N, 2] with no edge longer than `_MAX_EDGE_PIXELS`."""
    lengths = np.abs(ring[1:] - ring[:-1]).sum(1)
    if lengths.max() <= _MAX_EDGE_PIXELS:
        return ring
    counts = -(-lengths // _MAX_EDGE_PIXELS)
    edge_indices = np.repeat(np.arange(len(counts)), counts)
    distances = (np.arange(len(edge_indices)) - (np.cumsum(counts) - counts)[edge_indices]) * _MAX_EDGE_PIXELS
    directions = np.sign(ring[1:] - ring[:-1])[edge_indices]
    return np.concatenate([ring[edge_indices] + distances[:, None] * directions, ring[-1:]])


def _compute_signed_area(ring: np.ndarray) -> float:
    """Returns the area of the closed `ring` [N, 2], positive if it is counterclockwise with y upwards."""
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _build_geometry(parts: list[Polygon]) -> dict[str, Any]:
    """Applies RFC 7946's right-hand rule: exteriors are counterclockwise, and holes clockwise."""
    coordinates = [
        [
            (ring if (_compute_signed_area(ring) > 0) == (ring_index == 0) else ring[::-1]).tolist()
            for ring_index, ring in enumerate(part)
        ]
        for part in parts
    ]
    if len(parts) == 1:
        return {"type": "Polygon", "coordinates": coordinates[0]}
    return {"type": "MultiPolygon", "coordinates": coordinates}
