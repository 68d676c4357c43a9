"""Tests of all-trials.parquet, which spans the commands of a run directory."""

import json
import shutil

import pandas as pd
import pytest

from orchestrator.errors import OutputError
from orchestrator.report import copy_run, open_digest_registry, start_run, write_report
from orchestrator.storage.run_directory import RunDirectory
from tests.report_support import read_table
from tests.support import FIXTURES, run_stages

SWEEP = [f"dataset={FIXTURES / 'data/data.yaml'}", "update.min_area=1"]


@pytest.fixture(scope="module")
def swept_directory(tmp_path_factory):
    """Returns a run directory after three commands, and the trials of each."""
    directory, trials = tmp_path_factory.mktemp("history"), []
    for assignments in (["update.lr=0.02"], ["update.lr=0.02", "seeds=0,1"], ["update.lr=0.05"]):
        trials.append(run_stages(directory, *SWEEP, *assignments).results.trials)
    write_report(RunDirectory(directory), with_figures=False)
    return directory, trials


@pytest.fixture
def format_1_directory(tmp_path):
    return RunDirectory(shutil.copytree(FIXTURES / "format-1/run", tmp_path / "run"))


def test_all_trials_has_each_trial_once_with_the_settings_that_differ(swept_directory):
    directory, (_, earlier, latest) = swept_directory
    trials, all_trials = (pd.read_parquet(directory / f"{name}.parquet") for name in ("trials", "all-trials"))
    assert list(trials["key"]) == list(latest["key"])
    columns = ["key", "method", "fold", "shot", "seed", "lam", "base_miou", "novel_miou", "base_miou_before"]
    pd.testing.assert_frame_equal(
        all_trials[columns], pd.concat([latest, earlier], ignore_index=True)[columns]
    )
    assert set(all_trials) - set(trials) == {"is_latest", "update.lr"}
    assert list(all_trials["update.lr"]) == [0.05, 0.02, 0.02]
    assert list(all_trials["is_latest"]) == [True, False, False]
    assert len(list(directory.glob("history/*"))) == 1  # The second command has every trial of the first.


def test_curves_and_times_match_the_manifests_of_a_real_sweep(swept_directory):
    directory, (*_, latest) = swept_directory
    manifest = json.loads((directory / "updates" / latest["update_key"][0] / "manifest.json").read_text())
    losses = pd.read_parquet(directory / "curves.parquet").query("stage == 'update' and term == 'loss'")
    assert list(losses["value"]) == [point["loss"] for point in manifest["curve"]] != []
    assert read_table(directory, "times")[0]["Update"] == f"{manifest['seconds']:.2f}"


def test_copy_has_the_history_and_the_experiment_file(swept_directory, tmp_path):
    source, copy = (
        RunDirectory(shutil.copytree(swept_directory[0], tmp_path / "run")),
        RunDirectory(tmp_path / "copy"),
    )
    with open_digest_registry(source) as digest_registry:
        digest_registry.write_files({"experiment.yaml": b"seeds: [0]"})
    (source.path / "history/notes.json").write_text("a user's file")
    copy_run(source, copy)
    write_report(copy, with_figures=False)
    assert (copy.path / "all-trials.parquet").read_bytes() == (
        source.path / "all-trials.parquet"
    ).read_bytes()
    start_run(copy, copy.read_run() | {"trials": []})
    assert (copy.path / "experiment.yaml").read_bytes() == b"seeds: [0]"


def test_format_1_scores_that_no_record_names_get_rows_from_their_manifests(format_1_directory):
    run, expected = format_1_directory.read_run(), pd.read_csv(FIXTURES / "format-1/scores.csv")
    format_1_directory.write_run(run | {"trials": run["trials"][:1]})
    write_report(format_1_directory, with_figures=False)
    recorded, unrecorded = pd.read_parquet(format_1_directory.path / "all-trials.parquet").to_dict("records")
    assert [unrecorded[name] for name in ("key", "fold", "shot", "seed")] == [expected["key"][1], 0, 1, 0]
    assert unrecorded["total_miou"] == pytest.approx(expected["total_miou"][1])
    assert unrecorded["base_miou_before"] == recorded["base_miou_before"] > 0
    assert pd.isna(unrecorded["method"])
    assert unrecorded["adapter"] == "mine"


def test_user_file_with_a_new_report_name_is_kept(format_1_directory):
    user_file = format_1_directory.path / "all-trials.parquet"
    user_file.write_text("a user's file")
    with pytest.raises(OutputError, match=r"all-trials\.parquet is not popseg's"):
        write_report(format_1_directory, with_figures=False)
    assert user_file.read_text() == "a user's file"
