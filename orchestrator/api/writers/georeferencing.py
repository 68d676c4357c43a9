"""Maps the pixel coordinates of a GeoTIFF to longitude and latitude. It needs the `geo` extra."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from rasterio import warp
from rasterio._err import CPLE_BaseError  # rasterio has no public base class for GDAL's errors.
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.transform import AffineTransformer, GCPTransformer

from popseg_datasets.source import DataError

type Polygon = list[np.ndarray]
"""Closed rings [N, 2] of x and y: the exterior, and then the holes."""

_WGS_84 = "EPSG:4326"
_MIN_CONTROL_POINT_COUNT = 3
_DECIMAL_COUNT = 9
"""In degrees, this is a precision of 0.1 mm."""


class Georeference(NamedTuple):
    file: Path
    transform: Any
    """An affine transform or a list of ground control points, from pixel corners to `crs`."""
    crs: Any

    def project_polygons(self, polygons: list[Polygon]) -> list[list[Polygon]]:
        """Converts `polygons` from pixels to WGS 84. Returns each one's parts, split at the antimeridian."""
        rings = [ring for polygon in polygons for ring in polygon]
        x, y = np.concatenate(rings).T
        transformer_class = GCPTransformer if isinstance(self.transform, list) else AffineTransformer
        with _translate_gdal_errors(self.file), transformer_class(self.transform) as transformer:
            map_points = np.column_stack(transformer.xy(y, x, offset="ul"))
            points = np.column_stack(warp.transform(self.crs, _WGS_84, *map_points.T)).round(_DECIMAL_COUNT)
            if not np.isfinite(points).all() or np.abs(points[:, 1]).max() > 90:
                raise _build_conversion_error(self.file, "some are outside the valid range of its CRS")
            offsets = np.cumsum([len(ring) for ring in rings])[:-1]
            map_rings, projected_rings = iter(np.split(map_points, offsets)), iter(np.split(points, offsets))
            return [
                self._wrap_longitudes(
                    [next(projected_rings) for _ in polygon], [next(map_rings) for _ in polygon]
                )
                for polygon in polygons
            ]

    def _wrap_longitudes(self, polygon: Polygon, map_polygon: Polygon) -> list[Polygon]:
        """`polygon` is `map_polygon`, which is in `self.crs`, converted to WGS 84 point by point."""
        west, east = polygon[0][:, 0].min(), polygon[0][:, 0].max()
        if west >= 180:  # Some geographic rasters count longitude from 0 to 360.
            return [[(ring - (360, 0)).round(_DECIMAL_COUNT) for ring in polygon]]
        if east - west <= 180:
            return [polygon]
        geometry = {"type": "Polygon", "coordinates": [ring.tolist() for ring in map_polygon]}
        geometry = warp.transform_geom(self.crs, _WGS_84, geometry)
        parts = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
        return [[np.round(ring, _DECIMAL_COUNT) for ring in part] for part in parts]


def read_georeference(file: Path) -> Georeference:
    """Reads the tags of the GeoTIFF `file`, and no sidecar file. GDAL corrects for PixelIsPoint."""
    with (
        _translate_gdal_errors(file),
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        file.open("rb") as stream,
        rasterio.open(stream, driver="GTiff") as dataset,
    ):
        control_points, control_crs = dataset.gcps
        transform, crs = dataset.transform, dataset.crs
    if len(control_points) >= _MIN_CONTROL_POINT_COUNT:
        transform, crs = control_points, control_crs
    elif transform.is_identity or transform.is_degenerate:
        raise _build_conversion_error(
            file, f"it has neither an affine transform nor {_MIN_CONTROL_POINT_COUNT} ground control points"
        )
    if not crs or not (crs.is_geographic or crs.is_projected):
        raise _build_conversion_error(file, "it has no geographic or projected CRS")
    return Georeference(file, transform, crs)


@contextmanager
def _translate_gdal_errors(file: Path) -> Iterator[None]:
    try:
        with rasterio.Env():
            yield
    except (CPLE_BaseError, RasterioError, ValueError) as error:
        raise _build_conversion_error(file, " ".join(str(error).split())[:200]) from error


def _build_conversion_error(file: Path, cause: str) -> DataError:
    return DataError(
        f"The coordinates of {file} cannot be converted to WGS 84: {cause}. Correct its georeferencing, "
        "or use --format png, which copies it unchanged."
    )
