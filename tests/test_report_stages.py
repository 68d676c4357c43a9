"""Tests of the base-stage scores, loss curves, times and class subsets in the report."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from orchestrator.report import figures, loss_figure, write_report
from orchestrator.report.base_stage import build_base_stage_tables
from orchestrator.report.frames import load_results
from orchestrator.report.stages import load_stage_records
from orchestrator.report.variants import SummaryIndex
from orchestrator.storage.run_directory import RunDirectory
from tests.report_support import (
    FOLDS,
    compute_miou,
    read_pixels,
    read_table,
    record_figures,
    write_manifest,
    write_run,
)

VARIANTS = [{"method": "pop", "lam": 10.0}, {"method": "pop-mine"}, {"method": "ft"}]


@pytest.fixture(scope="module")
def reported_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    write_run(directory, VARIANTS)
    write_report(RunDirectory(directory), with_figures=False)
    return directory


def test_base_stage_scores_match_the_pixels_of_the_base_model(reported_directory):
    trials = pd.read_parquet(reported_directory / "trials.parquet").query("method == 'ft' and seed == 2")
    as_errors, as_background = [], []
    for trial, novel in zip(trials.itertuples(), FOLDS, strict=True):
        truth, predicted = read_pixels(reported_directory, trial.base_score_key)
        base = [class_id for class_id in range(7) if class_id not in novel]
        as_errors.append(compute_miou(truth, predicted, base))
        as_background.append(compute_miou(np.where(np.isin(truth, novel), 0, truth), predicted, base))
    assert list(trials["base_miou_before"]) == pytest.approx(as_errors)
    summary = pd.read_parquet(reported_directory / "summary.parquet").set_index("method")
    assert summary["base_miou_before"]["ft"] == pytest.approx(np.mean(as_errors))
    shared_row, ft_row = read_table(reported_directory, "base-stage")
    assert (shared_row["Base model of"], ft_row["Base model of"]) == ("POP / POP-Mine", "FT*")
    for name, expected in (("errors", as_errors), ("background", as_background)):
        cells = [ft_row[f"Novel pixels as {name} {column}"] for column in ("Fold 0", "Fold 1", "Mean")]
        assert cells == [f"{value:.2f}" for value in (*expected, np.mean(expected))]


def test_base_stage_rows_show_only_the_axes_that_change_the_base_model(tmp_path):
    grid = {"base.lr": [0.1, 0.2], "update.lr": [1.0, 2.0]}
    axes = [
        {"base.lr": base, "update.lr": update} for base in grid["base.lr"] for update in grid["update.lr"]
    ]
    write_run(tmp_path, [{"method": "ft", "axes": each} for each in axes], seed_count=1, grid=grid)
    (table,) = build_base_stage_tables(load_results(RunDirectory(tmp_path)))
    assert [row[0] for row in table.rows] == ["FT* (base.lr=0.1)", "FT* (base.lr=0.2)"]


def test_curves_have_every_term_of_every_job(reported_directory, monkeypatch):
    trials, curves = (
        pd.read_parquet(reported_directory / f"{name}.parquet") for name in ("trials", "curves")
    )
    assert set(curves.query("stage == 'base'")["key"]) == set(trials["base_key"])
    assert set(curves.query("stage == 'update'")["key"]) == set(trials["update_key"])
    rows = curves.loc[curves["key"] == trials["update_key"][7], ["term", "iteration", "value"]]
    assert rows.to_numpy().tolist() == [
        *(["loss", 2, 3], ["loss", 4, 1.5], ["cross_entropy", 2, 2], ["cross_entropy", 4, 1]),
        *(["key", 2, 1], ["key", 4, 0.5]),
    ]
    results, drawn = load_results(RunDirectory(reported_directory)), record_figures(monkeypatch, loss_figure)
    list(loss_figure.draw_loss_figure(results, SummaryIndex(results), curves))
    base_panel, update_panel = drawn["losses"].axes
    assert [line.get_xydata().tolist() for line in base_panel.lines] == [[[2, 3], [4, 1.5], [6, 1]]] * 2
    assert [text.get_text() for text in update_panel.get_legend().texts] == ["POP", "POP-Mine", "FT*"]


def test_times_count_a_shared_job_once(reported_directory):
    times = pd.read_parquet(reported_directory / "times.parquet")
    totals = {"base": 4 * 100, "update": 6 * (4 + 5 + 6), "evaluation": (18 + 4) * 0.5}
    assert times.groupby("stage")["seconds"].sum().to_dict() == totals
    row = read_table(reported_directory, "times")[1]
    assert [row[name] for name in ("Base training", "Update", "Evaluation")] == ["100.00", "5.00", "0.50"]
    page = (reported_directory / "report.html").read_text()
    assert "base training 400.0 s in 4 job(s)" in page
    assert "Hardware: Test &lt;GPU&gt;" in page
    trials = pd.read_parquet(reported_directory / "trials.parquet")
    assert set(zip(trials["commit"], trials["hardware"], strict=True)) == {("0123abc", "Test <GPU>")}


def test_base_time_includes_the_parent_and_omits_a_supplied_model(tmp_path):
    run = write_run(tmp_path, VARIANTS[1:], folds=FOLDS[:1], seed_count=1, settings={"base_model": "model"})
    child_key, imported_key = (trial["base_key"] for trial in run["trials"])
    write_manifest(tmp_path, "base", child_key, {"parent": "abc"}, seconds=7, curve=[])
    write_manifest(tmp_path, "base", "abc", {"parent": None}, seconds=20, curve=[])
    write_manifest(
        tmp_path, "base", imported_key, {"parent": None, "imported_sha256": "1"}, seconds=3, curve=[]
    )
    assert "not trained by this sweep" in write_report(RunDirectory(tmp_path), with_figures=False)
    assert [row["Base training"] for row in read_table(tmp_path, "times")] == ["27.00", ""]


def test_report_needs_only_the_scores(reported_directory, tmp_path):
    directory = shutil.copytree(
        reported_directory, tmp_path / "run", ignore=shutil.ignore_patterns("base", "updates")
    )
    write_report(RunDirectory(directory), with_figures=False)
    assert pd.read_parquet(directory / "curves.parquet").empty
    assert read_table(directory, "table1") == read_table(reported_directory, "table1")


def test_transfer_shows_only_scored_classes_and_no_published_figures(tmp_path, monkeypatch):
    dataset = {"name": "coco", "own": False, "scored_classes": [0, 2, 3, 4]}
    run = write_run(tmp_path, VARIANTS[:1], folds=[[3, 1]], seed_count=1, dataset=dataset)
    (trial,) = run["trials"]
    score_file = tmp_path / "scores" / trial["key"] / "scores.npz"
    cosines = np.diag([0.1, 0.2, 0.4, 0.5, 0.6, 0.3])  # Classes 0, 2, 4, 5, 6 and 3; class 1 is not learned.
    np.savez(score_file, **dict(np.load(score_file)) | {"cosines": cosines})
    write_report(RunDirectory(tmp_path), with_figures=False)
    rows = read_table(tmp_path, "classes-1shot")
    assert [row["Class"] for row in rows] == ["background", "b", "c", "d"]
    pixels = read_pixels(tmp_path, trial["key"])
    assert (
        rows[2]["POP as novel"]
        == read_table(tmp_path, "table2")[0]["1-shot Novel"]
        == f"{compute_miou(*pixels, [3]):.2f}"
    )
    assert not (tmp_path / "tables/published.csv").exists()

    results, drawn = load_results(RunDirectory(tmp_path)), record_figures(monkeypatch, figures)
    for module_name in ("charts", "loss_figure"):
        monkeypatch.setattr(f"orchestrator.report.{module_name}.render_figure", lambda *arguments: None)
    figures.draw_figures(results, load_stage_records(results).curves, None)
    assert drawn["cosines"].axes[0].images[0].get_array().diagonal().tolist() == [0.1, 0.2, 0.4, 0.3]
    assert [text.get_text() for text in drawn["confusion"].axes[0].texts[::2]] == [
        "background",
        "b",
        "d",
        "c",
    ]
    del run["dataset"]["scored_classes"]
    (tmp_path / "run.json").write_text(json.dumps(run))
    write_report(RunDirectory(tmp_path), with_figures=False)
    assert (tmp_path / "tables/published.csv").exists()
