"""Each row's means over folds and seeds, and its paired differences from the baseline."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from orchestrator.report.compare.rows import Row
from orchestrator.report.compare.settings import CLASS_SPLIT, VALIDATION_IMAGES, get_scoring_size
from orchestrator.report.compare.sources import SCORE_COLUMNS, Trial, TrialIndex
from orchestrator.report.paired import compute_paired_difference
from orchestrator.report.summary import summarize_trials
from orchestrator.report.table import Cell


class PairedDifference(NamedTuple):
    cells: dict[str, Cell]
    """By metric. Empty if the trials cannot be paired."""
    seed_count: int = 0
    unpaired_reason: str = ""


def _list_cell_indices(row: Row, shot: int | None, seeds: Sequence[int]) -> list[TrialIndex]:
    """Returns every fold for each of `seeds`, whether or not a directory plans that trial."""
    folds: Sequence[int | None] = row.folds or [None]
    return [TrialIndex(fold, shot, seed) for seed, fold in itertools.product(seeds, folds)]


def _get_finished_trial(row: Row, index: TrialIndex) -> Trial | None:
    return trial if (trial := row.trials.get(index)) and trial.scores else None


def build_trial_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Returns the finished trials of `rows`."""
    records = [
        (row.number, row.method, trial.run_name, trial.key, *index, *trial.scores, list(trial.support_ids))
        for row in rows
        for index, trial in row.trials.items()
        if trial.scores
    ]
    columns = ["row", "method", "run", "key", *TrialIndex._fields, *SCORE_COLUMNS, "support_ids"]
    return pd.DataFrame(records, columns=columns).astype({"fold": "Int64", "shot": "Int64"})


def summarize_rows(rows: Sequence[Row], trials: pd.DataFrame) -> pd.DataFrame:
    """Returns the columns of summary.parquet for each row and shot.

    A cell is complete only if each of its seeds has all the row's folds.
    """
    planned = pd.DataFrame(
        [
            (row.number, *index)
            for row in rows
            for shot, seeds in row.seeds_by_shot.items()
            for index in _list_cell_indices(row, shot, seeds)
        ],
        columns=["row", *TrialIndex._fields],
    ).astype({"fold": "Int64", "shot": "Int64"})
    # Rows may share a score key, so the position in `planned` is the key, and the row number is the method.
    planned["key"] = planned.index
    finished = planned.merge(trials.drop(columns="key"), on=["row", *TrialIndex._fields])
    constants = dict.fromkeys(("dataset", "recipe", "protocol", "lam", "tau", "axes", "step"), 0)
    summary = summarize_trials(
        planned.assign(method=planned["row"], is_last_step=True, **constants), finished
    )
    return summary.drop(columns=list(constants)).rename(columns={"method": "row"})


def list_incomparabilities(row: Row, baseline: Row) -> list[str]:
    """Returns the reasons why the scores of `row` do not measure the same thing as those of `baseline`."""
    values, baseline_values = row.settings, baseline.settings

    def has_other_value(key: str) -> bool:
        return key in values and key in baseline_values and values[key] != baseline_values[key]

    has_other_images, has_other_split = has_other_value(VALIDATION_IMAGES), has_other_value(CLASS_SPLIT)
    is_other_dataset = has_other_value("dataset") and (has_other_images or has_other_split)
    has_other_size = get_scoring_size(values) != get_scoring_size(baseline_values)
    reasons = {
        "other data set": is_other_dataset,
        "other protocol": has_other_value("protocol"),
        "other validation images": has_other_images and not is_other_dataset,
        "other scoring size": has_other_size and not has_other_value("protocol"),
        "other class split": has_other_split and not is_other_dataset,
        "other folds": row.folds != baseline.folds,
    }
    return [reason for reason, applies in reasons.items() if applies]


def pair_with_baseline(row: Row, baseline: Row, shot: int | None, metrics: Sequence[str]) -> PairedDifference:
    """Returns the differences at `shot`, over the seeds that both rows have."""
    if reasons := list_incomparabilities(row, baseline):
        return PairedDifference({}, unpaired_reason=reasons[0])
    if shot not in baseline.seeds_by_shot:
        return PairedDifference({}, unpaired_reason="other shots")
    if not (seeds := sorted({*row.seeds_by_shot[shot]} & {*baseline.seeds_by_shot[shot]})):
        return PairedDifference({}, unpaired_reason="other seeds")
    frames = []
    for each in (row, baseline):
        records = []
        for index in _list_cell_indices(each, shot, seeds):
            if not (trial := _get_finished_trial(each, index)):
                return PairedDifference({}, unpaired_reason="incomplete")
            records.append((*index, *(trial.scores or ()), trial.support_ids))
        frames.append(pd.DataFrame(records, columns=[*TrialIndex._fields, *SCORE_COLUMNS, "support_ids"]))
    if frames[0]["support_ids"].tolist() != frames[1]["support_ids"].tolist():
        return PairedDifference({}, unpaired_reason="other supports")
    cells = compute_paired_difference(frames[0], frames[1], metrics)
    return PairedDifference(dict(zip(metrics, cells, strict=True)), len(seeds))
