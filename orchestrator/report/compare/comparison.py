"""A comparison's rows, baselines and statistics, from which its tables and Parquet files are built."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.errors import InputError
from orchestrator.report.compare.baseline import filter_baseline_rows, select_default_baseline
from orchestrator.report.compare.rows import Row, list_differing_keys, pool_groups
from orchestrator.report.compare.sources import Source
from orchestrator.report.compare.statistics import (
    PairedDifference,
    build_trial_frame,
    pair_with_baseline,
    summarize_rows,
)
from orchestrator.report.variants import FEW_SHOT_METRICS, INCREMENTAL_METRICS, SUPERVISED_METRICS


@dataclass(frozen=True)
class Section:
    """The few-shot rows or the fully supervised rows, which have different metrics."""

    rows: list[Row]
    baseline: Row
    metrics: dict[str, str]
    """The header of each metric."""
    differences: dict[tuple[int, int | None], PairedDifference]
    """By row number and shot, for every row but the baseline."""

    def list_cells(self) -> list[tuple[Row, int | None]]:
        return [(row, shot) for row in self.rows for shot in row.seeds_by_shot]


@dataclass(frozen=True)
class Comparison:
    sources: Sequence[Source]
    rows: list[Row]
    sections: list[Section]
    differing_keys: list[str]
    trials: pd.DataFrame
    summary: pd.DataFrame


def _select_metrics(rows: Sequence[Row]) -> dict[str, str]:
    if not rows[0].is_few_shot:
        return SUPERVISED_METRICS
    is_incremental = {PROTOCOLS[row.settings["protocol"]].incremental for row in rows}
    return (FEW_SHOT_METRICS if False in is_incremental else {}) | (
        INCREMENTAL_METRICS if True in is_incremental else {}
    )


def _build_section(rows: list[Row], requested_rows: set[Row]) -> Section:
    baseline = select_default_baseline([row for row in rows if row in requested_rows] or rows)
    metrics = _select_metrics(rows)
    differences = {
        (row.number, shot): pair_with_baseline(row, baseline, shot, list(metrics))
        for row in rows
        if row is not baseline
        for shot in row.seeds_by_shot
    }
    return Section(rows, baseline, metrics, differences)


def build_comparison(sources: Sequence[Source], baseline: str | None) -> Comparison:
    rows = pool_groups([group for source in sources for group in source.groups])
    trials = build_trial_frame(rows)
    if trials.empty:
        raise InputError("None of the run directories has a finished trial. Run or resume their sweeps.")
    requested_rows = set(filter_baseline_rows(rows, sources, baseline) if baseline is not None else ())
    rows_by_kind = ([row for row in rows if row.is_few_shot == few_shot] for few_shot in (True, False))
    sections = [_build_section(members, requested_rows) for members in rows_by_kind if members]
    return Comparison(
        sources, rows, sections, list_differing_keys(rows), trials, summarize_rows(rows, trials)
    )
