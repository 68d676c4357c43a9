"""Tests the commands for custom datasets on a GPU."""

import json

import numpy as np
import pytest
from PIL import Image

from orchestrator import api
from orchestrator.config import gpu_support
from tests.device.support import FROZEN_SETTINGS, run_on_gpu
from tests.support import (
    FIXTURES,
    build_set_options,
    evaluate_on_supports,
    run_verb,
    write_release_checkpoint,
    write_voc,
)

DATA_DIRECTORY = FIXTURES / "data"


def test_a_stored_model_predicts_its_mask_and_adapts_with_its_replay_set():
    model = api.Model.load(FIXTURES / "format-1/model")
    assert model.predictor.runtime.on_gpu
    assert len(model.replay["features"]) > 1
    expected = np.asarray(Image.open(FIXTURES / "format-1/mask.png"))
    assert (model.segment(DATA_DIRECTORY / "images/val/0.png") == expected).mean() > 0.99
    adapted = api.adapt(model, DATA_DIRECTORY / "supports.yaml", settings=["update.label_stride=1"])
    before, after = (
        evaluate_on_supports(variant, DATA_DIRECTORY / "data.yaml").iou for variant in (model, adapted)
    )
    assert after["blue"] > 50
    assert all(after[name] > before[name] - 10 for name in ("red", "green"))


@pytest.mark.parametrize(
    "encoder", [[], [*FROZEN_SETTINGS, "resources.bank_gb=0"]], ids=["trained", "uncached"]
)
def test_train_adapt_evaluate_predict_and_export(tmp_path, monkeypatch, encoder):
    monkeypatch.chdir(tmp_path)
    dataset = ["--dataset", DATA_DIRECTORY / "data.yaml"]
    assert "blue" in run_verb("check", *dataset)
    run_verb(
        "train",
        *dataset,
        "--recipe",
        "smoke",
        "--without",
        "blue",
        *build_set_options(*encoder),
        "--out",
        "model",
    )
    run_verb(
        "adapt",
        "model",
        "--support",
        DATA_DIRECTORY / "supports.yaml",
        *build_set_options("update.steps=6"),
        "--out",
        "adapted",
    )
    assert "was a support of the model" in run_verb("evaluate", "adapted", *dataset, status=2)
    run_verb("evaluate", "model", *dataset, "--json", "scores.json")
    assert list(json.loads((tmp_path / "scores.json").read_text())["iou"]) == ["background", "red", "green"]
    run_verb(
        "predict", "adapted", DATA_DIRECTORY / "images/val", "--overlays", "--tile", 32, "--out", "masks"
    )
    assert len(list((tmp_path / "masks").iterdir())) == 2 * len(
        list((DATA_DIRECTORY / "images/val").iterdir())
    )
    if not encoder:
        run_verb("export", "adapted", "--out", "adapted.onnx")
        assert (tmp_path / "adapted.onnx").stat().st_size


def test_extracted_models_reproduce_trial_scores(tmp_path):
    methods = "methods=pop,ft,capl,bam,panet,pfenet,diam,bcm,pop-mine"
    run = run_on_gpu(
        tmp_path,
        f"dataset={DATA_DIRECTORY / 'data.yaml'}",
        methods,
        "update.min_area=1",
        "data.val_images=null",
    )
    for trial in run.results.trials.itertuples():
        scores = api.evaluate(api.extract(tmp_path, key=trial.key), DATA_DIRECTORY / "data.yaml")
        assert scores.miou == pytest.approx(trial.total_miou, abs=2), trial.method


def test_import_encodes_a_replay_set(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_support, "inspect_gpus", lambda: (1, False))  # A GPU without bf16.
    write_release_checkpoint(shared, tmp_path / "best.pth")
    write_voc(tmp_path / "voc", train=1)
    replay = api.import_checkpoint(tmp_path / "best.pth", "voc", 1, data_root=tmp_path / "voc").replay
    assert replay["features"].shape == (1, 60, 60, 512)
    assert replay["features"].isfinite().all()
