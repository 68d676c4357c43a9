"""Tests the accepted variants of COCO JSON and labelme files, and the errors for invalid ones."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from orchestrator import api
from popseg_datasets.custom.class_names import normalize_class_name
from popseg_datasets.custom.description import read_description
from popseg_datasets.source import DataError
from tests.layouts import (
    SCENE,
    build_coco,
    draw_scene,
    encode_run_lengths,
    read_labels,
    write_file,
    write_photo,
)

RUN_LENGTHS = encode_run_lengths(SCENE[0])


def write_edited_coco(root, section, changes):
    """Changes the first entry of `section`. The first annotation is the small car."""
    document = build_coco({"a": SCENE, "b": []})
    document[section][0] |= changes
    for name in "ab":
        write_photo(root / f"images/{name}.jpg")
    write_file(root / "train.json", document)
    return write_file(
        root / "data.yaml", "classes: [road, car]\ntrain: {images: images, annotations: train.json}"
    )


@pytest.mark.parametrize(
    ("section", "changes"),
    [
        ("images", {"width": None, "height": None}),
        ("images", {"width": "40", "height": 32.0, "id": "0"}),
        ("images", {"file_name": "C:\\export\\A.JPG"}),
        ("categories", {"id": 2, "name": "car"}),
        ("annotations", {"image_id": 0.0, "category_id": "2"}),
        ("annotations", {"segmentation": [8, 8, 14, 8, 14, 12, 8, 12]}),
        ("annotations", {"segmentation": [[8, 8], [14, 8], [14, 12], [8, 12]]}),
        ("annotations", {"segmentation": [[8, 8, 6, 4]], "bbox": [8, 8, 6, 4]}),
        ("annotations", {"segmentation": RUN_LENGTHS}),
    ],
)
def test_coco_variants_give_the_same_labels(tmp_path, section, changes):
    assert (
        read_labels(write_edited_coco(tmp_path, section, changes))["train"][0] == draw_scene(SCENE).tolist()
    )


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("images", {"id": 1}, "repeats the image id 1, for 'a.jpg' and 'b.jpg'"),
        ("images", {"file_name": "b.jpg"}, "b.jpg is listed twice"),
        ("images", {"width": "wide"}, "'a.jpg', which has the width 'wide'"),
        ("images", {"file_name": None}, r"no images\[0\].file_name"),
        ("categories", {"id": 2}, "repeats the category id 2, for 'project' and 'car'"),
        ("annotations", {"category_id": [2]}, r"\[2\] as annotations\[0\].category_id"),
        ("annotations", {"category_id": 9}, "category id 9, but no such category"),
        ("annotations", {"image_id": 9}, "image id 9, but no such image"),
        ("annotations", {"segmentation": [[8, 8, 6, 4]]}, "a.jpg has a segmentation of four numbers"),
        ("annotations", {"segmentation": [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]}, "normalised"),
        ("annotations", {"segmentation": [[1, 1, 9, 1, 9, 39]]}, r"\(9, 39\) lies outside the size 40x32"),
        ("annotations", {"segmentation": [[1, 1, 9, 1, 9, None]]}, "null or not finite"),
        ("annotations", {"segmentation": RUN_LENGTHS | {"counts": RUN_LENGTHS["counts"][:-3]}}, "truncated"),
        ("annotations", {"segmentation": RUN_LENGTHS | {"counts": [5, 5]}}, "cover 10 of 1280 pixels"),
        ("annotations", {"segmentation": "outline"}, "not polygons or run lengths"),
    ],
)
def test_invalid_coco_raises_an_error_with_the_cause(tmp_path, section, changes, message):
    with pytest.raises(DataError, match=message):
        read_labels(write_edited_coco(tmp_path, section, changes))


def test_deeply_nested_json_is_rejected(tmp_path):
    file = write_edited_coco(tmp_path, "images", {})
    write_file(tmp_path / "train.json", "[" * 500_000 + "]" * 500_000)
    with pytest.raises(DataError, match=r"nested too deeply|not COCO JSON"):
        read_labels(file)


def test_undeclared_category_is_skipped_with_a_warning(tmp_path):
    file = write_edited_coco(tmp_path, "annotations", {"category_id": 0})
    assert read_labels(file)["train"][0] == draw_scene(SCENE[1:]).tolist()
    assert any("not drawn: 'project'" in warning for warning in api.check(file).warnings)


def write_shapes(root, *shapes):
    write_photo(root / "a.jpg")
    keys = ("label", "shape_type", "points", "mask")
    write_file(root / "a.json", {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes]})
    return root


def test_labelme_shapes_and_ignored_regions(tmp_path):
    Image.fromarray(np.eye(2, dtype=np.uint8)).save(stream := io.BytesIO(), "PNG")
    write_shapes(
        tmp_path,
        ("__ignore__", "rectangle", [[0, 0], [2, 2]]),
        ("car", "mask", [[5, 6], [6, 7]], base64.b64encode(stream.getvalue()).decode()),
        ("road", "rectangle", [[10, 10], [0, 0]]),
        ("road ", "circle", [[28, 20], [28, 28]]),
    )
    labels, expected = np.array(read_labels(tmp_path)["train"][0]), draw_scene([(1, 0, 0, 10, 10)])
    expected[:2, :2], expected[6, 5], expected[7, 6] = 255, 2, 2
    assert (labels[:, :15] == expected[:, :15]).all()
    assert (labels[:, 15:] == 1).sum() == pytest.approx(np.pi * 8**2, rel=0.05)


def test_labelme_shape_without_area_is_rejected(tmp_path):
    with pytest.raises(DataError, match="'line', labelled 'road', which encloses no area"):
        read_labels(write_shapes(tmp_path, ("road", "line", [[0, 0], [9, 9]])))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("classes: [__ignore__, _background_, leaf, stem]", {-1: 255, 0: 0, 1: 1, 2: 2, 255: 255}),
        ("classes: [Background, leaf, stem, __ignore__]", {0: 0, 1: 1, 2: 2, 3: 255, 255: 255}),
        ("classes: {1: leaf, 2: stem, 3: LEAF}\nignore: -100", {-100: 255, 0: 0, 1: 1, 2: 2, 3: 1}),
    ],
)
def test_class_values(tmp_path, text, expected):
    description = read_description(write_file(tmp_path / "a.yaml", text + "\ntrain: {images: i, masks: m}"))
    assert (description.classes, description.class_by_value) == (("background", "leaf", "stem"), expected)


def test_class_names_are_compared_without_case_spacing_and_unicode_form():
    spellings = ["café table", "Cafe\u0301  Table ", "CAFÉ\u00a0TABLE", "café_table", "café\u200btable."]
    assert len(set(map(normalize_class_name, spellings))) == 1
    assert len(set(map(normalize_class_name, ["type 1 1", "type 11", "ignore", "__ignore__"]))) == 4
