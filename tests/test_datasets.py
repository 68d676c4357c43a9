"""Tests the listing and indexing of the built-in datasets, and the errors for corrupt files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from popseg_datasets.builtin import ade20k, coco, voc
from popseg_datasets.catalog import open_listing
from popseg_datasets.index import build_index
from popseg_datasets.loading import read_mask
from popseg_datasets.source import DataError
from tests.support import SILENT_REPORTER, write_coco, write_voc


@pytest.fixture
def open_index(tmp_path):
    def open_index(module, root):
        listing = open_listing(module.DATASET_SPEC, root, tmp_path / "cache", SILENT_REPORTER.report_progress)
        return build_index(module.DATASET_SPEC, listing, tmp_path / "cache", SILENT_REPORTER.report_progress)

    return open_index


def test_folds_match_the_published_folds():
    assert [voc.CLASSES[class_id] for class_id in voc.DATASET_SPEC.folds[1]] == [
        "bus",
        "car",
        "cat",
        "chair",
        "cow",
    ]
    assert [coco.CLASSES[class_id] for class_id in coco.DATASET_SPEC.folds[0][:3]] == [
        "person",
        "airplane",
        "boat",
    ]
    for dataset_spec in (voc.DATASET_SPEC, coco.DATASET_SPEC):
        assert sorted(class_id for fold in dataset_spec.folds for class_id in fold) == list(
            range(1, len(dataset_spec.classes))
        )


def test_sbd_mat_files_give_the_index_of_png_masks(tmp_path, open_index):
    root = write_voc(tmp_path / "data")
    expected = open_index(voc, tmp_path / "data")
    sbd = tmp_path / "data/benchmark_RELEASE/dataset/cls"
    sbd.mkdir(parents=True)
    for sample in (*expected.train.samples, *expected.val.samples):
        labels_zeroed_for_val = read_mask(sample.mask) * (sample in expected.train.samples)
        savemat(
            sbd / f"{sample.name}.mat", {"GTcls": {"Segmentation": labels_zeroed_for_val.astype(np.uint8)}}
        )
    shutil.rmtree(root / "SegmentationClassAug")
    (root / "ImageSets/Segmentation/trainaug.txt").unlink()
    index = open_index(voc, tmp_path / "data")
    assert (index.train.fingerprint, index.val.fingerprint) == (
        expected.train.fingerprint,
        expected.val.fingerprint,
    )


def test_id_list_derived_from_sbd_matches_the_benchmark(tmp_path, shared):
    train, val = ((shared / f"data/lists/voc-{name}.txt").read_text().split() for name in ("trainaug", "val"))
    lists = tmp_path / "VOC2012/ImageSets/Segmentation"
    for directory in (
        lists,
        tmp_path / "VOC2012/JPEGImages",
        tmp_path / "VOC2012/SegmentationClass",
        tmp_path / "cls",
    ):
        directory.mkdir(parents=True)
    # SBD has 11,355 images, and overlaps both of VOC's lists.
    (lists / "train.txt").write_text("\n".join(train[:1464]))
    (lists / "val.txt").write_text("\n".join(val))
    for name in train[:1464] + val:
        (tmp_path / f"VOC2012/SegmentationClass/{name}.png").touch()
    for name in train[331:] + val[:1104]:
        (tmp_path / f"cls/{name}.mat").touch()
    listing = voc.list_samples(tmp_path, tmp_path, SILENT_REPORTER.report_progress)
    assert [sample.name for sample in listing.train] == sorted(train)
    assert listing.benchmark
    (tmp_path / f"cls/{train[-1]}.mat").unlink()
    assert not voc.list_samples(tmp_path, tmp_path, SILENT_REPORTER.report_progress).benchmark


def test_fingerprint_depends_on_content_and_not_on_paths(tmp_path, open_index):
    root = write_voc(tmp_path / "a")
    before = open_index(voc, tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    names = (root / "ImageSets/Segmentation/trainaug.txt").read_text().split()
    text_with_bom_and_crlf = "\ufeff" + " \r\n\r\n".join(reversed(names))
    (tmp_path / "b/VOCdevkit/VOC2012/ImageSets/Segmentation/trainaug.txt").write_bytes(
        text_with_bom_and_crlf.encode()
    )
    assert open_index(voc, tmp_path / "b").train.fingerprint == before.train.fingerprint
    mask = read_mask(before.train.samples[3].mask).copy()
    mask[0, 0] = 1
    Image.fromarray(mask).save(before.train.samples[3].mask)
    after = open_index(voc, tmp_path / "a")
    assert after.train.fingerprint != before.train.fingerprint
    assert after.val.fingerprint == before.val.fingerprint


IMAGE, MASK = "JPEGImages/2008_000003.jpg", "SegmentationClassAug/2008_000003.png"


def truncate_file(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])


def fill_image(file, mode, value):
    Image.new(mode, Image.open(file).size, value).save(file)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        (IMAGE, truncate_file, "000003.jpg is not a readable image"),
        (IMAGE, lambda file: file.write_text("text"), "000003.jpg is not a readable image"),
        (IMAGE, lambda file: file.unlink(), "000003.jpg is listed but missing"),
        (MASK, truncate_file, "000003.png is not a readable mask"),
        (MASK, lambda file: file.unlink(), "2008_000003.*has no mask"),
        (MASK, lambda file: Image.new("L", (5, 7)).save(file), "000003.png is 5x7, but"),
        (MASK, lambda file: fill_image(file, "L", 21), "000003.png holds the value 21"),
        (MASK, lambda file: fill_image(file, "I;16", 257), "000003.png holds the value 257"),
        (MASK, lambda file: fill_image(file, "RGB", (128, 0, 0)), "000003.png holds colours"),
        (
            "ImageSets/Segmentation/val.txt",
            lambda file: file.write_text("2008_000003"),
            "both training and val",
        ),
        ("ImageSets/Segmentation/val.txt", lambda file: file.write_text(""), "no validation images"),
        ("ImageSets/Segmentation/val.txt", lambda file: file.unlink(), "Cannot read .*val.txt"),
        ("JPEGImages", shutil.rmtree, "has no JPEGImages"),
    ],
)
def test_corrupt_voc_file_is_named_in_the_error(tmp_path, open_index, name, corrupt_file, message):
    root = write_voc(tmp_path / "data", train=5, val=2)
    open_index(voc, tmp_path / "data")  # An index cached before the corruption must not hide it.
    corrupt_file(root / name)
    with pytest.raises(DataError, match=message):
        open_index(voc, tmp_path / "data")


@pytest.mark.parametrize("year", [2014, 2017])
def test_coco_masks_are_rasterized_as_in_the_pop_release(tmp_path, open_index, year):
    root = write_coco(tmp_path / "data", year)
    files = sorted(root.rglob("*"))
    index = open_index(coco, root)
    expected = np.zeros((8, 10), np.uint8)
    expected[1:5, 1:7] = 1
    expected[3:7, 5:9] = expected[7, :2] = 80
    assert len(index.train) == len(index.val) == 1
    np.testing.assert_array_equal(index.train.read_labels(0), expected)
    assert sorted(root.rglob("*")) == files


def test_modified_or_corrupt_coco_annotations_are_detected(tmp_path, open_index):
    root = write_coco(tmp_path / "data")
    assert open_index(coco, root).train.areas[0, 80] == 18
    file = root / "annotations/instances_train2014.json"
    document = json.loads(file.read_text())
    del document["annotations"][1]
    file.write_text(json.dumps(document))
    assert open_index(coco, root).train.areas[0, 80] == 0
    truncate_file(file)
    with pytest.raises(DataError, match=r"instances_train2014\.json is not a COCO instances file"):
        open_index(coco, root)


def test_voc_and_coco_subsets_are_indexed_completely(shared, open_index):
    voc_index, coco_index = (
        open_index(voc, shared / "data/voc-mini"),
        open_index(coco, shared / "data/coco-mini"),
    )
    assert [len(split) for split in (voc_index.train, voc_index.val, coco_index.train, coco_index.val)] == [
        1001,
        304,
        82,
        82,
    ]
    assert ((voc_index.train.areas >= 16_384).sum(0) >= 10).all()
    assert coco_index.train.areas.any(0).all()
    assert not voc_index.benchmark
    assert not coco_index.benchmark


def test_ade20k_ignores_label_0(tmp_path, shared, open_index):
    sample = shared / "data/ade-sample"
    for image_id, split in ((1, "training"), (2, "training"), (3, "validation")):
        for directory, suffix in (("images", "jpg"), ("annotations", "png")):
            target = tmp_path / "data/ADEChallengeData2016" / directory / split
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(sample / directory / f"ADE_val_0000000{image_id}.{suffix}", target)
    train = open_index(ade20k, tmp_path / "data").train
    for image_index in range(2):
        mask_values = np.asarray(Image.open(train.samples[image_index].mask)).astype(int)
        assert (mask_values == 0).any()
        np.testing.assert_array_equal(
            train.read_labels(image_index), np.where(mask_values == 0, 255, mask_values - 1)
        )
        assert train.areas[image_index].sum() == (mask_values > 0).sum()
    rows = (sample / "objectInfo150.txt").read_text().splitlines()[1:]
    assert list(ade20k.CLASSES) == [row.split("\t")[4].split(",")[0].strip() for row in rows]
