"""`predict --confidence` writes softmax probabilities, ranks the photos, and leaves the masks unchanged."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from orchestrator import api
from orchestrator.evaluation import predict
from tests.prediction_support import MODEL, PHOTO_DIRECTORY
from tests.support import run_verb


@pytest.fixture
def model():
    return api.Model.load(MODEL)


@pytest.fixture
def photo():
    return np.asarray(Image.open(PHOTO_DIRECTORY / "0.png").resize((70, 50)))


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("hides_background", [False, True])
def test_confidence_is_the_softmax_of_interpolated_logits(model, photo, monkeypatch, fit, hides_background):
    predictor = replace(
        model.predictor,
        view_transform=replace(model.view_transform, fit=fit),
        hides_background=hides_background,
        precision="fp32",
    )
    monkeypatch.setattr(predict, "_MAX_BAND_LOGITS", 1500)
    mask, confidence = predictor.predict_with_confidence(photo)
    with torch.no_grad():
        logits = predictor.model.head.compute_logits(predictor.encode_photo(photo)[0])[:, hides_background:]
    canvas = (50, 70) if fit == "stretch" else (70, 70)
    logits = F.interpolate(logits, canvas, mode="bilinear", align_corners=predictor.align_corners)
    expected = 255 * logits[0, :, :50].softmax(0).amax(0).numpy()
    assert np.ptp(expected) > 5
    np.testing.assert_allclose(confidence, expected, atol=0.501)
    np.testing.assert_array_equal(mask, predictor.predict_mask(photo))


def test_tiled_confidence_comes_from_the_same_tiles_as_the_mask(model, photo):
    mosaic = np.tile(photo, (3, 2, 1))
    mask, confidence = model.predictor.predict_with_confidence(mosaic, tile=64)
    np.testing.assert_array_equal(mask, model.segment(mosaic, tile=64))
    _, first_tile = model.predictor.predict_with_confidence(mosaic[:64, :64])
    _, last_tile = model.predictor.predict_with_confidence(mosaic[-64:, -64:])
    np.testing.assert_array_equal(confidence[:40, :40], first_tile[:40, :40])
    np.testing.assert_array_equal(confidence[-40:, -40:], last_tile[-40:, -40:])


def test_ranking_lists_the_least_confident_photo_first(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    names = ["=1+1.png", 'a,"b";@c.png', "写真.png", "x.png", "x.confidence.png"]
    for index, name in enumerate(names):
        Image.open(PHOTO_DIRECTORY / "0.png").rotate(25 * index).save(tmp_path / "photos" / name)
    monkeypatch.chdir(tmp_path / "photos")
    assert "uncertainty.csv ranks" in run_verb("predict", MODEL, ".", "--confidence", "--out", "../out")
    masks = api.predict(api.Model.load(MODEL), ".", tmp_path / "plain").masks
    with (tmp_path / "out/uncertainty.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    output_names = {name: name if name.startswith("x") else name.removesuffix(".png") for name in names}
    expected = {}
    for name, output_name in output_names.items():
        photo = tmp_path / "photos" / name
        assert (tmp_path / f"out/{output_name}.png").read_bytes() == masks[photo].read_bytes()
        confidence = np.asarray(Image.open(tmp_path / f"out/{output_name}.confidence.png"))
        expected[str(photo)] = 1 - confidence.mean() / 255
    assert [row["photo"] for row in rows] == sorted(expected, key=expected.get, reverse=True)
    assert [row["rank"] for row in rows] == list("12345")
    assert {row["photo"]: float(row["uncertainty"]) for row in rows} == pytest.approx(expected, abs=1e-6)


def test_head_with_its_own_decision_rule_is_refused_before_any_output(tmp_path, model):
    class InvertedHead(type(model.network.head)):
        def predict(self, encoded, grids, class_ids):
            return super().predict(encoded, grids, class_ids.flip(0))

    model.network.head.__class__ = InvertedHead
    photo = shutil.copy(PHOTO_DIRECTORY / "0.png", tmp_path)
    with pytest.raises(api.InputError, match="InvertedHead overrides `predict`"):
        api.predict(model, photo, tmp_path / "out", confidence=True)
    assert not (tmp_path / "out").exists()
    assert not api.predict(model, photo, tmp_path / "out", format="coco").problems
