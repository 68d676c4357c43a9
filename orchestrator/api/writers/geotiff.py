"""Copies the georeferencing tags of a GeoTIFF to a raster of the same size."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from popseg_datasets.rasters import apply_orientation, read_header, translate_errors

_TIFF_BYTE_ORDER_MARKS = (b"II", b"MM")
_LOCATION_TAGS = (33922, 34264, 50844)
"""ModelTiepoint, ModelTransformation and RPCCoefficient. A georeferenced file has at least one."""
_PARAMETER_TAGS = (33550, 34735, 34736, 34737)
"""ModelPixelScale, GeoKeyDirectory, GeoDoubleParams and GeoAsciiParams."""


class GeoTiffTags(NamedTuple):
    tags: list[tuple[int, int, int, Any, bool]]
    """In the form of tifffile's `extratags`."""
    orientation: int

    def restore_orientation(self, upright_raster: np.ndarray) -> np.ndarray:
        """Returns `upright_raster` in the photo's stored orientation, to which its georeferencing applies."""
        inverse_orientation = {6: 8, 8: 6}.get(self.orientation, self.orientation)
        return np.ascontiguousarray(apply_orientation(upright_raster, inverse_orientation))


def read_geotiff_tags(file: Path) -> GeoTiffTags | None:
    """Returns None if the image `file` is not a georeferenced TIFF."""
    with translate_errors(file, "image"), file.open("rb") as stream:
        if stream.read(2) not in _TIFF_BYTE_ORDER_MARKS:
            return None
        with tifffile.TiffFile(file) as tiff:
            tags = tiff.pages.first.tags
            if not any(code in tags for code in _LOCATION_TAGS):
                return None
            copied_tags = []
            for tag in (tags[code] for code in _LOCATION_TAGS + _PARAMETER_TAGS if code in tags):
                if isinstance(tag.value, str | bytes):  # GeoKeys index the bytes, which tifffile strips.
                    stream.seek(tag.valueoffset)
                    value = stream.read(tag.count)
                else:
                    value = np.ravel(tag.value).tolist()
                copied_tags.append((tag.code, int(tag.dtype), tag.count, value, True))
    return GeoTiffTags(copied_tags, read_header(file).orientation)


def encode_geotiff(raster: np.ndarray, tags: GeoTiffTags, palette: np.ndarray | None = None) -> bytes:
    """Returns the upright uint8 `raster` [H, W] as a GeoTIFF, with the RGB `palette` [256, 3] if given."""
    tifffile.imwrite(
        buffer := io.BytesIO(),
        tags.restore_orientation(raster),
        photometric="minisblack" if palette is None else "palette",
        colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
        compression="zlib",
        software="popseg",
        metadata=None,
        extratags=tags.tags,
    )
    return buffer.getvalue()
