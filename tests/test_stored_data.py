"""A run directory and a model of each released format keep opening. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator import api
from orchestrator.report import copy_run, write_report
from orchestrator.storage.run_directory import RunDirectory
from tests.support import FIXTURES, evaluate_on_supports, read_model_files, run_stages

SWEEP = [
    "dataset=data/data.yaml",
    "methods=pop,pop-mine",
    "encoder.width=16",
    "encoder.frozen=true",
    "base.views=2",
    "base.steps=300",
    "base.lr=0.01",
]
SWEEP += ["base.orthogonality=1", "update.optimizer=adamw", "update.steps=100", "update.min_area=1"]
PHOTO = "data/images/val/0.png"


@pytest.fixture(autouse=True, params=["format-1"])
def stored_directory(request, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / request.param, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)


def test_a_run_directory_gives_the_scores_that_it_gave():
    expected = pd.read_csv("scores.csv")
    write_report(RunDirectory(Path("run").absolute()))
    pd.testing.assert_frame_equal(pd.read_parquet("run/trials.parquet")[expected.columns], expected)


def test_a_run_directory_is_extended_without_repeating_a_job():
    before, started = read_model_files(Path("run")), set()
    run = run_stages("run", *SWEEP, "seeds=0,1", report=lambda bar, part, *counts: started.add(part))
    assert not started & {Path(name).parent.name for name in before}
    assert before.items() < read_model_files(Path("run")).items()
    assert len(read_model_files(Path("run"))) == len(before) + 2
    assert set(pd.read_csv("scores.csv")["key"]) < set(run.results.trials["key"])


def test_stored_trials_become_models_that_score_as_they_did():
    for trial in pd.read_csv("scores.csv").itertuples():
        scores = api.evaluate(api.extract("run", key=trial.key), "data/data.yaml")
        assert scores.miou == pytest.approx(trial.total_miou, abs=1)


def test_a_model_predicts_what_it_did_and_learns_a_class():
    model, expected = api.Model.load("model"), np.asarray(Image.open("mask.png"))
    assert len(np.unique(expected)) == 3
    assert (model.segment(PHOTO) == expected).mean() > 0.99
    api.adapt(model, "data/supports.yaml", settings=["update.label_stride=1"]).save("more")
    assert evaluate_on_supports(api.Model.load("more"), "data/data.yaml").iou["blue"] > 50


@pytest.mark.parametrize("file, read", [("run/run.json", api.extract), ("model/model.json", api.Model.load)])
def test_a_newer_format_is_refused_by_its_number(file, read):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format": 7, "new": 1}))
    with pytest.raises(api.InputError, match=r"format 7, and this popseg reads \d\. Upgrade"):
        read(Path(file).parent)


def test_a_copy_has_the_finished_jobs_and_no_scratch_file():
    kept = {str(file.relative_to("run")) for file in Path("run").rglob("*") if file.is_file()}
    kept |= {
        "tensorboard/base/pop-fold0-ab/events",
        "held-out/scores/ab/manifest.json",
        "held-out/scores/ab/x",
    }
    scratch = [
        "base/ab/model.safetensors",
        "base/ab/checkpoint.pt",
        "shards/ab.npz",
        "held-out/updates/ab/x",
        ".x.part",
    ]
    for file in (Path("run", name) for name in [*kept, *scratch]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    shutil.copy("run/run.json", "run/held-out")
    copy_run(RunDirectory(Path("run")), RunDirectory(Path("copy")))
    copied = {str(file.relative_to("copy")) for file in Path("copy").rglob("*") if file.is_file()}
    bookkeeping = {".lock", ".report-lock", ".popseg-files.json"}
    assert {name for name in copied if Path(name).name not in bookkeeping} == kept | {"held-out/run.json"}
