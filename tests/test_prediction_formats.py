"""`predict --format coco|labelme|yolo` writes datasets from which other rasterizers recover the masks."""

import json
import shutil

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from scipy import ndimage

from orchestrator import api
from popseg_datasets.custom.discovery import discover_description
from popseg_datasets.custom.pairing import list_pairs
from tests.prediction_support import CLASSES, MODEL, PHOTO_DIRECTORY, build_masks, write_masks, write_photo
from tests.support import run_verb

DATASET_FORMATS = ["coco", "labelme", "yolo"]
VALUE_BY_NAME = {model_class.name: model_class.value for model_class in CLASSES}


@pytest.fixture(scope="module")
def model():
    return api.Model.load(MODEL)


@pytest.fixture
def mask_by_photo(tmp_path):
    return {
        write_photo(tmp_path / f"photos/{name}.png", mask.shape, seed): mask
        for seed, (name, mask) in enumerate(build_masks().items())
    }


def read_dataset(directory, value_by_name):
    """Returns the masks that popseg's dataset reader finds in `directory`, keyed by the photo's content."""
    description, problems, warnings = discover_description(directory, hold_out=False), [], []
    values = np.array([value_by_name.get(name, -1) for name in description.classes])
    pairs = list(list_pairs(description, "train", directory, problems, warnings))
    assert (problems, warnings) == ([], [])
    return {pair.image_file.read_bytes(): values[pair.rasterize()] for pair in pairs}


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_pycocotools_recovers_each_region_with_its_area_and_box(tmp_path, mask_by_photo):
    coco = COCO(write_masks("coco", tmp_path / "out", mask_by_photo)[0])
    assert [image["file_name"] for image in coco.imgs.values()] == [file.name for file in mask_by_photo]
    assert len(coco.anns) == len(coco.dataset["annotations"])
    for image_id, expected in zip(coco.imgs, mask_by_photo.values(), strict=True):
        actual = np.zeros(expected.shape, int)
        for annotation in coco.imgToAnns[image_id]:
            region = coco.annToMask(annotation)
            actual += region * VALUE_BY_NAME[coco.cats[annotation["category_id"]]["name"]]
            assert (annotation["area"], tuple(annotation["bbox"])) == (
                region.sum(),
                cv2.boundingRect(np.ascontiguousarray(region)),
            )
        np.testing.assert_array_equal(actual, expected)
        assert len(coco.imgToAnns[image_id]) == sum(ndimage.label(expected == value)[1] for value in (7, 255))


def test_labelme_polygons_give_the_mask_when_pillow_draws_them(tmp_path, mask_by_photo):
    files = write_masks("labelme", tmp_path / "out", mask_by_photo)
    for file, (photo, expected) in zip(files, mask_by_photo.items(), strict=True):
        document = json.loads(file.read_bytes())
        assert (file.parent / document["imagePath"]).read_bytes() == photo.read_bytes()
        draw = ImageDraw.Draw(canvas := Image.new("L", (document["imageWidth"], document["imageHeight"])))
        for shape in document["shapes"]:
            draw_shape = draw.polygon if shape["shape_type"] == "polygon" else draw.rectangle
            draw_shape(list(map(tuple, shape["points"])), fill=VALUE_BY_NAME[shape["label"]])
        np.testing.assert_array_equal(canvas, expected)


def test_yolo_polygons_give_the_mask_when_opencv_fills_them(tmp_path, mask_by_photo):
    wide_mask = np.tile(build_masks()["dense_noise"][:4], (1, 1000))
    mask_by_photo[write_photo(tmp_path / "wide.png", wide_mask.shape)] = wide_mask
    files = write_masks("yolo", tmp_path / "out", mask_by_photo)
    names = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())["names"]
    assert names == {0: "straße: 道路", 1: "no"}
    for file, expected in zip(files, mask_by_photo.values(), strict=True):
        actual = np.zeros_like(expected)
        for class_index, *coordinates in map(str.split, file.read_text().splitlines()):
            points = np.array(coordinates, np.float32).reshape(-1, 2) * expected.shape[::-1]
            cv2.fillPoly(actual, [points.astype(np.int32)], VALUE_BY_NAME[names[int(class_index)]])
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("output_format", DATASET_FORMATS)
@pytest.mark.parametrize("first_name", ["background", "sky"])
def test_dataset_reader_recovers_the_masks(tmp_path, mask_by_photo, output_format, first_name):
    classes = [CLASSES[0].model_copy(update={"name": first_name}), *CLASSES[1:]]
    write_masks(output_format, tmp_path / "out", mask_by_photo, classes)
    actual = read_dataset(tmp_path / "out", {each.name: each.value for each in classes})
    for photo, expected in mask_by_photo.items():
        np.testing.assert_array_equal(actual[photo.read_bytes()], expected)


@pytest.mark.parametrize("output_format", DATASET_FORMATS)
def test_predicted_dataset_passes_check_and_matches_the_model(tmp_path, model, output_format):
    names = [
        "a/x.png",
        "b/x.png",
        "b/x.jpg",
        "b/images/x.png",
        "a__x.png",
        "größe 写真.v2.png",
        "rotated.jpg",
    ]
    photos = [tmp_path / "photos" / name for name in names]
    sources = sorted((PHOTO_DIRECTORY.parent / "train").glob("*.png"))
    for index, photo in enumerate(photos):
        photo.parent.mkdir(parents=True, exist_ok=True)
        (exif := Image.Exif())[274] = 6 if photo.stem == "rotated" else 1
        Image.open(sources[index % len(sources)]).resize((60 + index, 40)).save(photo, exif=exif)
    output_directory = tmp_path / "photos/out"
    options = ["--format", output_format, "--confidence", "--overlays", "--out", output_directory]
    for _ in range(2):  # The second run must not take the first one's output for photos.
        assert "7 mask(s)" in run_verb("predict", MODEL, tmp_path / "photos", *options)
    run_verb("check", "--dataset", output_directory, "--sheet", tmp_path / "sheet.png")
    actual = read_dataset(output_directory, {name: value for value, name in model.classes.items()})
    assert len(actual) == len(photos)
    assert actual[photos[-1].read_bytes()].shape == (66, 40)
    for photo in photos:
        np.testing.assert_array_equal(actual[photo.read_bytes()], model.segment(photo))
    if output_format == "yolo":  # Ultralytics replaces the last `images` of a path with `labels`.
        assert not any(path.is_dir() for path in (output_directory / "images").iterdir())


@pytest.mark.parametrize("output_format", DATASET_FORMATS)
def test_photos_in_the_image_directory_are_neither_duplicated_nor_replaced(tmp_path, model, output_format):
    photo = write_photo(tmp_path / "out/images/site/a.png", (30, 40))
    content = photo.read_bytes()
    assert not api.predict(model, photo.parent, tmp_path / "out", format=output_format).problems
    assert list((tmp_path / "out").rglob("*.png")) == [photo]
    other_photo = write_photo(tmp_path / "other/site__a.png", (30, 40), seed=1)
    photo = photo.rename(tmp_path / "out/images/site__a.png")
    assert not api.predict(model, photo, tmp_path / "out", format=output_format).problems
    (problem,) = api.predict(model, other_photo, tmp_path / "out", format=output_format).problems
    assert f"{photo} is not popseg's" in problem
    assert photo.read_bytes() == content


@pytest.mark.parametrize(
    ("output_format", "edited_name", "exit_status"),
    [
        ("coco", "annotations.json", 2),
        ("labelme", "images/a.json", 1),
        ("yolo", "labels/a.txt", 1),
        ("yolo", "data.yaml", 2),
        ("geojson", "a.geojson", 1),
        ("png", "uncertainty.csv", 2),
    ],
)
def test_only_unmodified_outputs_are_replaced(tmp_path, output_format, edited_name, exit_status):
    output_directory = tmp_path / "out"
    options = ["--format", output_format, "--confidence", "--out", output_directory]
    snapshots = []
    for seed in range(2):
        run_verb("predict", MODEL, write_photo(tmp_path / "a.png", (30, 40 + seed), seed), *options)
        snapshots.append(read_files(output_directory))
    assert snapshots[0] != snapshots[1]
    with (output_directory / edited_name).open("a") as stream:
        stream.write("\n")
    expected = read_files(output_directory)
    photo = write_photo(tmp_path / "a.png", (50, 50))
    assert f"{edited_name} is not popseg's" in run_verb("predict", MODEL, photo, *options, status=exit_status)
    assert read_files(output_directory) == expected


def test_yolo_class_indices_of_existing_labels_keep_their_names(tmp_path, mask_by_photo):
    write_masks("yolo", tmp_path / "out", mask_by_photo, CLASSES[:2])
    write_masks("yolo", tmp_path / "out", mask_by_photo, CLASSES)
    expected = read_files(tmp_path / "out")
    with pytest.raises(api.InputError, match="lists other classes"):
        write_masks("yolo", tmp_path / "out", mask_by_photo, CLASSES[::-1])
    assert read_files(tmp_path / "out") == expected


def test_unreadable_photo_is_left_out_of_the_coco_file(tmp_path, model):
    shutil.copy(PHOTO_DIRECTORY / "0.png", tmp_path)
    (tmp_path / "broken.jpg").write_text("text")
    masks, (problem,) = api.predict(model, tmp_path, tmp_path / "out", format="coco")
    assert "broken.jpg is not a readable image" in problem
    assert [image["file_name"] for image in COCO(masks[tmp_path / "0.png"]).imgs.values()] == ["0.png"]


def test_unknown_format_is_rejected_before_any_output(tmp_path):
    output = run_verb("predict", MODEL, PHOTO_DIRECTORY, "--format", "cocco", "--out", tmp_path, status=2)
    assert "Unknown format 'cocco'. Did you mean 'coco'?" in output
    assert not list(tmp_path.iterdir())
