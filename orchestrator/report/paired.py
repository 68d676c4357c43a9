"""Paired differences: between trials of equal fold, seed and supports, which cancels most noise."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from orchestrator.config.method_record import list_table_rows
from orchestrator.config.methods import TABLES
from orchestrator.errors import build_unknown_name_error
from orchestrator.evaluation.metrics import compute_harmonic_mean
from orchestrator.report.frames import Results
from orchestrator.report.summary import CELL_COLUMNS, HARMONIC_OF_MEANS_COLUMN, MIOU_COLUMNS
from orchestrator.report.table import BLANK, Cell, Column, Table, build_number_cell, build_number_columns
from orchestrator.report.variants import SummaryIndex, Variant, group_by_cell

_PAIRED_COLUMNS = [*CELL_COLUMNS, "is_last_step", "fold", "seed", "support_ids", *MIOU_COLUMNS, "macc"]


def build_paired_tables(results: Results, baseline: str | None = None) -> list[Table]:
    """`baseline` names the reference method, and overrides the run's `baseline` setting."""
    summary, tables = SummaryIndex(results), []
    baseline = baseline or results.run["settings"].get("baseline")
    if baseline and not summary.select_variants([baseline]):
        raise build_unknown_name_error("baseline", baseline, list(results.planned["method"].unique()))
    groups = group_by_cell(results.trials[_PAIRED_COLUMNS])
    for few_shot, name in ((True, "paired"), (False, "paired-supervised")):
        variants = [variant for variant in summary.variants if summary.is_few_shot(variant) == few_shot]
        shots, metrics = summary.list_shots_or_none(variants), summary.get_metrics(few_shot=few_shot)
        rows = []
        for variant, reference in _list_comparison_pairs(summary, variants, baseline):
            row: list[Cell] = [f"{summary.format_label(variant)} − {summary.format_label(reference)}"]
            for shot in shots:
                if summary.is_complete(variant, shot) and summary.is_complete(reference, shot):
                    row += compute_paired_difference(
                        groups[variant, shot], groups[reference, shot], list(metrics)
                    )
                else:
                    both_planned = summary.get_row(variant, shot) and summary.get_row(reference, shot)
                    row += ["incomplete" if both_planned else BLANK] * len(metrics)
            rows.append(row)
        columns = [Column("Difference")]
        for shot in shots:
            columns += build_number_columns(f"{shot}-shot" if shot else "", list(metrics.values()))
        title, notes = _describe_paired_table(results, few_shot=few_shot)
        if rows:
            tables.append(Table(name, title, columns, rows, notes, spread_name="ci95"))
    return tables


def _describe_paired_table(results: Results, *, few_shot: bool) -> tuple[str, list[str]]:
    """Returns the title and the notes."""
    subject = "on the same supports (mIoU" if few_shot else "at the same seeds (mIoU and mAcc"
    if results.planned["seed"].nunique() == 1:
        return f"Differences {subject}, % points)", ["One seed gives no confidence interval."]
    note = "The 95% confidence interval (CI) of the mean difference is from Student's t over seeds."
    if few_shot:
        note += " Seeds change the supports and the update, not the base model."
    return f"Differences {subject}, % points; mean ± 95% CI)", [note]


def _list_comparison_pairs(
    summary: SummaryIndex, variants: list[Variant], baseline: str | None
) -> list[tuple[Variant, Variant]]:
    """Returns (variant, reference) pairs. A reference is a method at the values of the recipe.

    Unless `baseline` is among `variants`, the reference method has the lowest `priority`, and the ablation
    steps come first. An ablation step enables exactly one factor.
    """
    references, methods = summary.select_reference_variants(variants), summary.methods
    if baseline in references:
        return [(variant, references[baseline]) for variant in variants if variant != references[baseline]]
    if not variants:
        return []
    steps: list[tuple[Variant, Variant]] = []
    for table_name in TABLES:
        rows = [method for method in list_table_rows(table_name, methods) if method in references]
        ticks = {references[method]: methods[method].tables[table_name] for method in rows}
        steps += [
            (variant, ablated)
            for variant in ticks
            for ablated in ticks
            if [a for a, b in zip(ticks[variant], ticks[ablated], strict=True) if a != b] == [True]
        ]
    reference = references[min(references, key=lambda method: methods[method].priority)]
    remaining = [(v, reference) for v in variants if v != reference and (reference, v) not in steps]
    return list(dict.fromkeys(steps + remaining))


@cache
def compute_t_critical_value(degrees_of_freedom: int) -> float:
    """Returns the 0.975 quantile of Student's t, or NaN if `degrees_of_freedom` is 0.

    With t = sqrt(n) tan(angle), the density of the angle is proportional to cos(angle)^(n - 1). Integrating
    it takes a millisecond, whereas importing scipy.special takes 0.3 s.
    """
    if degrees_of_freedom < 1:
        return math.nan
    angles = np.linspace(0, math.pi / 2, 20_001)
    cumulative = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(0.95 * cumulative[-1], cumulative, angles[1:]))


def compute_paired_difference(
    trials: pd.DataFrame, reference_trials: pd.DataFrame, metrics: Sequence[str]
) -> list[Cell]:
    """Returns each metric's mean difference, with half its 95% confidence interval over seeds.

    The rows of both frames may be in any order, but must have the same seeds, folds and supports.
    """
    if _list_draws(trials) != _list_draws(reference_trials):
        return ["other supports"] * len(metrics)
    cells = []
    for metric in metrics:
        (mean, by_seed), (reference_mean, reference_by_seed) = (
            _average_over_folds(frame, metric) for frame in (trials, reference_trials)
        )
        seed_count = len(by_seed)
        std = np.std(by_seed - reference_by_seed, ddof=1) if seed_count > 1 else math.nan
        half_width = std * compute_t_critical_value(seed_count - 1) / math.sqrt(seed_count)
        cells.append(build_number_cell(mean - reference_mean, float(half_width), signed=True))
    return cells


def _list_draws(trials: pd.DataFrame) -> list[tuple[int, str, tuple[str, ...]]]:
    folds = map(str, trials["fold"])  # A fully supervised trial's fold is NA, which has no order.
    return sorted(zip(trials["seed"], folds, map(tuple, trials["support_ids"]), strict=True))


def _average_over_folds(trials: pd.DataFrame, metric: str) -> tuple[float, np.ndarray]:
    """Returns the value of `metric` in summary.parquet, and its value for each seed in ascending order."""
    if metric == HARMONIC_OF_MEANS_COLUMN:
        base, novel = (_average_over_folds(trials, name)[1] for name in ("base_miou", "novel_miou"))
        return float(compute_harmonic_mean(base.mean(), novel.mean())), compute_harmonic_mean(base, novel)
    _, seed_indices, fold_counts = np.unique(
        trials["seed"].to_numpy(), return_inverse=True, return_counts=True
    )
    by_seed = np.bincount(seed_indices, trials[metric].to_numpy()) / fold_counts
    return float(by_seed.mean()), by_seed
