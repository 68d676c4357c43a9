"""YOLO's segmentation labels: one text file for each image, one polygon on each line."""

import re
from pathlib import Path

from popseg_datasets.custom.annotations import Annotation, Region
from popseg_datasets.id_lists import read_text
from popseg_datasets.source import DataError

_MAX_COORDINATE = 2


def read_yolo(file: Path) -> Annotation:
    regions = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.split():
            try:
                regions.append(_parse_line(fields))
            except ValueError as error:
                raise DataError(f"{file}, line {line_number}, {error}.") from error
    return Annotation(file.name, None, regions)


def _parse_line(fields: list[str]) -> Region:
    if not (index := re.fullmatch(r"([0-9]{1,5})(\.0*)?", fields[0])):
        raise ValueError(
            f"starts with {fields[0]!r:.30}, not with a class index. Write INDEX X1 Y1 X2 Y2 ..."
        )
    try:
        coordinates = [float(field) for field in fields[1:]]
    except ValueError as error:
        raise ValueError(
            f"has a coordinate that is not a number ({error!s:.70}). Use decimal points"
        ) from error
    if len(coordinates) == 4:
        raise ValueError("has a box with no outline. Export segmentation, not detection")
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(f"has {len(coordinates)} coordinates. A polygon needs three or more x y pairs")
    if max(coordinates) > _MAX_COORDINATE:
        raise ValueError(f"has the coordinate {max(coordinates):g}. Divide x and y by the width and height")
    return Region(str(int(index[1])), "unit-polygons", [coordinates])
