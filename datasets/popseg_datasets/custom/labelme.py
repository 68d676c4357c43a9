"""labelme's JSON files, one for each image."""

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image

from popseg_datasets.custom.annotations import Annotation, Region, parse_size, read_json
from popseg_datasets.source import DataError


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list)


def read_labelme(file: Path) -> Annotation | None:
    """Returns the annotation in `file`, or None if its JSON is not in labelme's format."""
    if not is_labelme(document := read_json(file)):
        return None
    try:
        size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
        regions = [_parse_shape(shape, index) for index, shape in enumerate(document["shapes"])]
    except ValueError as error:
        raise DataError(f"{file} {error}. Correct it.") from error
    return Annotation(str(document.get("imagePath") or "").replace("\\", "/"), size, regions)


def _parse_shape(shape: Any, index: int) -> Region:
    if not isinstance(shape, dict) or not isinstance(shape.get("label"), str | int):
        raise ValueError(f"has no label in shapes[{index}]")
    label, kind, points = (
        str(shape["label"]).strip(),
        shape.get("shape_type") or "polygon",
        shape.get("points"),
    )
    try:
        match kind, points:
            case "rectangle", [[left, top], [right, bottom]]:
                return Region(label, "polygons", [[left, top, right, top, right, bottom, left, bottom]])
            case "polygon" | "rectangle" | "rotation" | "oriented_rectangle", _:
                return Region(label, "polygons", [points])
            case "circle", [_, _]:
                return Region(label, "circle", points)
            case "mask", [[left, top], _]:
                with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as image:
                    bitmap = image.convert("L").point(lambda value: 255 * (value > 0), "1")
                return Region(label, "bitmap", ((int(left), int(top)), bitmap))
    except (OSError, KeyError, TypeError, ValueError, OverflowError, Image.DecompressionBombError) as error:
        raise ValueError(f"has an unreadable mask in shapes[{index}] ({error})") from error
    cause = f"a shape of type {kind!r:.30}, labelled {label!r:.40}, which encloses no area"
    return Region(label, "invalid", f"{cause}. Redraw it as a polygon, or omit its label from classes")
