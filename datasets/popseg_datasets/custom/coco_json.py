"""COCO JSON, as CVAT, Roboflow and Label Studio export it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from popseg_datasets.custom.annotations import Annotation, Region, parse_size, read_json
from popseg_datasets.source import DataError

_BOX_ONLY = "a box with no outline. Export segmentation, not detection"


class CocoFile(NamedTuple):
    categories: list[str]
    annotations: list[Annotation]
    """One annotation for each image."""


def read_coco(file: Path) -> CocoFile:
    document = read_json(file)
    try:
        return _parse_document(document)
    except ValueError as error:
        raise DataError(f"{file} {error}.") from error


def _parse_document(document: Any) -> CocoFile:
    if not isinstance(document, dict):
        raise ValueError("is not COCO JSON: it is not an object with images, annotations and categories")
    names: dict[str, str] = {}
    for category in _list_entries(document, "categories", "id", "name"):
        key, name = _normalize_id(category["id"]), str(category["name"]).strip()
        if names.setdefault(key, name) != name:
            raise ValueError(
                f"repeats the category id {key:.40}, for {names[key]!r:.40} and {name!r:.40}, "
                "as when files are merged. Give each category its own id"
            )
    images: dict[str, Annotation] = {}
    for image in _list_entries(document, "images", "id", "file_name"):
        key, file_name = _normalize_id(image["id"]), str(image["file_name"]).replace("\\", "/")
        if key in images:
            raise ValueError(
                f"repeats the image id {key:.40}, for {images[key].file_name!r:.80} and {file_name!r:.80}, "
                "as when files are merged. Give each image its own id"
            )
        try:
            images[key] = Annotation(file_name, parse_size(image.get("width"), image.get("height")), [])
        except ValueError as error:
            raise ValueError(f"lists {file_name!r:.80}, which {error}. Correct it") from error
    entries = list(_list_entries(document, "annotations", "image_id", "category_id"))
    if entries and not any(entry.get("segmentation") for entry in entries):
        raise ValueError(f"has no segmentation: each annotation is {_BOX_ONLY}")
    for entry in entries:
        image_id, category_id = _normalize_id(entry["image_id"]), _normalize_id(entry["category_id"])
        if image_id not in images:
            raise ValueError(
                f"has regions of the image id {image_id:.40}, but no such image. Export it again"
            )
        if category_id not in names:
            raise ValueError(
                f"has regions of the category id {category_id:.40}, but no such category. Export it again"
            )
        images[image_id].regions.append(_parse_region(entry, names[category_id]))
    return CocoFile(list(names.values()), list(images.values()))


def _list_entries(document: dict[str, Any], section: str, *fields: str) -> Iterator[dict[str, Any]]:
    """Yields the objects of `section`, each of which has a string or a number in all `fields`."""
    if section not in document:
        raise ValueError(f"is not COCO JSON: it has no {section!r}. Export it in the COCO format")
    entries = document[section] or []
    if not isinstance(entries, list):
        raise ValueError(f"has {entries!r:.40} as {section!r}, which must be a list. Correct it")
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise ValueError(f"has {entry!r:.40} as {section}[{index}], which must be an object. Correct it")
        if "segments_info" in entry:
            raise ValueError("is in COCO's panoptic format. Export instance segmentation")
        for field in fields:
            if not isinstance(entry.get(field), str | int | float):
                actual = f"{entry[field]!r:.40} as" if entry.get(field) is not None else "no"
                raise ValueError(f"has {actual} {section}[{index}].{field}. Give a number or a string")
        yield entry


def _normalize_id(value: str | float) -> str:
    """Maps 7, 7.0 and "7" to one key."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _parse_region(entry: dict[str, Any], label: str) -> Region:
    segmentation = entry.get("segmentation")
    if not segmentation or segmentation == [[]]:
        return Region(label, "invalid", _BOX_ONLY)
    if isinstance(segmentation, dict):
        return Region(label, "run-lengths", segmentation)
    if not isinstance(segmentation, list):
        cause = f"the segmentation {segmentation!r:.40}, not polygons or run lengths. Export it again"
        return Region(label, "invalid", cause)
    if len(segmentation) == 1 and isinstance(segmentation[0], dict):
        return Region(label, "run-lengths", segmentation[0])
    is_one_polygon = all(not isinstance(item, list) or len(item) == 2 for item in segmentation)
    polygons = [segmentation] if is_one_polygon else segmentation
    box = polygons[0]
    if len(polygons) == 1 and len(box) == 4 and all(isinstance(value, int | float) for value in box):
        if box != entry.get("bbox"):
            cause = f"a segmentation of four numbers, {box}, which is neither a polygon nor its bbox"
            return Region(label, "invalid", f"{cause}. Correct or remove that annotation")
        left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
        polygons = [[left, top, right, top, right, bottom, left, bottom]]
    return Region(label, "polygons", polygons)
