"""Tests that reads match the index after files or the cache are modified."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from orchestrator import api
from orchestrator.report import write_report
from popseg_datasets.builtin import coco
from popseg_datasets.catalog import open_listing
from popseg_datasets.index import build_index
from tests.raster_support import (
    BINARY,
    LABELS,
    ONE_CLASS,
    THREE_CLASSES,
    assert_labels,
    generate_photo,
    open_index,
    save_array,
    write_dataset,
)
from tests.support import SILENT_REPORTER, prepare_run, run_stages, run_verb, write_coco, write_voc


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_files(directory):
    return sorted(file for file in directory.rglob("*") if file.is_file())


def test_read_fails_if_image_content_changed_but_not_if_only_mtime_changed(tmp_path):
    split = open_index(write_dataset(tmp_path, THREE_CLASSES, [LABELS] * 2)).train.select_images(
        np.array([1, 0])
    )
    os.utime(tmp_path / "train/images/0.png", (0, 0))
    save_array(generate_photo(9), tmp_path / "train/images/1")
    np.testing.assert_array_equal(split.read_sample(1)[0], generate_photo(0))
    with pytest.raises(api.DataError, match=r"1\.png or its mask has changed"):
        split.read_sample(0)


def test_a_benchmark_mask_replaced_after_indexing_is_an_error(tmp_path):
    write_voc(tmp_path / "data")
    split = prepare_run(tmp_path / "run", "dataset=voc", f"data_root={tmp_path / 'data'}")[1].index.train
    Image.fromarray(0 * split.read_labels(0)).save(split.samples[0].mask)
    with pytest.raises(api.DataError, match="has changed since"):
        split.read_labels(0)


def test_editing_a_mask_leaves_no_stale_cache_file(tmp_path, empty_cache):
    file = write_dataset(tmp_path, THREE_CLASSES, [LABELS, BINARY])
    original_split, file_count = open_index(file).train, len(list_files(empty_cache))
    for edited in (2 * BINARY, LABELS[::-1]):
        save_array(edited, tmp_path / "train/masks/1")
        assert_labels(file, [LABELS, edited])
        assert len(list_files(empty_cache)) == file_count
    np.testing.assert_array_equal(original_split.read_labels(0), LABELS)


def test_truncated_cache_files_are_rebuilt(tmp_path, empty_cache):
    file, coco_root = write_dataset(tmp_path, THREE_CLASSES, [LABELS]), write_coco(tmp_path / "coco", 2017)

    def compute_fingerprints():
        listing = open_listing(coco.DATASET_SPEC, coco_root, empty_cache, SILENT_REPORTER.report_progress)
        indexes = (
            open_index(file),
            build_index(coco.DATASET_SPEC, listing, empty_cache, SILENT_REPORTER.report_progress),
        )
        return [index.train.fingerprint for index in indexes]

    expected = compute_fingerprints()
    for cache_file in list_files(empty_cache):
        cache_file.write_bytes(b"")
        assert compute_fingerprints() == expected


def test_empty_splits_of_different_class_counts_do_not_share_an_index(tmp_path):
    for header, class_count in ((ONE_CLASS, 2), (THREE_CLASSES, 3)):
        assert (
            len(api.check(write_dataset(tmp_path / str(class_count), header, [BINARY])).classes)
            == class_count
        )


def test_skip_unreadable_excludes_only_listed_unreadable_files_and_is_reported(tmp_path):
    root = write_voc(tmp_path / "data", train=5, val=2)
    image = root / "JPEGImages/2008_000003.jpg"
    image.write_bytes(image.read_bytes()[:700])
    settings = ["dataset=voc", f"data_root={tmp_path / 'data'}", "methods=linear"]
    with pytest.raises(api.DataError, match=r"000003\.jpg is not a readable"):
        prepare_run(tmp_path / "run", *settings, "data.skip_unreadable=000003.jpg")
    run = run_stages(tmp_path / "run", *settings, "data.skip_unreadable=2008_000003.jpg,2008_000002.jpg")
    assert (len(run.workspace.index.train), run.workspace.index.skipped) == (4, ("2008_000003",))
    assert "Left out as unreadable: 2008_000003." in write_report(run.workspace.run_directory)


def test_check_applies_skip_unreadable_to_a_custom_dataset(tmp_path):
    file = write_dataset(tmp_path, THREE_CLASSES, [LABELS] * 3, val_masks=[LABELS] * 2)
    (tmp_path / "train/images/1.png").write_bytes(b"")
    assert len(api.check(file).problems) == 1
    findings = api.check(file, skip_unreadable=["1.png"])
    assert (findings.problems, findings.train_images, findings.val_images) == ([], 2, 2)
    assert "Left out as unreadable: train/1." in findings.notes


def generate_scene(seed):
    return cv2.resize(generate_photo(seed, (24, 32)), (128, 96), interpolation=cv2.INTER_CUBIC)


def move_object(scene):
    scene[40:50, 40:50] = 255
    return scene


@pytest.mark.parametrize(
    ("extension", "transform", "is_duplicate"),
    [
        (".bmp", np.copy, True),
        (".jpg", np.copy, True),
        (".png", lambda scene: cv2.resize(scene, (64, 48), interpolation=cv2.INTER_AREA), True),
        (".jpg", move_object, False),
        (".jpg", lambda scene: np.roll(scene, 1, axis=1), False),
    ],
)
def test_reencoded_training_image_in_validation_is_rejected(tmp_path, extension, transform, is_duplicate):
    val_image = transform(generate_scene(0))
    masks = [np.ones(image.shape[:2], np.uint8) for image in (generate_scene(0), val_image)]
    file = write_dataset(tmp_path, ONE_CLASS, masks[:1], val_masks=masks[1:])
    (tmp_path / "val/images/0.png").unlink()
    save_array(generate_scene(0), tmp_path / "train/images/0")
    save_array(val_image, tmp_path / "val/images/0", extension)
    assert ["is for validation, but is" in problem for problem in api.check(file).problems] == [
        True
    ] * is_duplicate


def test_check_prints_its_findings_when_the_sheet_cannot_be_written(tmp_path):
    file = write_dataset(tmp_path, THREE_CLASSES, [LABELS])
    output = run_verb("check", "--dataset", file, "--sheet", file / "sheet.png", status=2)
    assert "Mask values: 0 is background, 1 is road, 2 is car." in output
    assert "1 training and 0 validation" in output
    assert "Cannot write" in output
    assert "Masks over images" not in output


def test_check_saves_a_description_and_never_replaces_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_dataset(tmp_path / "data", THREE_CLASSES, [LABELS])
    run_verb("check", "--dataset", file, "--save", "saved/copy.yaml")
    assert_labels(Path("saved/copy.yaml"), [LABELS])
    Path("saved/copy.yaml").write_text("edited")
    assert "already exists" in run_verb("check", "--dataset", file, "--save", "saved/copy.yaml", status=2)
    assert Path("saved/copy.yaml").read_text() == "edited"
