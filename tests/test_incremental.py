"""`protocol=incremental`: novel classes that arrive in steps."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from orchestrator import api
from orchestrator.planning import draws
from popseg_datasets.builtin import shapes
from popseg_datasets.index import Split
from tests.support import (
    build_set_options,
    prepare_run,
    read_confusion,
    read_manifests,
    read_model_files,
    run_command,
    run_smoke_verb,
)

INCREMENTAL = ["--set", "protocol=incremental", "--folds", 0]
NOVEL = shapes.DATASET_SPEC.folds[0]
LEARNING = build_set_options("base.steps=60", "base.lr=0.02", "update.steps=20", "update.lr=0.2")
METHODS = ["--methods", "pop,ft,pop-adapt", *LEARNING]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("incremental")
    run_smoke_verb(directory, *INCREMENTAL, *METHODS)
    return directory


@pytest.mark.parametrize("method", ["pop", "ft", "pop-adapt"])
def test_scores_after_each_step_are_those_of_the_extracted_model_on_the_classes_so_far(
    tmp_path, run_directory, method
):
    validation = prepare_run(tmp_path)[1].index.val
    trials = pd.read_parquet(run_directory / "trials.parquet").query("method == @method")
    assert trials["step"].tolist() == list(range(1, len(NOVEL) + 1))
    for trial in trials.itertuples():
        model = api.extract(run_directory, method=method, step=trial.step, replay=0)
        known = [c for c in range(len(shapes.DATASET_SPEC.classes)) if c not in NOVEL[trial.step :]]
        assert sorted(model.classes) == known
        expected = np.zeros_like(actual := read_confusion(run_directory, trial.key))
        for photo, truth in map(validation.read_sample, range(len(validation))):
            is_scored = np.isin(truth, known)
            np.add.at(expected, (truth[is_scored], model.segment(photo)[is_scored]), 1)
        assert np.count_nonzero(expected.sum(0)) > 1
        assert np.abs(actual - expected).sum() < 0.002 * expected.sum()
        iou = 100 * actual.diagonal() / np.maximum(actual.sum(0) + actual.sum(1) - actual.diagonal(), 1)
        base, novel = iou[[c for c in known if c not in NOVEL]].mean(), iou[list(NOVEL[: trial.step])].mean()
        assert (trial.base_miou, trial.novel_miou) == pytest.approx((base, novel))
        assert trial.harmonic_miou == pytest.approx(2 * base * novel / (base + novel))


def test_each_step_starts_from_the_last(run_directory):
    first, last = (api.extract(run_directory, method="pop", step=step, replay=0) for step in (1, len(NOVEL)))
    earlier, later = first.network.head.state_dict(), last.network.head.state_dict()
    assert all(later[name].equal(value) for name, value in earlier.items())
    cosine = last.network.head.class_vectors()[-2:].prod(0).sum()
    assert abs(cosine) < 0.9


@pytest.mark.parametrize("rehearsal", [False, True])
def test_a_step_reads_only_its_own_supports_unless_it_rehearses(tmp_path, rehearsal):
    plan, workspace = prepare_run(
        tmp_path, "protocol=incremental", "shots=2", f"incremental.rehearsal={rehearsal}", "update.steps=50"
    )
    index, job = workspace.index, plan.updates[-1]
    assert not index.train.areas[draws.select_base_images(job.base, index.train)][:, NOVEL].any()
    draw = draws.draw_update_schedule(job, index)
    images = {image for image, _, _ in draw.schedule.count_uses(range(draw.steps))}
    own, earlier = (set(draws.list_support_images(steps, index)) for steps in ([job], job.lineage[:-1]))
    assert len(own) == 2
    assert index.train.areas[list(own), NOVEL[-1]].all()
    assert images > own | earlier if rehearsal else images == own
    assert set(draws.build_support_label_table(plan.updates[0])[list(NOVEL[1:])]) == {255}


def test_labels_of_a_later_class_do_not_affect_an_earlier_step(tmp_path, run_directory, monkeypatch):
    read_labels = Split.read_labels

    def read_without_last_class(split, image):
        labels = read_labels(split, image)
        return np.where(labels == NOVEL[-1], 255, labels).astype(np.uint8)

    monkeypatch.setattr(Split, "read_labels", read_without_last_class)
    run_smoke_verb(
        tmp_path,
        *INCREMENTAL,
        *METHODS,
        "--set",
        "resources.bank_gb=0",
        "--set",
        f"resources.feature_cache={tmp_path}",
    )
    actual, expected = read_model_files(tmp_path), read_model_files(run_directory)
    scores, trials = read_manifests(tmp_path, "scores"), pd.read_parquet(tmp_path / "trials.parquet")
    for trial in trials.itertuples():
        name = f"updates/{scores[trial.key]['job']['update']}/model.safetensors"
        assert (actual[name] == expected[name]) == (trial.step < len(NOVEL))


def test_a_deleted_step_is_trained_again_and_a_changed_one_is_detected(tmp_path, run_directory):
    directory = Path(shutil.copytree(run_directory, tmp_path / "run"))
    first_steps = [k for k, m in read_manifests(directory, "updates").items() if "previous" not in m["job"]]
    for path in [directory / "scores", *(directory / "updates" / key for key in first_steps)]:
        shutil.rmtree(path)
    assert "0 base model(s), 3 update(s)" in run_smoke_verb(directory, *INCREMENTAL, *METHODS)
    assert read_model_files(directory) == read_model_files(run_directory)
    manifest = directory / "updates" / first_steps[0] / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"sha256": "', '"sha256": "0'))
    shutil.rmtree(directory / "scores")
    assert "its previous step was trained again" in run_smoke_verb(
        directory, *INCREMENTAL, *METHODS, status=1
    )


def test_coco_takes_five_classes_in_each_step(tmp_path):
    output = run_smoke_verb(tmp_path, *INCREMENTAL, "--dataset", "coco", "--methods", "pop", "--dry-run")
    assert "Trials: 4\n" in output


def test_a_method_must_declare_that_it_is_incremental(tmp_path):
    file = Path(shutil.copy(Path(__file__).parents[1] / "examples/nearest_mean.py", tmp_path))
    for name in ("pop-mine", "bam", "linear", file):
        output = run_smoke_verb(tmp_path / "run", *INCREMENTAL, "--methods", f"pop,{name}", status=2)
        assert f"{Path(name).stem} cannot run under protocol=incremental" in output
    output = run_smoke_verb(tmp_path / "run", "--set", "incremental.rehearsal=true", status=2)
    assert "need protocol=incremental" in output
    file.write_text(file.read_text() + "INCREMENTAL = True\n")
    run_smoke_verb(tmp_path / "run", *INCREMENTAL, "--methods", file)
    model = api.extract(tmp_path / "run", method=str(file))
    assert model.network.head.class_vectors()[-len(NOVEL) :].norm(dim=1).tolist() == pytest.approx(
        [1] * len(NOVEL)
    )


@pytest.mark.multiprocess
def test_ray_gives_the_same_steps_from_supplied_base_models(tmp_path, run_directory):
    options = ["--recipe", "smoke", "--seeds", 0, "--shots", 1, "--set", "resources.gpus=0"]
    result = run_command(*options, *INCREMENTAL, *METHODS, "--base-model", run_directory, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    actual, expected = (pd.read_parquet(each / "trials.parquet") for each in (tmp_path, run_directory))
    columns = ["method", "step", "base_miou", "novel_miou"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=0.5)
