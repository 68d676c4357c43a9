"""Tests of grid axes, paired references and publishing in the report."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from orchestrator.report import axis_charts, write_report
from orchestrator.report.axes import round_distinctly
from orchestrator.report.frames import load_results
from orchestrator.report.paired import build_paired_tables
from orchestrator.report.paper_tables import mark_best_cells
from orchestrator.report.published import build_published_tables
from orchestrator.report.table import BLANK, Number
from orchestrator.report.variants import SummaryIndex
from orchestrator.storage.run_directory import RunDirectory
from tests.report_support import compute_scores, read_table, record_figures, write_run
from tests.support import run_verb

LEARNING_RATES = [0.1, 0.0031622776, 0.01]
GRID_VARIANTS = [
    *({"method": "ft", "axes": {"update.lr": lr}} for lr in LEARNING_RATES),
    *({"method": "pop", "lam": 10.0, "axes": {"update.lr": lr}} for lr in LEARNING_RATES),
    {"method": "pop-mine", "axes": {}},
]
GRID_FIELDS = {
    "grid": {"update.lr": LEARNING_RATES},
    "recipe_values": {"pop": {"lam": 10.0, "update.lr": 0.01}, "ft": {"update.lr": 0.0031622776}},
}


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid")
    run = write_run(directory, GRID_VARIANTS, **GRID_FIELDS)
    write_report(RunDirectory(directory), with_figures=False)
    return directory, run


def test_each_axis_value_is_a_row_with_an_exact_parquet_value_and_a_rounded_label(grid_run):
    directory, run = grid_run
    for name in ("trials", "classes", "summary"):
        frame = pd.read_parquet(directory / f"{name}.parquet")
        assert list(frame.query("method == 'pop'")["update.lr"].unique()) == LEARNING_RATES
        assert frame.query("method == 'pop-mine'")["update.lr"].isna().all()
    rows = {row["Method"]: row for row in read_table(directory, "table1")}
    assert list(rows) == [
        *(f"{label} (update.lr={lr})" for label in ("FT*", "POP") for lr in ("0.1", "0.00316", "0.01")),
        "POP-Mine",
    ]
    novel = compute_scores(directory, run, **GRID_VARIANTS[4])[..., 1]
    row = rows["POP (update.lr=0.00316)"]
    assert row["1-shot Novel"] == f"{novel.mean():.2f}"
    assert row["1-shot Novel std"] == f"{novel.mean(0).std(ddof=1):.2f}"
    assert read_table(directory, "folds")[4]["Fold 1 Novel"] == f"{novel[1].mean():.2f}"


def test_axes_accept_null_lists_booleans_and_text(tmp_path):
    path = "<b>$x$/ids.txt"
    first = {"views.scale": [0.5, 2.0], "data.train_ids": None, "views.flip": True, "precision": "fp32"}
    second = {"views.scale": [1.0, 1.0], "data.train_ids": path, "views.flip": False, "precision": "bf16"}
    variants = [{"method": "ft", "axes": axes} for axes in (first, second)]
    write_run(tmp_path, variants, seed_count=1, grid={key: [first[key], second[key]] for key in first})
    write_report(RunDirectory(tmp_path), with_figures=False)
    assert [row["Method"] for row in read_table(tmp_path, "table1")] == [
        "FT* (views.scale=[0.5, 2], data.train_ids=null, views.flip=true, precision=fp32)",
        f"FT* (views.scale=[1, 1], data.train_ids={path}, views.flip=false, precision=bf16)",
    ]
    trials = pd.read_parquet(tmp_path / "trials.parquet").query("fold == 0")
    assert list(trials["precision"]) == ["fp32", "bf16"]
    assert list(trials["views.flip"]) == [True, False]
    assert list(map(json.loads, trials["views.scale"])) == [[0.5, 2.0], [1.0, 1.0]]
    assert list(map(json.loads, trials["axes"])) == [first, second]
    assert "<b>" not in (tmp_path / "report.html").read_text()


def test_labels_use_more_digits_only_for_values_that_would_collide():
    texts = round_distinctly([0.31622776, 0.12341, 0.12349, 1000.0, 1e-5, 0.1 + 0.2, 0.3])
    assert list(map(texts.get, [0.31622776, 0.12341, 0.12349, 1000.0, 1e-5, 0.3])) == [
        *("0.316", "0.1234", "0.1235", "1000", "1e-05", "0.3")
    ]
    assert float(texts[0.1 + 0.2]) == 0.1 + 0.2


def test_one_axis_is_a_line_plot_of_the_means(grid_run, monkeypatch):
    directory, run = grid_run
    figures = record_figures(monkeypatch, axis_charts)
    list(axis_charts.draw_axis_charts(SummaryIndex(load_results(RunDirectory(directory)))))
    assert list(figures) == ["grid-update-lr"]
    novel_panel = figures["grid-update-lr"].axes[1]
    expected = [
        (lr, compute_scores(directory, run, method="pop", axes={"update.lr": lr})[..., 1].mean())
        for lr in sorted(LEARNING_RATES)
    ]
    np.testing.assert_allclose(novel_panel.containers[1].lines[0].get_xydata(), expected)
    (dashed_line,) = [line for line in novel_panel.lines if line.get_linestyle() == "--"]
    assert dashed_line.get_ydata()[0] == pytest.approx(
        compute_scores(directory, run, method="pop-mine")[..., 1].mean()
    )
    assert novel_panel.get_xscale() == "log"


def test_lambda_as_a_grid_key_is_one_axis_and_two_axes_are_a_heat_map(tmp_path, monkeypatch):
    weights = [{"lam": lam, "axes": {"update.orthogonality": lam}} for lam in (0.0, 10.0)]
    pairs = [{"lam": lam, "tau": tau} for lam in (1.0, 0.1, 0.5) for tau in (0.2, 0.07)]
    variants = [{"method": "pop"} | each for each in weights] + [
        {"method": "pop-rt"} | each for each in pairs
    ]
    run = write_run(tmp_path, variants, seed_count=1, grid={"update.orthogonality": [0.0, 10.0]})
    summary, figures = (
        SummaryIndex(load_results(RunDirectory(tmp_path))),
        record_figures(monkeypatch, axis_charts),
    )
    list(axis_charts.draw_axis_charts(summary))
    assert summary.format_label(summary.variants[0]) == "POP (update.orthogonality=0)"
    assert list(figures) == ["grid-update-orthogonality", "lambda-tau"]
    expected = [
        [compute_scores(tmp_path, run, lam=lam, tau=tau)[..., 1].mean() for lam in (0.1, 0.5, 1.0)]
        for tau in (0.07, 0.2)
    ]
    np.testing.assert_allclose(figures["lambda-tau"].axes[0].images[0].get_array(), expected)


def test_default_reference_has_the_values_of_the_recipe(grid_run):
    directory, run = grid_run
    rows = read_table(directory, "paired")
    assert [row["Difference"].split(" − ")[1] for row in rows] == ["POP (update.lr=0.01)"] * 6
    ft, pop = (compute_scores(directory, run, **GRID_VARIANTS[index])[..., 0].mean(0) for index in (0, 5))
    low, high = stats.ttest_rel(ft, pop).confidence_interval()
    assert float(rows[0]["1-shot Base"]) == pytest.approx((low + high) / 2, abs=0.006)
    assert float(rows[0]["1-shot Base ci95"]) == pytest.approx((high - low) / 2, abs=0.006)


def test_reference_of_a_record_without_recipe_values_has_the_lambda_of_its_settings(tmp_path):
    write_run(tmp_path, [{"method": "pop", "lam": lam} for lam in (1.0, 10.0)], seed_count=1)
    (table,) = build_paired_tables(load_results(RunDirectory(tmp_path)))
    assert [row[0] for row in table.rows] == ["POP (λ=1) − POP (λ=10)"]


def test_baseline_setting_and_option_choose_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.report.figures.draw_figures", lambda *arguments: [])
    write_run(tmp_path, GRID_VARIANTS, seed_count=1, settings={"baseline": "ft"}, **GRID_FIELDS)

    def read_references():
        return [row["Difference"].split(" − ")[1] for row in read_table(tmp_path, "paired")]

    run_verb("report", tmp_path, "--baseline", "pop-mine")
    assert read_references() == ["POP-Mine"] * 6
    assert "Unknown baseline 'capl'" in run_verb("report", tmp_path, "--baseline", "capl", status=2)
    write_report(RunDirectory(tmp_path), skip_if_current=True)
    assert read_references() == ["FT* (update.lr=0.00316)"] * 6


def test_values_that_tie_when_displayed_are_all_best():
    rows = mark_best_cells([[Number(value)] for value in (70.004, 69.996, 69.994)])
    assert [row[0].best for row in rows] == [True, True, False]


def test_titles_name_the_metric_and_the_spread(grid_run):
    directory, _ = grid_run
    titles = {file.stem: file.read_text().splitlines()[0] for file in directory.glob("tables/*.md")}
    assert "seconds" in titles.pop("times")
    assert [name for name, title in titles.items() if "IoU, %" not in title] == []
    spread_names = {name: title.partition("± ")[2].rstrip(")*") for name, title in titles.items()}
    assert spread_names == {
        "table1": "std",
        "folds": "std",
        "paired": "95% CI",
        "base-stage": "",
        "classes-1shot": "",
    }


@pytest.mark.parametrize(
    "fields, expected_reason",
    [
        ({}, BLANK),
        ({"settings": {"base_model": "models/fold{fold}"}}, "base model not trained here"),
        ({"recipe_values": {"pop": {"lam": 10.0, "update.lr": 0.5}}}, "settings changed"),
    ],
)
def test_published_difference_needs_the_recipe_variant_and_trained_base_models(
    tmp_path, fields, expected_reason
):
    benchmark = {"dataset": {"name": "voc", "own": False, "benchmark": True}, "recipe": "paper"}
    fields = GRID_FIELDS | benchmark | {"departures": {"pop": ["update.lr"]}} | fields
    run = write_run(tmp_path, GRID_VARIANTS[3:6], seed_count=1, **fields)
    row = build_published_tables(load_results(RunDirectory(tmp_path)))[0].rows[0]
    assert row[-1] == expected_reason
    if expected_reason == BLANK:
        base = compute_scores(tmp_path, run, **GRID_VARIANTS[5])[..., 0].mean()
        assert row[9].value == pytest.approx(base - 73.92)
    else:
        assert row[9] == BLANK


def test_pdf_figures_embed_truetype_and_are_identical_between_processes(tmp_path):
    write_run(tmp_path, GRID_VARIANTS[:2], seed_count=1, **GRID_FIELDS)
    write_report(RunDirectory(tmp_path))
    contents = {file.stem: file.read_bytes() for file in tmp_path.glob("figures/*.pdf")}
    assert contents.keys() == {file.stem for file in tmp_path.glob("figures/*.png")}
    assert contents.keys() == {"grid-update-lr", "shots", "losses", "confusion", "cosines"}
    assert all(b"/FontFile2" in content and b"/Type3" not in content for content in contents.values())
    command = [sys.executable, "-c", "from orchestrator.commands import main; main()", "report", tmp_path]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert contents == {file.stem: file.read_bytes() for file in tmp_path.glob("figures/*.pdf")}
