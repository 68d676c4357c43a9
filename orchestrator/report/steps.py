"""The scores of an incremental run after every step. Step 0 is the base model."""

from collections import defaultdict
from typing import Any

import pandas as pd

from orchestrator.report.frames import Results
from orchestrator.report.notes import HARMONIC_MEAN_NOTE, build_averaging_note, describe_metric
from orchestrator.report.summary import BASE_BEFORE_COLUMN, summarize_trials
from orchestrator.report.table import Cell, Column, Table, build_number_columns
from orchestrator.report.variants import (
    INCREMENTAL_METRICS,
    CellKey,
    SummaryIndex,
    format_summary_row,
    list_cell_keys,
)


def summarize_steps(results: Results) -> pd.DataFrame:
    """Returns the columns of summary.parquet, with a row for each cell and step."""
    planned, trials = (frame[frame["step"].notna()] for frame in (results.planned, results.trials))
    base_planned = planned[planned["step"] == 1].assign(key=lambda frame: frame["base_score_key"], step=0)
    base_scores = trials.dropna(subset=BASE_BEFORE_COLUMN)
    base_scores = pd.DataFrame(
        {"key": base_scores["base_score_key"], "base_miou": base_scores[BASE_BEFORE_COLUMN]}
    )
    planned = pd.concat([base_planned, planned]).sort_index(kind="stable")
    steps = summarize_trials(planned, pd.concat([base_scores, trials]), results.axis_keys, by_step=True)
    steps["base_miou_std"] = steps["base_miou_std"].mask(steps["step"] == 0)  # All seeds share a base model.
    return steps


def index_steps(steps: pd.DataFrame) -> dict[CellKey, dict[int, Any]]:
    """Returns the rows of `summarize_steps` by cell and step."""
    rows: dict[CellKey, dict[int, Any]] = defaultdict(dict)
    for cell, row in zip(list_cell_keys(steps), steps.itertuples(), strict=True):
        rows[cell][int(row.step)] = row
    return rows


def build_step_table(results: Results, steps: pd.DataFrame) -> Table:
    summary, step_numbers = SummaryIndex(results), range(steps["step"].max() + 1)
    rows: list[list[Cell]] = [
        [
            summary.format_label(variant),
            str(shot),
            metric_name,
            *(format_summary_row(step_rows.get(step), [metric])[0] for step in step_numbers),
        ]
        for (variant, shot), step_rows in index_steps(steps).items()
        for metric, metric_name in INCREMENTAL_METRICS.items()
    ]
    columns = [Column("Method"), Column("Shots"), Column("Score")]
    columns += build_number_columns("", [f"Step {step}" for step in step_numbers])
    notes = [
        build_averaging_note(results, few_shot=True),
        "Step 0 is the base model. Novel is over the classes that have arrived; pixels of later classes are "
        f"not scored. {HARMONIC_MEAN_NOTE}",
    ]
    if steps["folds"].nunique() > 1:
        notes.append(
            "The folds have different numbers of steps: a step averages only the folds that have it."
        )
    return Table("steps", f"After every step {describe_metric(results)}", columns, rows, notes)
