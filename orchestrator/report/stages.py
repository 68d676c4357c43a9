"""The loss curves and the time of each stage: base training, update and evaluation."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orchestrator.report.frames import Results
from orchestrator.report.stored_settings import read_manifests
from orchestrator.report.summary import CELL_COLUMNS
from orchestrator.report.table import BLANK, Cell, Column, Table, build_number_cell, build_number_columns
from orchestrator.report.variants import SummaryIndex, list_cell_keys

_STAGE_NAMES = {"base": "Base training", "update": "Update", "evaluation": "Evaluation"}
_TIME_DTYPES = {
    "stage": "str",
    "key": "str",
    "parent_key": "str",
    "seconds": "float64",
    "commit": "str",
    "hardware": "str",
}


class StageRecords(NamedTuple):
    times: pd.DataFrame
    """A row for each finished job."""
    curves: pd.DataFrame
    """A row for each job, loss term and recorded iteration."""


class _Curve(NamedTuple):
    stage: str
    key: str
    term: str
    iterations: np.ndarray
    values: np.ndarray


def load_stage_records(results: Results) -> StageRecords:
    times, curves = [], []
    for stage, key, manifest in _read_manifests(results):
        job, points = manifest["job"], manifest.get("curve", [])
        seconds = manifest.get("evaluation_seconds" if stage == "evaluation" else "seconds")
        parent_key = job.get("parent") or job.get("previous")
        seconds = None if job.get("imported_sha256") else seconds
        times.append((stage, key, parent_key, seconds, manifest.get("commit"), manifest.get("hardware")))
        iterations = np.array([point["step"] for point in points], np.int32)
        for term in (term for point in points[:1] for term in point if term != "step"):
            curves.append(
                _Curve(stage, key, term, iterations, np.array([p.get(term) for p in points], float))
            )
    trials = results.trials.drop_duplicates("key")
    evaluations = trials[["key", "commit", "hardware"]].assign(
        stage="evaluation", seconds=trials["evaluation_seconds"]
    )
    frames = [
        pd.DataFrame(times, columns=list(_TIME_DTYPES)),
        evaluations.reindex(columns=list(_TIME_DTYPES)),
    ]
    return StageRecords(
        pd.concat([frame.astype(_TIME_DTYPES) for frame in frames], ignore_index=True), _join_curves(curves)
    )


def _read_manifests(results: Results) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields (stage, key, manifest) for the finished jobs, except the evaluations in `results.trials`."""
    run_directory, planned = results.run_directory, results.planned
    keys = list(planned["base_key"].unique())
    seen = set(keys)
    while keys:
        manifests, keys = read_manifests(run_directory, "base", keys), []
        for key, manifest in manifests:
            yield "base", key, manifest
            if (parent := manifest["job"]["parent"]) and parent not in seen:
                seen.add(parent)
                keys.append(parent)
    for stage, kind, column in (
        ("update", "updates", results.trials["update_key"].dropna()),
        ("evaluation", "scores", planned.loc[planned["shot"].notna(), "base_score_key"]),
    ):
        yield from ((stage, *item) for item in read_manifests(run_directory, kind, list(column.unique())))


def _join_curves(curves: Sequence[_Curve]) -> pd.DataFrame:
    """Uses categorical columns, because 10,000 updates record about 3 million values."""
    curve_indices = np.repeat(np.arange(len(curves), dtype=np.int32), [len(curve.values) for curve in curves])
    labels = {
        name: pd.Categorical(pd.array([getattr(curve, name) for curve in curves], "str"))[curve_indices]
        for name in ("stage", "key", "term")
    }
    iterations = np.concatenate([np.empty(0, np.int32), *(curve.iterations for curve in curves)])
    values = np.concatenate([np.empty(0), *(curve.values for curve in curves)])
    return pd.DataFrame(labels | {"iteration": iterations, "value": values}, copy=False)


def build_time_tables(results: Results, times: pd.DataFrame) -> list[Table]:
    if results.trials.empty:
        return []
    summary, trials = SummaryIndex(results), results.trials
    base_jobs = {job.key: job for job in times[times["stage"] == "base"].itertuples()}

    def sum_base_seconds(key: str) -> float:
        if not (job := base_jobs.get(key)):
            return math.nan
        return job.seconds + (0 if pd.isna(job.parent_key) else sum_base_seconds(job.parent_key))

    seconds = trials.assign(
        base=trials["base_key"].map(sum_base_seconds).where(trials["is_last_step"], 0),
        update=trials["seconds"].where(trials["update_key"].notna()),
        evaluation=trials["evaluation_seconds"],
        trial_count=trials["is_last_step"].astype(int),
    )
    totals = seconds.groupby(CELL_COLUMNS, dropna=False, sort=False)[[*_STAGE_NAMES, "trial_count"]].sum(
        skipna=False
    )
    totals = totals.reset_index()
    rows: list[list[Cell]] = [
        [
            summary.format_label(variant),
            str(shot or BLANK),
            *(build_number_cell(getattr(total, stage) / total.trial_count) for stage in _STAGE_NAMES),
        ]
        for (variant, shot), total in zip(list_cell_keys(totals), totals.itertuples(), strict=True)
        if total.trial_count and summary.is_complete(variant, shot)
    ]
    columns = [Column("Method"), Column("Shots"), *build_number_columns("", list(_STAGE_NAMES.values()))]
    title = "The time of each stage (seconds per trial)"
    return [Table("times", title, columns, rows, _describe_times(results, times))] if rows else []


def _describe_times(results: Results, times: pd.DataFrame) -> list[str]:
    totals = times.dropna(subset="seconds").groupby("stage")["seconds"].agg(["sum", "count"])
    total_texts = [
        f"{name.lower()} {totals['sum'][stage]:,.1f} s in {totals['count'][stage]:,} job(s)"
        for stage, name in _STAGE_NAMES.items()
        if stage in totals.index
    ]
    notes = [
        f"Mean wall time{', summed over the steps' * results.is_incremental}. Trials share base models, and "
        "an evaluation's time is its share of one pass. Jobs that run concurrently overlap.",
        f"With each job counted once: {'; '.join(total_texts)}.",
    ]
    if hardware := list(times["hardware"].dropna().unique()):
        notes.append(f"Hardware: {'; '.join(hardware)}.")
    return notes
