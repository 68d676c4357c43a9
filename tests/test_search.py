"""Tests `popseg search` with real Ray, Optuna and ASHA."""

import json
from pathlib import Path

import pandas as pd
import pytest

from orchestrator.errors import InputError
from orchestrator.experiment.resolve import resolve
from orchestrator.planning.plan import build_plan
from orchestrator.planning.search_space import Range, SearchSpace
from orchestrator.workflows.search import _render_experiment_file
from tests.sandbox import BIN_DIRECTORY
from tests.support import build_set_options, run_command
from tests.test_plan import INPUTS

pytestmark = pytest.mark.multiprocess

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT_RUN_OPTIONS = build_set_options(
    "base.steps=80", "views.size=32", "update.batch_size=2", "resources.gpus=0", "seeds=0,1"
)


def run_search(run_directory, *settings):
    result = run_command(
        EXAMPLES / "search.yaml",
        *SHORT_RUN_OPTIONS,
        *build_set_options(*settings),
        "--out",
        run_directory,
        verb=[BIN_DIRECTORY / "popseg", "search"],
    )
    assert result.returncode == 0, result.stderr
    return result, pd.read_parquet(run_directory / "search.parquet")


def read_manifest_mtimes(run_directory, kind):
    return {file: file.stat().st_mtime_ns for file in run_directory.glob(f"{kind}/*/manifest.json")}


def test_search_selects_on_held_out_images_resumes_and_runs_the_final_sweep(tmp_path):
    space = "search.space={lambda: {low: 0.1, high: 30, log: true}, "
    space += "update: {lr: [1e-7, 0.01, 1e9], steps: {low: 20, high: 40}}}"
    settings = [space, "search.algorithm=random", "search.first_rung=1", "search.keep_one_in=2"]
    _, first = run_search(tmp_path, *settings, "search.trials=4")
    before = read_manifest_mtimes(tmp_path / "held-out", "*")
    result, rows = run_search(tmp_path, *settings, "search.trials=12")
    assert before.items() <= read_manifest_mtimes(tmp_path / "held-out", "*").items()
    assert len(rows) == 1 + 12 == rows["lambda"].nunique(dropna=False)
    assert rows["lambda"][1:5].tolist() == first["lambda"][1:].tolist()
    assert set(rows["state"]) == {"complete", "stopped", "failed"}
    assert rows.loc[rows["state"] == "failed", "failure"].str.contains("diverged").all()
    assert (
        len(read_manifest_mtimes(tmp_path / "held-out", "base")) == 2
    )  # All candidates share the base models.

    (winner,) = rows[rows["winner"]].itertuples()
    assert winner.score == rows.loc[rows["state"] == "complete", "score"].max()
    held_out = pd.read_parquet(tmp_path / "held-out/trials.parquet")
    assert rows["score"][0] == pytest.approx(held_out["total_miou"].mean())

    def read_validation_fingerprints(run_directory):
        return {
            json.loads(file.read_text())["job"]["val_fingerprint"]
            for file in read_manifest_mtimes(run_directory, "scores")
        }

    assert (
        len(read_validation_fingerprints(tmp_path / "held-out") | read_validation_fingerprints(tmp_path)) == 2
    )
    assert not read_validation_fingerprints(tmp_path / "held-out") & read_validation_fingerprints(tmp_path)
    assert len(pd.read_parquet(tmp_path / "trials.parquet")) == 4
    assert "(winner)" in result.stdout
    assert {"search-progress.png", "search-settings.png"} <= {
        file.name for file in (tmp_path / "figures").iterdir()
    }

    rerun, rerun_rows = run_search(tmp_path, *settings, "search.trials=12")
    assert (rerun.stdout, rerun_rows["score"].equals(rows["score"])) == (result.stdout, True)
    tuned, untuned = (
        resolve(file, [*SHORT_RUN_OPTIONS[1::2]])
        for file in (tmp_path / "best.yaml", EXAMPLES / "search.yaml")
    )
    for method in ("ft", "pop-rt"):
        actual, expected = tuned.resolve_method(method), untuned.resolve_method(method)
        assert (actual.update, actual.lam) == (expected.update, expected.lam)
    assert "4 done, 0 to do" in run_command(tmp_path / "best.yaml", "--out", tmp_path, "--dry-run").stdout


def test_wider_range_samples_new_candidates_and_best_settings_apply_to_one_method(tmp_path):
    settings = ["recipe=smoke", "base.steps=4", "folds=0", "seeds=0", "search.trials=2"]
    _, narrow = run_search(tmp_path, *settings, "search.space={lambda: {low: 0.1, high: 0.2}}")
    _, wide = run_search(tmp_path, *settings, "search.space={lambda: {low: 0.1, high: 100}}")
    assert wide["lambda"][1:3].tolist() == narrow["lambda"][1:].tolist()
    assert (wide["lambda"][3:] > 0.2).tolist() == [True, True]

    experiment = resolve(None, ["methods=pop", "lambda=3", "update.epochs=2"])
    (file := tmp_path / "tuned.yaml").write_bytes(
        _render_experiment_file(experiment, "pop", {"lambda": 7, "update.steps": 9})
    )
    trials = build_plan(resolve(file, ["methods=pop,pop-rt", "folds=0", "shots=1", "seeds=0"]), INPUTS).trials
    assert [(trial.lam, trial.score.update.training.steps) for trial in trials] == [(7, 9), (0.1, None)]


@pytest.mark.parametrize("name", ["search.yaml", "search-voc.yaml"])
def test_example_searches_share_base_models_and_interleave_folds(name):
    space = SearchSpace(resolve(EXAMPLES / name), INPUTS)
    space.check_ranges()
    default, other = space.plan_trials({}), space.plan_trials({"lambda": 3, "update.steps": 111})
    assert [t.score.base.key for t in default] == [t.score.base.key for t in other]
    assert [(t.fold, t.seed) for t in other[:2]] == [(0, 0), (1, 0)]
    assert {(t.lam, t.score.update.training.steps) for t in other} == {(3, 111)}


def test_ranges_have_the_type_of_their_setting():
    assignment = "search.space={update.epochs: {low: 1, high: 9}, "
    assignment += "base: {lr: {low: 1e-4, high: 1, log: yes}}, lambda: [1e-1, 2]}"
    assert SearchSpace(resolve(None, [assignment]), INPUTS).ranges == {
        "update.epochs": Range(1, 9, is_integer=True),
        "base.lr": Range(1e-4, 1, log=True),
        "lambda": [0.1, 2],
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "nothing to search"),
        (["search.space={update.lrr: [1, 2]}"], "Did you mean 'update.lr'"),
        (["search.space={seeds: [1, 2]}"], "Unknown setting in search.space"),
        (["search.space={update.lr: {low: 2, high: 1}}"], "low below high"),
        (["search.space={lambda: {low: 0, high: 1, log: true}}"], "above 0 if log"),
        (["search.space={update.lr: {min: 1, max: 2}}"], "Cannot search update.lr"),
        (["search.space={update.lr: {low: -1, high: 1}}"], "Cannot set update.lr"),
        (["search.space={tau: [1, 2]}"], "has a use for --tau"),
        (["search.space={diam.lr: [1, 2]}"], "makes no difference to pop"),
        (["search.space={update.lr: [1, 2]}", "methods=pop,ft"], "tunes one method"),
    ],
)
def test_invalid_search_spaces_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        SearchSpace(resolve(None, ["methods=pop", *settings]), INPUTS).check_ranges()
