"""Tests that every supported format of a custom dataset gives the reference pixels and labels."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from orchestrator import api
from orchestrator.api.data import ignore_progress, open_dataset
from orchestrator.errors import InputError
from orchestrator.report import write_report
from popseg_datasets.builtin import shapes
from popseg_datasets.source import DataError
from tests.support import run_stages

PHOTO = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
LABELS = np.zeros((12, 16), np.uint8)
LABELS[2:6, 3:9], LABELS[7:11, 1:5] = 1, 2
TRAIN_SPLIT = "\ntrain: {images: i, masks: m}\n"
CLASS_LIST = "classes: [background, car, tree]"


def write_dataset(root, text, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            image = content if isinstance(content, Image.Image) else Image.fromarray(content)
            image.save(root / name, exif=image.getexif())
    (root / "data.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / "data.yaml"


def read_single_sample(file):
    dataset_spec, index = open_dataset(file, None, ignore_progress)
    assert len(index.train) == 1
    return dataset_spec, *index.train.read_sample(0)


def map_labels(*colours, dtype=np.uint8):
    return np.array(colours, dtype)[LABELS]


def build_palette_image(values, colours):
    image = Image.fromarray(values)
    image.putpalette(colours)
    return image


def build_oriented_image(array, orientation):
    """Returns `array` as a camera stores it, with the EXIF tag `orientation`."""
    stored = {3: np.rot90(array, 2), 6: np.rot90(array), 8: np.rot90(array, -1), 2: array[:, ::-1]}[
        orientation
    ]
    image = Image.fromarray(stored.copy())
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


@pytest.mark.parametrize(
    ("classes", "mask"),
    [
        (CLASS_LIST, LABELS),
        (CLASS_LIST, build_palette_image(LABELS, [9, 9, 9, 200, 0, 0, 0, 7, 0])),
        (CLASS_LIST, np.dstack([LABELS] * 3)),
        ("classes: {7: car, 90: tree}", map_labels(0, 7, 90)),
        ("classes: {1000: car, 60000: tree, 5: Background}", map_labels(5, 1000, 60000, dtype=np.uint16)),
        ("classes: {255: car, 1: tree}", map_labels(0, 255, 1)),
        ('classes: {"#800000": car, "#00FF7f": tree}', map_labels((0, 0, 0), (128, 0, 0), (0, 255, 127))),
        (
            'classes: {"#800000": car, "#000700": tree}',
            build_palette_image(LABELS, [0, 0, 0, 128, 0, 0, 0, 7, 0]),
        ),
        (
            'classes: {"#800000": car, "#000700": tree}',
            map_labels((9, 9, 9, 0), (128, 0, 0, 255), (0, 7, 0, 99)),
        ),
    ],
)
def test_every_mask_format_gives_the_same_labels(tmp_path, classes, mask):
    dataset_spec, photo, labels = read_single_sample(
        write_dataset(tmp_path, classes + TRAIN_SPLIT, {"i/a.png": PHOTO, "m/a.png": mask})
    )
    assert (dataset_spec.classes, dataset_spec.has_background) == (("background", "car", "tree"), True)
    assert (photo == PHOTO).all()
    assert (labels == LABELS).all()


@pytest.mark.parametrize("classes", ["[car]", "[background, car]", "{255: car}"])
@pytest.mark.parametrize("mask", [map_labels(0, 255, 0), LABELS == 1])
def test_binary_masks_give_one_class(tmp_path, classes, mask):
    file = write_dataset(tmp_path, f"classes: {classes}{TRAIN_SPLIT}", {"i/a.png": PHOTO, "m/a.png": mask})
    assert (read_single_sample(file)[2] == (LABELS == 1)).all()


def test_classes_may_have_gaps_ignored_values_and_no_background(tmp_path):
    text = "\ufeffclasses:\r\n  0: no\r\n\r\n  4: 1\r\n  5: 1\r\nignore: [11, 12]" + TRAIN_SPLIT
    dataset_spec, _, labels = read_single_sample(
        write_dataset(tmp_path, text, {"i/a.png": PHOTO, "m/a.png": map_labels(0, 5, 11)})
    )
    assert (dataset_spec.classes, dataset_spec.has_background) == (("background", "no", "1"), False)
    assert (labels == map_labels(1, 2, 255)).all()


def test_pairing_normalizes_file_names_and_skips_system_files(tmp_path):
    name = "día 2/фото v1.2"
    files = {f"i/{name}.PNG": PHOTO, unicodedata.normalize("NFD", f"m/{name}_mask.Tif"): LABELS}
    files |= dict.fromkeys(
        ["i/._a.png", "i/Thumbs.db", "m/.DS_Store", "i/__MACOSX/a.png", "m/.cache/a.png"], b"x"
    )
    assert (read_single_sample(write_dataset(tmp_path, CLASS_LIST + TRAIN_SPLIT, files))[2] == LABELS).all()
    files = {"both/a.png": PHOTO, "both/a_mask.png": LABELS}
    assert (
        read_single_sample(
            write_dataset(tmp_path, CLASS_LIST + "\ntrain: {images: both, masks: both}", files)
        )[2]
        == LABELS
    ).all()


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", Image.fromarray(PHOTO).convert("RGBA"), PHOTO),
        ("a.tif", Image.fromarray(PHOTO).convert("CMYK"), PHOTO),
        ("a.png", Image.fromarray(PHOTO[..., 0]), PHOTO[..., :1]),
        ("a.png", Image.fromarray(PHOTO[..., 0].astype(np.uint16) * 257), PHOTO[..., :1]),
    ],
)
def test_every_photo_mode_is_converted_to_rgb(tmp_path, name, image, expected):
    (tmp_path / "i").mkdir()
    image.save(tmp_path / "i" / name)
    assert (
        read_single_sample(write_dataset(tmp_path, CLASS_LIST + TRAIN_SPLIT, {"m/a.png": LABELS}))[1]
        == expected
    ).all()


@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_a_rotated_photo_stays_aligned_with_its_mask(tmp_path, orientation):
    masks = [LABELS, build_oriented_image(LABELS, orientation)] + [
        np.asarray(build_oriented_image(LABELS, orientation))
    ] * (orientation > 4)
    for mask in masks:
        _, photo, labels = read_single_sample(
            write_dataset(
                tmp_path,
                CLASS_LIST + TRAIN_SPLIT,
                {"i/a.png": build_oriented_image(PHOTO, orientation), "m/a.png": mask},
            )
        )
        assert (photo == PHOTO).all()
        assert (labels == LABELS).all()


def write_coco_dataset(root, tree, file_name="a.png", **image):
    car = [[3, 2, 9, 2, 9, 6, 3, 6], [0, 0, 1, 1]]
    document = {
        "images": [{"id": 0, "file_name": file_name, "width": 16, "height": 12} | image],
        "categories": [
            {"id": i, "name": name} for i, name in enumerate(["my-project", "tree", "_background_", "car"])
        ],
        "annotations": [
            {"image_id": 0, "category_id": c, "segmentation": s} for c, s in ((3, car), (1, tree))
        ],
    }
    files = {"i/a.png": PHOTO, "i/unlisted.png": PHOTO, "c.json": json.dumps(document).encode("utf-8-sig")}
    return write_dataset(root, "classes: [car, tree]\ntrain: {images: i, annotations: c.json}", files)


@pytest.mark.parametrize("file_name", ["a.png", "JPEGImages\\a.png", "../export/a.png"])
def test_coco_polygons_and_run_lengths(tmp_path, file_name):
    compressed_counts = coco_mask.encode(np.asfortranarray(LABELS == 2))["counts"].decode()
    run_lengths = [19, 4, 8, 4, 8, 4, 8, 4, 133]
    for tree in (
        [[1, 7, 5, 7, 5, 11, 1, 11]],
        *({"size": [12, 16], "counts": c} for c in (compressed_counts, run_lengths)),
    ):
        dataset_spec, _, labels = read_single_sample(write_coco_dataset(tmp_path, tree, file_name))
        assert dataset_spec.has_background
        assert (labels == LABELS).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tree": []}, "a box with no outline"),
        ({"tree": [[1, 2, 3]]}, "malformed region"),
        ({"tree": {"size": [12, 16], "counts": [0, 9999]}}, "malformed region"),
        ({"width": 32}, "annotated at 32x12"),
        ({"file_name": "b.png"}, "lists 'b.png'"),
    ],
)
def test_invalid_coco_files_are_reported(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        read_single_sample(write_coco_dataset(tmp_path, **{"tree": [[1, 7, 5, 7, 5, 11]]} | changes))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRAIN_SPLIT, "give classes as"),
        ("classes: {1: car, 1: bus}" + TRAIN_SPLIT, "'1' is given twice"),
        ("classes: {car: 1}" + TRAIN_SPLIT, "Write the value first"),
        ("classes:\n  #800000: car" + TRAIN_SPLIT, "colours in quotes"),
        (CLASS_LIST + "\nignore: 1" + TRAIN_SPLIT, "both ignored and the class car"),
        (CLASS_LIST + "\ntrian: {}", "Did you mean 'train'"),
        (CLASS_LIST + "\ntrain: {images: i}", "either masks or annotations"),
        (CLASS_LIST + "\ntrain: {images: absent, masks: m}", "absent is not a directory"),
        (CLASS_LIST + "\nfolds: [[bus]]" + TRAIN_SPLIT, "folds names 'bus'"),
        (f"classes: {list(range(300))}" + TRAIN_SPLIT, "Give 1 to 254"),
        ("classes: [caf\xe9]".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_descriptions_are_reported(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_single_sample(write_dataset(tmp_path, text, {"i/a.png": PHOTO, "m/a.png": LABELS}))


def test_check_lists_every_problem_and_counts_the_valid_images(tmp_path):
    files = {
        f"i/{name}.png": PHOTO + offset
        for offset, name in enumerate(["good", "lone", "size", "values", "lossy", "rgb"])
    }
    files |= {
        "m/good.png": LABELS * (LABELS < 2),
        "m/size.png": LABELS[1:],
        "m/values.png": map_labels(0, 1, 77),
    }
    files |= {
        "m/lossy.jpg": LABELS,
        "m/rgb.png": PHOTO,
        "m/stray.png": LABELS,
        "i/cut.png": b"\x89PNG",
        "m/cut.png": LABELS,
    }
    files |= {
        "i/huge.png": Image.new("1", (13_000, 12_000)),
        "m/huge.png": LABELS,
        "v/same.png": PHOTO,
        "w/same.png": LABELS,
    }
    file = write_dataset(tmp_path, CLASS_LIST + TRAIN_SPLIT + "val: {images: v, masks: w}", files)
    findings = api.check(file, sheet=tmp_path / "sheet.png")
    expected = [
        "lone.png has no mask",
        "stray.png has no image",
        "cut.png is not a readable",
        "more than 150,000,000",
    ]
    expected += ["is a JPEG", "holds colours", "is 16x11", "unknown values: 77", "same.png is for validation"]
    assert len(findings.problems) == len(expected)
    assert all(phrase in problem for phrase, problem in zip(expected, findings.problems, strict=True))
    assert findings.warnings == ["No training image shows tree."]
    assert findings.classes[1] == ("car", 1, 24, 0, 0, 0)
    assert (np.asarray(Image.open(tmp_path / "sheet.png"))[:12, :16] != PHOTO).any(2).tolist() == (
        LABELS == 1
    ).tolist()
    with pytest.raises(DataError, match="lists all 9 problems"):
        api.train(file)


def test_a_sweep_on_a_custom_dataset_equals_one_on_the_same_builtin_files(tmp_path, cache):
    built_in = run_stages(tmp_path / "built-in", "methods=linear").results.trials
    shutil.copytree(cache / "data/shapes", tmp_path / "data")
    splits = {split: {"images": f"images/{split}", "masks": f"masks/{split}"} for split in ("train", "val")}
    names = list(shapes.DATASET_SPEC.classes)
    file = write_dataset(tmp_path / "data", json.dumps({"classes": names, **splits}), {})
    custom = run_stages(tmp_path / "custom", "methods=linear", f"dataset={file}").results.trials
    assert custom[["key", "total_miou"]].equals(built_in[["key", "total_miou"]])

    write_dataset(
        tmp_path / "data",
        json.dumps({"classes": ["<haze>", *names[1:]], "folds": [names[1:3]], **splits}),
        {},
    )
    run = run_stages(tmp_path / "custom", f"dataset={file}")
    assert "Not the whole benchmark" not in write_report(run.workspace.run_directory)
    scored = run.results.classes.query("class_name != 'background'")
    assert run.results.trials["total_miou"][0] == pytest.approx(scored["iou"].mean())
    assert "<haze>" not in (tmp_path / "custom/report.html").read_text()
    write_dataset(tmp_path / "data", json.dumps({"classes": names, "train": splits["train"]}), {})
    with pytest.raises(InputError, match="no validation images"):
        run_stages(tmp_path / "custom", "methods=linear", f"dataset={file}")
