"""Tests dataset discovery: layouts, classes, the held-out split and errors."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from orchestrator import api
from orchestrator.api.data import open_dataset
from orchestrator.experiment.resolve import resolve
from popseg_datasets.custom.description import read_description
from popseg_datasets.custom.holdout import choose_holdout
from popseg_datasets.custom.saving import render_description
from popseg_datasets.source import DataError
from tests.layouts import (
    HEIGHT,
    LAYOUTS,
    NAMES,
    SCENE,
    WIDTH,
    build_coco,
    draw_scene,
    read_labels,
    write_coco,
    write_file,
    write_masks,
    write_photo,
    write_yolo,
)
from tests.support import run_verb

SPLITS = {"train": {"a1": SCENE, "a2": SCENE[:1]}, "val": {"b1": SCENE[1:]}}
IMAGE_PATH, MASK_PATH = "images/{name}.jpg", "masks/{name}.png"
TEN_SCENES = {"train": {f"n{index}": SCENE for index in range(10)}}


@st.composite
def generate_box(draw):
    left, top = draw(st.integers(0, WIDTH - 2)), draw(st.integers(0, HEIGHT - 2))
    right, bottom = draw(st.integers(left + 2, WIDTH)), draw(st.integers(top + 2, HEIGHT))
    return draw(st.integers(1, 2)), left, top, right, bottom


def save_description(directory, file):
    return write_file(file, render_description(read_description(directory), file))


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(scenes=st.lists(st.lists(generate_box(), min_size=1, max_size=4), min_size=2, max_size=2))
def test_every_layout_and_its_saved_description_give_the_written_labels(layout, scenes):
    splits = {"train": {"día 1.5": SCENE, "x2": scenes[0]}, "val": {"x3": scenes[1]}}
    expected = {
        split: [draw_scene(scene).tolist() for scene in item.values()] for split, item in splits.items()
    }
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "data")
        LAYOUTS[layout](root, splits)
        assert read_labels(root) == expected
        assert read_labels(save_description(root, Path(directory, "saved/data.yaml"))) == expected


@pytest.mark.parametrize("layout", ["roboflow-coco", "labelme", "ultralytics-yolo", "voc", "kind-first"])
def test_a_fifth_is_held_out_except_from_supports(tmp_path, layout):
    for name in ("first", "second"):
        LAYOUTS[layout](tmp_path / name, TEN_SCENES)
    first, second = (read_description(tmp_path / name) for name in ("first", "second"))
    assert first.holdout == second.holdout
    assert "2 of 10 images are held out" in first.notes[-1]
    saved = save_description(tmp_path / "first", tmp_path / "first/saved.yaml")
    assert read_description(saved).holdout == first.holdout
    for dataset in (tmp_path / "second", saved, tmp_path / "first"):
        assert [len(labels) for labels in read_labels(dataset).values()] == [8, 2]
    for name in ("first", "second"):
        assert [len(labels) for labels in read_labels(tmp_path / name, hold_out=False).values()] == [10, 0]


def test_the_holdout_keeps_rare_classes_in_training_and_augmented_copies_together():
    assert choose_holdout({f"n{i}": {"road", f"rare{i}"} if i != 6 else {"road"} for i in range(10)}) == [
        "n6"
    ]
    holdout = choose_holdout({f"{i}_jpg.rf.{copy}": {"road"} for i in range(5) for copy in "abc"})
    assert [name[1:] for name in holdout] == ["_jpg.rf.a", "_jpg.rf.b", "_jpg.rf.c"]
    assert choose_holdout({"a": {"bus", "car"}, "b": {"cat"}}) == ["b"]
    assert choose_holdout({"a": {"bus"}}) == []


def test_a_test_split_is_used_only_without_a_validation_split(tmp_path):
    LAYOUTS["split-first"](tmp_path, {"training": SPLITS["train"], "test": {"c1": SCENE}})
    assert read_labels(tmp_path)["val"] == [draw_scene(SCENE).tolist()]
    LAYOUTS["split-first"](tmp_path, {"valid": SPLITS["val"]})
    assert read_labels(tmp_path)["val"] == [draw_scene(SCENE[1:]).tolist()]
    assert "The test split is not used." in read_description(tmp_path).notes


def test_several_image_directories_form_one_split(tmp_path):
    for tile in ("Tile 1", "Tile 2"):
        write_masks(
            tmp_path,
            {"": {f"{tile}a": SCENE, f"{tile}b": SCENE}},
            f"{tile}/{IMAGE_PATH}",
            f"{tile}/{MASK_PATH}",
        )
    for dataset in (tmp_path, save_description(tmp_path, tmp_path / "saved/data.yaml")):
        assert [len(labels) for labels in read_labels(dataset).values()] == [3, 1]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 255, 0], {"background": 856, "foreground": 424}),
        ([0, 7, 7], {"background": 832, "foreground": 448}),
        ([0, 1, 2], {"background": 832, "class_1": 424, "class_2": 24}),
        ([2, 1, 255], {"class_1": 424, "class_2": 832}),
        ([0, 128, 255], {"background": 832, "class_128": 424, "class_255": 24}),
        ([(0, 0, 0), (9, 0, 0), (0, 0, 9)], {"background": 832, "class_090000": 424, "class_000009": 24}),
    ],
)
def test_masks_without_class_names(tmp_path, values, expected):
    write_masks(
        tmp_path, {"": {"a": SCENE}}, IMAGE_PATH, MASK_PATH, None, np.array(values, np.uint8).__getitem__
    )
    findings = api.check(tmp_path)
    assert {item.name: item.train_pixels for item in findings.classes if item.train_pixels} == expected


def test_instance_ids_are_one_class(tmp_path):
    ids = np.arange(80, dtype=np.uint16).reshape(8, 10).repeat(4, 0).repeat(4, 1)
    write_masks(tmp_path / "data", {"": {"a": SCENE}}, IMAGE_PATH, MASK_PATH, None, lambda labels: ids)
    for dataset in (tmp_path / "data", save_description(tmp_path / "data", tmp_path / "saved.yaml")):
        assert [item.train_pixels for item in api.check(dataset).classes] == [16, 79 * 16]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no images"),
        ({"a.jpg": None}, "no masks under a usual name"),
        ({"a.jpg": None, "a.xml": "<annotation/>"}, "Export segmentation, not detection"),
        ({"a.jpg": None, "c.json": build_coco({"a": SCENE}, encode=lambda box: [])}, "not detection"),
        ({"b.jpg": None, "c.json": build_coco({"a": SCENE})}, "Export again with images"),
        (
            {"a.jpg": None, "train.json": build_coco({"a": SCENE}), "val.json": '{"images": ['},
            "not valid JSON",
        ),
        ({"images/a.jpg": None, "labels/a.txt": "0 .5 .5 .1 .1"}, "a.txt, line 1, has a box with no outline"),
        ({"images/a.jpg": None, "labels/a.txt": "0 1 1 9 1 9 9"}, "Divide x and y"),
        ({"images/a.jpg": None, "labels/a.txt": "0 0,1 0,1 0,5 0,1 0,5 0,5"}, "decimal points"),
        ({"images/a.jpg": None, "masks/a.png": None, "labels/a.png": None}, "could be in labels or in masks"),
        ({"images/a.jpg": None, "masks/a_color.png": None, "masks/a_ids.png": None}, "mask_suffix"),
        ({"images/a.jpg": None, "masks/a.png": draw_scene([])}, "holds only the background"),
        ({"images/a.jpg": None, "masks/a.png": draw_scene(SCENE), "classes.txt": "a\nb"}, "values 0 to 2"),
    ],
)
def test_invalid_directory_raises_an_error_with_the_cause(tmp_path, files, message):
    for name, content in files.items():
        write_photo(tmp_path / name) if content is None else write_file(tmp_path / name, content)
    with pytest.raises(DataError, match=message):
        read_description(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images", "train must have keys, from images, masks"),
        ("train: {images: i, mask: m}", "train has the unknown key 'mask'. Did you mean 'masks'"),
        ("val: {images: i, masks: m, yolo: y}", "val needs the path of its images"),
        ("val: {images: [i], masks: m}", "val needs the path of its images"),
        ("train: {images: i, yolo: y, mask_suffix: _ids}", "train has mask_suffix without masks"),
        ("holdout: a", "holdout must list names"),
        ("folds: [car]", "each fold a list of class names"),
        ("bands: [1, 2]", r"bands is \['1', '2'\]"),
        ("bands: 0", "bands is '0'"),
        ("instances: 1", "instances is '1'. Give true or false"),
        ("bands:", "it names no images"),
    ],
)
def test_invalid_dataset_file_structure_raises_an_error_with_the_key(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_description(write_file(tmp_path / "data.yaml", f"classes: [road, car]\n{text}"))


def test_mask_suffix_chooses_among_several_masks(tmp_path):
    write_masks(tmp_path, {"": {"a": SCENE}}, "images/{name}_left.jpg", "masks/{name}_ids.png")
    write_photo(tmp_path / "masks/a_color.png")
    split_source = {"images": "images", "masks": "masks", "mask_suffix": "_ids"}
    file = write_file(tmp_path / "data.yaml", {"classes": NAMES, "train": split_source})
    assert read_labels(file)["train"] == [draw_scene(SCENE).tolist()]


def test_one_naming_mismatch_gives_one_message(tmp_path):
    write_masks(tmp_path, TEN_SCENES, "images/{name}.jpg", "masks/9{name}.png")
    file = write_file(
        tmp_path / "data.yaml", {"classes": NAMES, "train": {"images": "images", "masks": "masks"}}
    )
    (problem,) = (problem for problem in api.check(file).problems if "mask" in problem)
    assert "10 images" in problem
    assert "images are named like 'n0.jpg', and masks like '9n0.png'" in problem


def test_unrelated_unmatched_files_are_not_paired(tmp_path):
    write_masks(tmp_path, SPLITS, IMAGE_PATH, MASK_PATH)
    write_masks(tmp_path, {"": {"eye": SCENE}}, "images/{name}_left.jpg", "masks/{name}_right.png")
    unpaired_image, unpaired_mask = api.check(tmp_path).problems
    assert "eye_left.jpg has no mask" in unpaired_image
    assert "eye_right.png has no image" in unpaired_mask


def test_yolo_config_file_and_images_without_labels(tmp_path):
    LAYOUTS["roboflow-yolo"](tmp_path, SPLITS)
    write_photo(tmp_path / "val/images/b2.jpg")
    assert read_labels(tmp_path / "data.yaml")["val"] == [
        draw_scene(scene).tolist() for scene in (SCENE[1:], [])
    ]
    write_file(tmp_path / "val/labels/b2.txt", "7 0 0 1 0 1 1")
    assert "class indices without a name: '7'" in api.check(tmp_path).problems[0]


def test_yolo_splits_in_id_lists(tmp_path):
    write_yolo(tmp_path, SPLITS, "images", "labels")
    write_file(tmp_path / "data.yaml", "train: /old/fit.txt\nval: score.txt\nnames: {0: road, 1: car}")
    write_file(tmp_path / "fit.txt", "./images/a1.jpg\n./images/b1.jpg")
    write_file(tmp_path / "score.txt", "./images/a2.jpg")
    labels = read_labels(tmp_path)
    assert (len(labels["train"]), labels["val"]) == (2, [draw_scene(SCENE[:1]).tolist()])


def test_coco_file_that_is_the_union_of_the_splits_is_skipped(tmp_path):
    write_coco(tmp_path, SPLITS, "images", "{split}.json")
    write_file(tmp_path / "all.json", build_coco(SPLITS["train"] | SPLITS["val"]))
    assert [len(labels) for labels in read_labels(tmp_path).values()] == [2, 1]


def test_a_built_in_name_is_never_a_directory(tmp_path, monkeypatch):
    for name in ("voc", "streets"):
        LAYOUTS["labelme"](tmp_path / name, SPLITS)
    experiment_file = write_file(tmp_path / "experiment.yaml", "dataset: streets")
    assert resolve(experiment_file).settings.dataset == str(tmp_path / "streets")
    monkeypatch.chdir(tmp_path)
    assert resolve(dataset="voc").dataset_spec.title == "PASCAL-5i"
    assert resolve(write_file(experiment_file, "dataset: voc")).dataset_spec.title == "PASCAL-5i"
    assert resolve(dataset="./voc").dataset_spec.classes == ("background", "car", "road")


def test_commands_accept_dataset_directories(tmp_path):
    LAYOUTS["roboflow-coco"](tmp_path / "data", TEN_SCENES)
    LAYOUTS["labelme"](
        tmp_path / "supports", {"": {"s1": SCENE[:1], "s2": SCENE[:1]}}, images=".", labels="."
    )
    dataset, note = ["--dataset", tmp_path / "data"], "2 of 10 images are held out"
    assert note in run_verb(
        "train", *dataset, "--recipe", "smoke", "--without", "car", "--out", tmp_path / "base"
    )
    adapt_options = [
        "--support",
        tmp_path / "supports",
        "--set",
        "update.steps=2",
        "--out",
        tmp_path / "adapted",
    ]
    assert "held out" not in run_verb("adapt", tmp_path / "base", *adapt_options)
    assert list(api.Model.load(tmp_path / "adapted").classes.values()) == list(NAMES)
    assert "over 2 images" in run_verb("evaluate", tmp_path / "adapted", *dataset)
    assert note in run_verb("sweep", *dataset, "--recipe", "smoke", "--dry-run", "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "image_counts", "class_name"),
    [
        ("drive", (1, 1), "foreground"),
        ("geotiff", (1, 0), "foreground"),
        ("labelme", (2, 1), "person"),
        ("nuclei", (1, 0), "foreground"),
        ("roboflow-coco", (8, 4), "window"),
        ("yolo", (8, 4), "crack"),
    ],
)
def test_public_dataset_layouts_are_discovered(shared, name, image_counts, class_name):
    findings = api.check(shared / "data/downloads" / name)
    assert (findings.problems, (findings.train_images, findings.val_images)) == ([], image_counts)
    assert class_name in [item.name for item in findings.classes if item.train_pixels]


@pytest.mark.parametrize("pattern", ["{kind}/{split}/{video}", "{split}/{kind}/{video}"])
def test_yolo_subdirectories_with_equal_file_names_keep_their_own_labels(tmp_path, pattern):
    (tmp_path / "data.yaml").write_text("names: [a, b]\n")
    rng = np.random.default_rng(0)
    for split, (class_index, video) in itertools.product(("train", "val"), enumerate("ab")):
        images, labels = (
            tmp_path / pattern.format(kind=k, split=split, video=video) for k in ("images", "labels")
        )
        images.mkdir(parents=True), labels.mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(images / "1.png")
        (labels / "1.txt").write_text(f"{class_index} 0.1 0.1 0.9 0.1 0.9 0.9\n")
    dataset_spec, index = open_dataset(tmp_path, None, lambda *progress: None)
    for split in (index.train, index.val):
        videos = [Path(sample.image).parent.name for sample in split.samples]
        assert [dataset_spec.classes[1 + areas[1:].argmax()] for areas in split.areas] == videos == ["a", "b"]
