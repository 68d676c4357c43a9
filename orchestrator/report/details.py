"""Builds the detail tables: folds, classes, the one-way task and checkpoint selection."""

from collections import defaultdict

import numpy as np

from orchestrator.evaluation.metrics import average_classes, compute_harmonic_mean
from orchestrator.report.frames import Results
from orchestrator.report.notes import HARMONIC_MEAN_NOTE, describe_metric
from orchestrator.report.summary import (
    BEST_ON_VAL_COLUMNS,
    HARMONIC_OF_MEANS_COLUMN,
    MIOU_COLUMNS,
    ONE_WAY_COLUMN,
)
from orchestrator.report.table import Cell, Column, Table, build_number_cell, build_number_columns
from orchestrator.report.variants import FEW_SHOT_METRICS, SummaryIndex, list_cell_keys

_MAX_CLASS_TABLE_VARIANTS = 10


def build_fold_tables(results: Results) -> list[Table]:
    summary, trials = SummaryIndex(results), results.trials
    trials = trials[trials["is_last_step"] & trials["fold"].notna()]
    if trials.empty:
        return []
    folds = sorted(results.planned["fold"].dropna().unique())
    seed_count, metrics = results.planned["seed"].nunique(), summary.few_shot_metrics
    cell_keys = list_cell_keys(trials)
    cell_indices = {cell: index for index, cell in enumerate(dict.fromkeys(cell_keys))}
    groups = trials.assign(**{HARMONIC_OF_MEANS_COLUMN: trials["harmonic_miou"]}).groupby(
        [np.array([cell_indices[cell] for cell in cell_keys]), "fold"]
    )[list(metrics)]
    means, stds = groups.mean(), groups.std()
    if results.is_incremental:
        means[HARMONIC_OF_MEANS_COLUMN] = compute_harmonic_mean(means.base_miou, means.novel_miou)
    statistics = zip(groups.size(), means.to_numpy().tolist(), stds.to_numpy().tolist(), strict=True)
    by_cell_and_fold = dict(zip(means.index, statistics, strict=True))

    rows = []
    for (variant, shot), cell_index in cell_indices.items():
        row: list[Cell] = [summary.format_label(variant), str(shot)]
        for fold in folds:
            count, fold_means, fold_stds = by_cell_and_fold.get((cell_index, fold), (0, [], []))
            if count < seed_count:
                row += [f"incomplete ({count}/{seed_count})"] * len(metrics)
            else:
                row += map(build_number_cell, fold_means, fold_stds, strict=True)
        rows.append(row)
    columns = [Column("Method"), Column("Shots")]
    for fold in folds:
        columns += build_number_columns(f"Fold {fold}", list(metrics.values()))
    notes = ["Mean ± standard deviation over seeds." if seed_count > 1 else "One seed."]
    notes += [f"After the last step. {HARMONIC_MEAN_NOTE}"] * results.is_incremental
    return [Table("folds", f"Each fold {describe_metric(results)}", columns, rows, notes)]


def build_class_tables(results: Results) -> list[Table]:
    summary, names, tables = SummaryIndex(results), results.run["dataset"]["classes"], []
    trials, class_count = results.trials[results.trials["is_last_step"]], len(results.scored_classes)
    trial_indices = defaultdict(list)
    for trial_index, cell in zip(trials.index, list_cell_keys(trials), strict=True):
        trial_indices[cell].append(trial_index)
    iou, accuracy, is_novel = (
        results.classes[name].to_numpy().reshape(-1, class_count) for name in ("iou", "accuracy", "novel")
    )
    for shot in [*summary.list_shots(summary.variants), None]:
        complete = [variant for variant in summary.variants if summary.is_complete(variant, shot)]
        if not (shown := summary.limit_variants(complete, _MAX_CLASS_TABLE_VARIANTS)):
            continue
        columns, means = [Column("Class")], []
        for variant in shown:
            indices = trial_indices[variant, shot]
            novel = is_novel[indices]
            selections = (
                {"as base": (iou, ~novel), "as novel": (iou, novel)}
                if shot
                else {"IoU": (iou, ~novel), "Acc": (accuracy, ~novel)}
            )
            columns += build_number_columns(summary.format_label(variant), list(selections))
            means += [average_classes(values[indices].T, mask.T) for values, mask in selections.values()]
        rows: list[list[Cell]] = [
            [names[class_id], *map(build_number_cell, class_means)]
            for class_id, class_means in zip(results.scored_classes, np.transpose(means), strict=True)
        ]
        notes = [f"The mean over trials{', after the last step' * bool(results.is_incremental and shot)}."]
        if len(shown) < len(complete):
            notes.append(f"{len(complete) - len(shown)} more rows of the main tables are in classes.parquet.")
        name, title = (
            (f"classes-{shot}shot", f"{shot}-shot (IoU, %)")
            if shot
            else ("classes", "fully supervised (IoU and accuracy, %)")
        )
        tables.append(Table(name, f"Each class, {title}", columns, rows, notes))
    return tables


def build_one_way_tables(results: Results) -> list[Table]:
    if ONE_WAY_COLUMN not in results.summary:
        return []
    summary = SummaryIndex(results)
    variants = summary.select_variants(
        results.trials.dropna(subset=ONE_WAY_COLUMN)["method"].unique().tolist()
    )
    shots = summary.list_shots(variants)
    columns = [Column("Method"), *build_number_columns("", [f"{shot}-shot" for shot in shots])]
    rows = [
        [summary.format_label(v), *(summary.format_scores(v, shot, [ONE_WAY_COLUMN])[0] for shot in shots)]
        for v in variants
    ]
    title = f"The episodic methods on their own task {describe_metric(results, 'foreground mIoU')}"
    note = "Each novel class is sought only in the images that show it."
    return [Table("one-way", title, columns, rows, [note])]


def build_best_on_validation_tables(results: Results) -> list[Table]:
    if BEST_ON_VAL_COLUMNS[0] not in results.summary:
        return []
    summary, names = SummaryIndex(results), list(FEW_SHOT_METRICS.values())
    columns = [Column("Method"), Column("Shots")]
    columns += build_number_columns("Last step", names) + build_number_columns(
        "Selected on validation", names
    )
    rows = [
        [
            summary.format_label(variant),
            str(shot),
            *summary.format_scores(variant, shot, [*MIOU_COLUMNS, *BEST_ON_VAL_COLUMNS]),
        ]
        for variant in summary.variants
        for shot in summary.list_shots([variant])
    ]
    title = f"The last step, and the best snapshot on validation {describe_metric(results)}"
    note = (
        "Selected on validation: each trial's snapshot with the best Total on the scored images, "
        "as POP's release reports. It is optimistic; compare methods by their last step."
    )
    return [Table("best-on-validation", title, columns, rows, [note])]
