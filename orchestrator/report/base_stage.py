"""Builds the table of the base models' scores, before any update."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.evaluation import metrics
from orchestrator.report.frames import Results, read_scores
from orchestrator.report.table import Cell, Column, Table, build_number_cell, build_number_columns
from orchestrator.report.variants import CellKey, SummaryIndex, list_cell_keys

_MAX_NAMED_METHODS = 3
_AS_ERRORS, _AS_BACKGROUND, _IGNORED = (
    "Novel pixels as errors",
    "Novel pixels as background",
    "Novel pixels ignored",
)
_NOTES = {
    _AS_ERRORS: "As errors: the Base of the other tables, before the update (base_miou_before). "
    "A novel pixel is a false positive of whichever class is predicted.",
    _AS_BACKGROUND: "As background: the mean over the base classes and the background that POP's release "
    "logs during base training. The release scores resized labels and keeps its best epoch.",
    _IGNORED: "Step 0 (base_miou_before). Pixels of classes that have not arrived are not scored.",
}


class BaseModelGroup(NamedTuple):
    """The base models, one for each fold, that one or more cells share."""

    label: str
    base_keys: dict[int, str]
    score_keys: dict[int, str]


def group_base_models(results: Results, summary: SummaryIndex) -> list[BaseModelGroup]:
    planned = results.planned[results.planned["fold"].notna()]
    keys_by_cell: dict[CellKey, dict[int, tuple[str, str]]] = defaultdict(dict)
    for cell, trial in zip(list_cell_keys(planned), planned.itertuples(), strict=True):
        keys_by_cell[cell][trial.fold] = trial.base_key, trial.base_score_key
    cells_by_keys = defaultdict(list)
    for cell, keys in keys_by_cell.items():
        cells_by_keys[tuple(keys.items())].append(cell)
    return [
        BaseModelGroup(
            _format_group_label(summary, cells),
            {fold: base_key for fold, (base_key, _) in keys},
            {fold: score_key for fold, (_, score_key) in keys},
        )
        for keys, cells in cells_by_keys.items()
    ]


def _format_group_label(summary: SummaryIndex, cells: Sequence[CellKey]) -> str:
    """Names the methods of `cells`, with the values and shots that distinguish them from other cells."""
    variants = list(dict.fromkeys(variant for variant, _ in cells))
    labels = list(dict.fromkeys(summary.methods[variant.method].label for variant in variants))
    if len(labels) > _MAX_NAMED_METHODS:
        labels[_MAX_NAMED_METHODS - 1 :] = [f"{len(labels) - _MAX_NAMED_METHODS + 1} more"]
    value_texts = defaultdict(set)
    for variant in variants:
        values = summary.get_values(variant)
        for key in summary.varying_keys[variant.method]:
            value_texts[key].add(summary.formatter.format_value(key, values.get(key)))
    details = [f"{key}={texts.pop()}" for key, texts in value_texts.items() if len(texts) == 1]
    if (shots := sorted({shot for _, shot in cells if shot})) != summary.list_shots(variants):
        details += [f"{shot}-shot" for shot in shots]
    return " / ".join(labels) + f" ({', '.join(details)})" * bool(details)


def build_base_stage_tables(results: Results) -> list[Table]:
    groups = group_base_models(results, SummaryIndex(results))
    finished_keys = results.run_directory.list_finished_keys("scores")
    fold_by_key = {
        key: fold for group in groups for fold, key in group.score_keys.items() if key in finished_keys
    }
    if not fold_by_key:
        return []
    stored = read_scores(results.run_directory, list(fold_by_key))
    scores = {
        key: _score_base_model(results, confusions[-1], fold)
        for (key, fold), (_, confusions, _) in zip(fold_by_key.items(), stored, strict=True)
    }
    definitions, folds = list(next(iter(scores.values()))), sorted(groups[0].score_keys)
    has_mean = len(folds) > 1
    rows = []
    for group in groups:
        row: list[Cell] = [group.label]
        for definition in definitions:
            values = [scores.get(group.score_keys[fold], {}).get(definition, math.nan) for fold in folds]
            row += map(build_number_cell, [*values, *[float(np.mean(values))] * has_mean])
        rows.append(row)
    columns = [Column("Base model of")]
    for definition in definitions:
        columns += build_number_columns(
            definition, [*(f"Fold {fold}" for fold in folds), *["Mean"] * has_mean]
        )
    title = "The base models before any update (Base mIoU, %)"
    return [Table("base-stage", title, columns, rows, [_NOTES[definition] for definition in definitions])]


def _score_base_model(results: Results, confusion: np.ndarray, fold: int) -> dict[str, float]:
    """Returns the Base mIoU of `confusion` under each treatment of novel pixels that the run allows."""
    dataset = results.run["dataset"]
    is_novel = np.isin(np.arange(len(confusion)), dataset["folds"][fold])

    def compute_base_miou(matrix: np.ndarray, protocol_name: str) -> float:
        counts, protocol = metrics.count_class_pixels(matrix[None]), PROTOCOLS[protocol_name]
        scores = metrics.summarize_scores(counts, is_novel[None], protocol, dataset["has_background"])
        return float(scores["base_miou"][0])

    base_miou = compute_base_miou(confusion, results.run["protocol"])
    if results.is_incremental:  # The novel rows of `confusion` are zero.
        return {_IGNORED: base_miou}
    if not dataset["has_background"]:
        return {_AS_ERRORS: base_miou}
    relabelled = np.where(is_novel[:, None], 0, confusion)
    relabelled[0] += confusion[is_novel].sum(0)
    return {_AS_ERRORS: base_miou, _AS_BACKGROUND: compute_base_miou(relabelled, "pop")}
