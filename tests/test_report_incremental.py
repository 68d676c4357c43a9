"""Tests of the report of the incremental protocol."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from orchestrator.report import charts, write_report
from orchestrator.report.frames import load_results
from orchestrator.report.notes import build_caveat
from orchestrator.report.steps import summarize_steps
from orchestrator.report.variants import SummaryIndex
from orchestrator.storage.run_directory import RunDirectory
from tests.report_support import (
    compute_miou,
    compute_scores,
    read_pixels,
    read_table,
    record_figures,
    write_run,
)

VARIANTS = [{"method": "pop", "lam": 10.0}, {"method": "ft"}]


@pytest.fixture(scope="module")
def incremental_run(tmp_path_factory):
    """Fold 0 has two steps and fold 1 has three."""
    directory = tmp_path_factory.mktemp("incremental")
    dataset = {"name": "voc", "own": False}
    run = write_run(directory, VARIANTS, folds=[[1, 2], [5, 3, 4]], protocol="incremental", dataset=dataset)
    write_report(RunDirectory(directory), with_figures=False)
    return directory, run


def test_main_tables_show_the_last_step_with_the_harmonic_mean_of_averages(incremental_run):
    directory, run = incremental_run
    pop, ft = (compute_scores(directory, run, method=method, is_last_step=True) for method in ("pop", "ft"))
    row, expected_mean = read_table(directory, "table1")[0], stats.hmean(pop.mean((0, 1)))
    assert abs(expected_mean - stats.hmean(pop, axis=-1).mean()) > 0.1
    assert [row[f"1-shot {name}"] for name in ("Base", "Novel", "HM", "HM std")] == [
        f"{value:.2f}"
        for value in (*pop.mean((0, 1)), expected_mean, stats.hmean(pop.mean(0), axis=-1).std(ddof=1))
    ]
    assert read_table(directory, "folds")[0]["Fold 1 HM"] == f"{stats.hmean(pop[1].mean(0)):.2f}"
    (difference,) = read_table(directory, "paired")
    low, high = stats.ttest_rel(
        *(stats.hmean(each.mean(0), axis=-1) for each in (ft, pop))
    ).confidence_interval()
    assert difference["1-shot HM"] == f"{stats.hmean(ft.mean((0, 1))) - expected_mean:.2f}"
    assert float(difference["1-shot HM ci95"]) == pytest.approx((high - low) / 2, abs=0.006)
    assert not (directory / "tables/published.csv").exists()


def test_class_table_and_support_lists_come_from_the_last_step(incremental_run):
    directory, _ = incremental_run
    trials = pd.read_parquet(directory / "trials.parquet").query("method == 'pop' and fold == 1")
    assert list(trials["step"]) == [1, 2, 3] * 3
    expected = np.mean([compute_miou(*read_pixels(directory, key), [5]) for key in trials["key"][2::3]])
    assert read_table(directory, "classes-1shot")[5]["POP as novel"] == f"{expected:.2f}"
    assert (directory / "supports/fold1_1shot_seed2.txt").read_text().split() == ["5-2", "3-2", "4-2"]
    assert read_table(directory, "times")[0]["Update"] == "12.50"


def test_every_step_has_scores_and_step_0_is_the_base_model(incremental_run, monkeypatch):
    directory, run = incremental_run
    base_keys = {trial["fold"]: trial["base_score_key"] for trial in run["trials"] if trial["method"] == "ft"}
    base_classes = [[0, 3, 4, 5, 6], [0, 1, 2, 6]]
    expected = [
        np.mean([compute_miou(*read_pixels(directory, base_keys[f]), base_classes[f]) for f in (0, 1)])
    ]
    step_scores = [compute_scores(directory, run, method="ft", step=step).mean((0, 1)) for step in (1, 2)]
    step_scores.append(compute_scores(directory, run, method="ft", is_last_step=True)[1].mean(0))
    expected += [base for base, _ in step_scores]
    base_row, novel_row, _ = read_table(directory, "steps")[3:]
    assert [base_row[f"Step {step}"] for step in range(4)] == [f"{value:.2f}" for value in expected]
    assert [novel_row[f"Step {step}"] for step in range(4)] == ["", *(f"{n:.2f}" for _, n in step_scores)]
    assert "Step 0 std" not in base_row
    assert "different numbers of steps" in (directory / "tables/steps.md").read_text()
    assert read_table(directory, "base-stage")[1]["Novel pixels ignored Mean"] == f"{expected[0]:.2f}"

    summary, figures = (
        SummaryIndex(load_results(RunDirectory(directory))),
        record_figures(monkeypatch, charts),
    )
    list(charts.draw_step_chart(summary, pd.read_parquet(directory / "steps.parquet")))
    line = figures["steps"].axes[0].containers[1].lines[0]
    np.testing.assert_allclose(line.get_xydata(), list(enumerate(expected)))


def test_unfinished_last_step_leaves_the_earlier_steps_complete(tmp_path):
    run = write_run(tmp_path, VARIANTS[:1], seed_count=1, protocol="incremental")
    (tmp_path / "scores" / run["trials"][-1]["key"] / "manifest.json").unlink()
    assert "incomplete (1/2)" in write_report(RunDirectory(tmp_path), with_figures=False)
    assert list(summarize_steps(load_results(RunDirectory(tmp_path)))["complete"]) == [True, True, False]
    for trial in run["trials"][:-1]:
        (tmp_path / "scores" / trial["key"] / "manifest.json").unlink()
    assert "incomplete (0/2)" in write_report(RunDirectory(tmp_path))


@pytest.mark.parametrize(
    "fields, has_warning",
    [
        ({}, False),
        ({"settings": {"incremental": {"rehearsal": True}}}, True),
        ({"method_settings": {"pop": {"incremental.rehearsal": True}}}, True),
        (
            {"settings": {"incremental": {"rehearsal": True}}, "grid": {"incremental.rehearsal": [True]}},
            False,
        ),
    ],
)
def test_caveat_names_rehearsal_unless_it_is_an_axis(tmp_path, fields, has_warning):
    write_run(tmp_path, VARIANTS[:1], seed_count=1, protocol="incremental", **fields)
    assert ("PIFS forbids" in build_caveat(load_results(RunDirectory(tmp_path)))) == has_warning
