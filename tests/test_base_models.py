"""`--base-model`: sweeps that start from trained models."""

import json
import shutil

import pandas as pd
import pytest
import safetensors.torch
import torch

from orchestrator import api
from popseg_datasets.builtin import shapes
from tests.support import (
    build_set_options,
    read_manifests,
    run_smoke_verb,
    run_verb,
    write_release_checkpoint,
    write_voc,
)

NOVEL_NAMES = [[shapes.DATASET_SPEC.classes[c] for c in fold] for fold in shapes.DATASET_SPEC.folds]
ARCHITECTURE = ["encoder.frozen=true", "encoder.width=24", "views.size=48", "base.steps=12"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source") / "run"
    methods = "pop,pop-filtered,ft,bam"
    run_smoke_verb(directory, "--folds", "0,1", "--methods", methods, *build_set_options(*ARCHITECTURE))
    return directory


@pytest.fixture
def forbid_training(monkeypatch):
    def raise_error(*arguments):
        raise AssertionError("a base model was trained")

    monkeypatch.setattr("orchestrator.training.base.train_base", raise_error)


def read_updated_weights(directory):
    """Returns the bytes of each trial's update by method and fold."""
    scores = read_manifests(directory, "scores")
    return {
        (trial.method, trial.fold): (
            directory / "updates" / scores[trial.key]["job"]["update"] / "model.safetensors"
        ).read_bytes()
        for trial in pd.read_parquet(directory / "trials.parquet").itertuples()
    }


def test_run_directory_supplies_each_method_its_own_model_and_settings(tmp_path, source, forbid_training):
    output = run_smoke_verb(tmp_path, "--base-model", source, "--methods", "pop,pop-filtered,ft,bam")
    assert "0 base model(s), 8 update(s)" in output
    assert read_updated_weights(tmp_path) == read_updated_weights(source)
    actual, expected = (pd.read_parquet(each / "trials.parquet") for each in (tmp_path, source))
    columns = ["method", "fold", "base_miou", "novel_miou", "base_miou_before"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])
    assert "To do" not in run_smoke_verb(tmp_path, tmp_path / "experiment.yaml")


def test_default_methods_are_those_that_the_source_has_models_for(tmp_path, source):
    output = run_smoke_verb(tmp_path, "--base-model", source, "--dry-run")
    assert "methods: [pop, pop-filtered, ft, bam, pop-mine]" in output.replace(", diam, bcm", "")
    assert "folds: [0, 1]" in output


def test_extracted_base_models_give_the_results_of_their_sweep(tmp_path, source, forbid_training):
    for fold in (0, 1):
        selection = ["--base", "--method", "pop", "--fold", fold, "--replay", 0]
        run_verb("extract", source, *selection, "--out", tmp_path / f"fold{fold}")
    run_smoke_verb(
        tmp_path / "run", "--base-model", tmp_path / "fold{fold}", "--folds", "0,1", "--methods", "pop"
    )
    expected = {key: value for key, value in read_updated_weights(source).items() if key[0] == "pop"}
    assert read_updated_weights(tmp_path / "run") == expected

    trial = pd.read_parquet(source / "trials.parquet").query("method == 'pop' and fold == 1").iloc[0]
    origin = api.Model.load(tmp_path / "fold1").metadata.origin
    assert (origin.run, origin.fold, origin.key) == (str(source), 1, trial.base_score_key)
    assert origin.scores == {"base_miou": pytest.approx(trial.base_miou_before)}
    origin = api.extract(source, key=trial.key, replay=0).metadata.origin
    assert (origin.method, origin.fold, origin.shot, origin.seed) == ("pop", 1, 1, 0)
    assert origin.scores["total_miou"] == pytest.approx(trial.total_miou)


def test_trained_model_selects_its_fold_and_replacing_it_reruns_the_trials(tmp_path):
    def train_model(seed):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        settings = [f"base.seed={seed}"]
        api.train("shapes", recipe="smoke", without=NOVEL_NAMES[2], settings=settings, replay=0).save(
            tmp_path / "model"
        )

    train_model(0)
    run_smoke_verb(tmp_path / "run", "--base-model", tmp_path / "model", "--methods", "pop")
    run_smoke_verb(tmp_path / "plain", "--folds", 2, "--methods", "pop")
    assert read_updated_weights(tmp_path / "run") == read_updated_weights(tmp_path / "plain")
    train_model(1)
    output = run_smoke_verb(tmp_path / "run", "--base-model", tmp_path / "model", "--methods", "pop")
    assert "the weights of base_model (pop)" in output
    assert read_updated_weights(tmp_path / "run") != read_updated_weights(tmp_path / "plain")


def test_imported_checkpoint_is_updated_without_any_download(tmp_path, shared, monkeypatch, forbid_training):
    state = write_release_checkpoint(shared, tmp_path / "updated.pth")
    torch.save({k: v for k, v in state.items() if "novel" not in k and "_n." not in k}, tmp_path / "base.pth")
    run_verb("import", tmp_path / "base.pth", "--dataset", "voc", "--fold", 3, "--out", tmp_path / "model")
    metadata = json.loads((tmp_path / "model/model.json").read_text())
    metadata["architecture"]["views"]["size"] = 33  # For speed.
    (tmp_path / "model/model.json").write_text(json.dumps(metadata))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    write_voc(tmp_path / "voc")
    data = [
        "--dataset",
        "voc",
        "--data-root",
        tmp_path / "voc",
        *build_set_options("update.steps=1", "update.pool_images=1", "data.val_images=2"),
    ]
    run_smoke_verb(tmp_path / "run", *data, "--base-model", tmp_path / "model", "--methods", "pop")
    assert pd.read_parquet(tmp_path / "run/trials.parquet")["fold"].tolist() == [3]
    (file,) = (tmp_path / "run").glob("base/*/model.safetensors")
    assert safetensors.torch.load_file(file)["head.phases.0.prototypes"].equal(state["module.base_emb"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--folds", 2], f"it has seen the novel classes {NOVEL_NAMES[2][0]}"),
        (["--methods", "capl"], "capl needs a base model with the head capl"),
        (["--methods", "pop-pro"], "pop-pro has base.orthogonality=0.0"),
        (["--methods", "ft-triplet"], "without the triplet loss"),
        (["--methods", "pop", "--set", "encoder.width=32"], "has 24, and is not trained again"),
        (["--methods", "pop", "--grid", "base.lr=0.003,0.1"], "pop has base.lr=0.1"),
        (["--methods", "ft", "--set", "protocol=incremental"], "ft has base.filter_novel=True"),
        (["--dataset", "voc", "--folds", 0], "but the fold's base classes are"),
    ],
)
def test_unsuitable_base_model_is_refused(tmp_path, source, arguments, message):
    assert message in run_smoke_verb(tmp_path / "run", "--base-model", source, *arguments, status=2)
    assert not (tmp_path / "run").exists()


def test_updated_missing_and_damaged_models_are_refused(tmp_path, source):
    def run_refused(name):
        return run_smoke_verb(tmp_path / "run", "--base-model", tmp_path / name, "--methods", "pop", status=2)

    api.extract(source, method="pop", fold=0, replay=0).save(tmp_path / "updated")
    assert "popseg extract --base" in run_refused("updated")
    api.extract(source, method="pop", fold=0, replay=0, base=True).save(tmp_path / "fold0")
    assert f"{tmp_path / 'fold1'} is neither" in run_refused("fold{fold}")
    file = tmp_path / "fold0/model.safetensors"
    state = safetensors.torch.load_file(file)
    next(value for name, value in state.items() if name.startswith("backbone.")).add_(1)
    safetensors.torch.save_file(state, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    assert "The frozen backbone" in run_refused("fold0")
    file.write_bytes(file.read_bytes()[:1000])
    assert "is damaged" in run_refused("fold0")
