"""Tests that a model reads photos, mask values and class names as in its training."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import confusion_matrix

from orchestrator import api
from orchestrator.evaluation import scoring
from popseg_datasets.source import PixelScaling
from tests.raster_support import BINARY, LABELS, ONE_CLASS, THREE_CLASSES, generate_photo, write_dataset
from tests.support import run_stages, run_verb

ADAPT_SETTINGS = ["update.steps=2"]
BANDS = "\nbands: [5, 4, 3]"


def save_multispectral(photo, stem):
    """Saves a five-band TIFF whose bands 5, 4 and 3 are `photo` in 12 bits, brighter on the road class."""
    if photo.shape[:2] == BINARY.shape:
        photo = photo // 2 + 128 * BINARY[..., None]
    bands = np.dstack([photo[..., :2], photo[..., ::-1]]).astype(np.uint16) * 16
    tifffile.imwrite(f"{stem}.tif", bands, photometric="minisblack", planarconfig="contig")


def write_multispectral_dataset(root, header, mask):
    return write_dataset(root, header, [mask] * 4, val_masks=[mask] * 2, save_photo=save_multispectral)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    file = write_multispectral_dataset(root, ONE_CLASS + BANDS, BINARY * 255)
    api.train(file, recipe="smoke", settings=["base.steps=60"]).save(root / "model")
    return api.Model.load(root / "model")


def test_predict_repeats_the_scaling_and_writes_the_mask_values(model, tmp_path):
    assert model.metadata.scaling == PixelScaling((5, 4, 3), (0, 4095))
    save_multispectral(generate_photo(7), tmp_path / "a")
    assert not api.predict(model, tmp_path / "a.tif", tmp_path / "output").problems
    rgb = np.rint(tifffile.imread(tmp_path / "a.tif")[..., :1:-1] * (255 / 4095)).astype(np.uint8)
    expected = model.segment(rgb)
    assert np.unique(expected).tolist() == [0, 255]
    np.testing.assert_array_equal(Image.open(tmp_path / "output/a.png"), expected)
    np.testing.assert_array_equal(model.segment(tmp_path / "a.tif"), expected)


def test_evaluate_uses_the_models_range_not_the_datasets(model, tmp_path):
    file = write_multispectral_dataset(tmp_path, ONE_CLASS, BINARY)
    for photo in tmp_path.glob("*/images/*.tif"):
        dark_photo = tifffile.imread(photo) // 8
        tifffile.imwrite(photo, dark_photo, photometric="minisblack", planarconfig="contig")
    expected = sum((model.segment(photo) == 255).sum() for photo in tmp_path.glob("val/images/*"))
    assert np.sum(api.evaluate(model, file).confusion, 0)[1] == expected


@pytest.mark.parametrize(("factor", "message"), [(np.uint16(16), "far outside"), (1 / 4095, "holds floats")])
def test_a_photo_of_another_bit_depth_is_reported(model, tmp_path, factor, message):
    save_multispectral(generate_photo(7) | 128, tmp_path / "a")
    samples = tifffile.imread(tmp_path / "a.tif") * factor
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="minisblack", planarconfig="contig")
    (problem,) = api.predict(model, tmp_path / "a.tif", tmp_path / "output").problems
    assert message in problem


def test_an_extracted_model_has_the_sweeps_scaling_and_mask_values(tmp_path):
    file = write_multispectral_dataset(tmp_path / "data", ONE_CLASS + BANDS, BINARY * 255)
    run_stages(tmp_path / "run", "methods=linear", f"dataset={file}")
    extracted = api.extract(tmp_path / "run")
    assert extracted.metadata.scaling == PixelScaling((5, 4, 3), (0, 4095))
    assert extracted.classes == {0: "background", 255: "road"}


def test_class_names_match_in_any_case_spacing_and_unicode_form(model, tmp_path):
    supports = write_multispectral_dataset(tmp_path, "classes: [Background, ROAD, Café table]", LABELS)
    adapted = api.adapt(model, supports, settings=ADAPT_SETTINGS)
    assert list(adapted.classes.values()) == ["background", "road", "Café table"]
    assert adapted.metadata.scaling == model.metadata.scaling
    file = write_multispectral_dataset(tmp_path, "classes: [background, Road, cafe\u0301_Table]", LABELS)
    assert list(api.evaluate(adapted, file).iou) == ["background", "road", "Café table"]
    assert api.evaluate(adapted, file, without=[" CAFÉ  TABLE"]).unscored == ["Café table"]


def test_supports_taken_from_validation_are_not_scored(model, tmp_path, caplog):
    file = write_multispectral_dataset(tmp_path / "data", THREE_CLASSES, LABELS)
    supports = write_dataset(tmp_path / "supports", THREE_CLASSES, [LABELS], save_photo=save_multispectral)
    shutil.copy(tmp_path / "data/val/images/1.tif", tmp_path / "supports/train/images/0.tif")
    api.adapt(model, supports, settings=ADAPT_SETTINGS).save(tmp_path / "adapted")
    scores = api.evaluate(api.Model.load(tmp_path / "adapted"), file)
    assert (scores.images, scores.excluded_images, np.sum(scores.confusion)) == (1, ["val/1"], LABELS.size)
    assert "supports of the model: val/1" in caplog.text


def test_a_support_object_lost_in_resizing_is_reported(model, tmp_path, caplog):
    one_pixel_mask = np.zeros((600, 600), np.uint8)
    one_pixel_mask[0, 0] = 2
    file = write_dataset(tmp_path, "classes: {2: car}", [one_pixel_mask], save_photo=save_multispectral)
    with pytest.raises(api.InputError, match=r"car is too small in \S+0\.tif"):
        api.adapt(model, file, settings=ADAPT_SETTINGS)
    file = write_dataset(
        tmp_path, "classes: {2: car}", [one_pixel_mask, 2 * BINARY], save_photo=save_multispectral
    )
    assert "car" in api.adapt(model, file, settings=ADAPT_SETTINGS).classes.values()
    assert "car is too small" in caplog.text


def test_train_and_check_agree_on_classes_with_no_pixel(tmp_path, caplog):
    file = write_dataset(tmp_path, THREE_CLASSES, [BINARY] * 2)
    assert "train leaves out classes with no pixel: car." in api.check(file).notes
    api.train(file, recipe="smoke", replay=0).save(tmp_path / "model")
    assert api.Model.load(tmp_path / "model").classes == {0: "background", 1: "road"}
    assert "No training image shows car" in caplog.text
    assert "scaling" not in json.loads((tmp_path / "model/model.json").read_text())

    file = write_dataset(tmp_path, THREE_CLASSES, [0 * BINARY] * 2)
    assert "No training image shows any class" in api.check(file).problems[0]
    with pytest.raises(api.InputError, match="No training image shows any class"):
        api.train(file, recipe="smoke")


@pytest.mark.parametrize("hidden_background", [False, True])
@pytest.mark.parametrize("chunk_pixels", [100, 1 << 21])
def test_evaluate_counts_the_masks_of_segment(model, tmp_path, monkeypatch, hidden_background, chunk_pixels):
    monkeypatch.setattr(scoring, "_MAX_CHUNK_PIXELS", chunk_pixels)
    model = replace(
        model, metadata=model.metadata.model_copy(update={"hidden_background": hidden_background})
    )
    file = write_multispectral_dataset(tmp_path, ONE_CLASS + BANDS, BINARY)
    expected = sum(
        confusion_matrix(BINARY.ravel(), model.segment(photo).ravel() // 255, labels=[0, 1])
        for photo in tmp_path.glob("val/images/*")
    )
    assert expected[:, 0].any() != hidden_background
    expected[0] *= not hidden_background  # Pixels of a class that the model lacks are ignored.
    assert api.evaluate(model, file).confusion == expected.tolist()


def test_evaluate_command_skips_the_named_unreadable_files(model, tmp_path):
    model.save(tmp_path / "model")
    file = write_multispectral_dataset(tmp_path / "data", ONE_CLASS + BANDS, BINARY)
    (tmp_path / "data/val/images/1.tif").write_bytes(b"truncated")
    command = ["evaluate", tmp_path / "model", "--dataset", file, "--json", tmp_path / "scores.json"]
    assert "1.tif" in run_verb(*command, status=2)
    run_verb(*command, "--skip-unreadable", "val/images/0.tif, val/images/1.tif")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["images"], scores["excluded_images"]) == (1, ["val/1"])
