"""Builds the table that compares published scores with measured scores."""

import json
from importlib import resources
from typing import Any

import yaml

from orchestrator.report.frames import Results
from orchestrator.report.notes import has_supplied_base_models
from orchestrator.report.table import (
    BLANK,
    Cell,
    Column,
    Number,
    Table,
    build_number_cell,
    build_number_columns,
)
from orchestrator.report.variants import FEW_SHOT_METRICS, SUPERVISED_METRICS, SummaryIndex, Variant


def read_published_sources() -> list[dict[str, Any]]:
    return yaml.safe_load((resources.files("orchestrator.report") / "published.yaml").read_bytes())


def build_published_tables(results: Results) -> list[Table]:
    # A custom dataset may have the name of a benchmark. No source scores a subset of the classes.
    if results.run["dataset"]["own"] or results.run["dataset"].get("scored_classes"):
        return []
    summary, dataset = SummaryIndex(results), results.run["dataset"]["name"]
    few_shot = bool(results.run["dataset"]["folds"])
    metrics = FEW_SHOT_METRICS if few_shot else SUPERVISED_METRICS
    shots = summary.list_shots_or_none(summary.variants)
    measured_rows: list[list[Cell]] = []
    published_only_rows: list[list[Cell]] = []
    notes = ["Published figures are their authors', not measured here. Ours are means over seeds."]
    for source in read_published_sources():
        if dataset not in source or source.get("protocol", "pop") != results.run["protocol"]:
            continue
        notes.append(f"{source['short']}: {source['source']}")
        for method, scores in source[dataset].items():
            if method not in results.methods:
                continue
            label = results.methods[method].label.rstrip("*")
            for shot in (shot for shot in shots if shot in scores):
                published_cells: list[Cell] = [
                    *[str(shot)] * few_shot,
                    source["short"],
                    *map(Number, scores[shot]),
                ]
                variants = [
                    variant for variant in summary.select_variants([method]) if summary.get_row(variant, shot)
                ]
                # From a grid, select the published lambda, and then the values of the recipe.
                variants = sorted(
                    variants,
                    key=lambda variant: (
                        not _uses_published_lambda(results, variant, source),
                        summary.count_recipe_departures(variant),
                    ),
                )[:1]
                for variant in variants:
                    measured = summary.format_scores(variant, shot, list(metrics))
                    reason = _describe_incomparability(results, summary, variant, shot, source)
                    differences = [
                        build_number_cell(cell.value - value, signed=True)
                        if isinstance(cell, Number) and not reason
                        else BLANK
                        for cell, value in zip(measured, scores[shot], strict=True)
                    ]
                    means = [Number(cell.value) if isinstance(cell, Number) else cell for cell in measured]
                    measured_rows.append(
                        [
                            summary.format_label(variant),
                            *published_cells,
                            *means,
                            *differences,
                            reason or BLANK,
                        ]
                    )
                if not variants:
                    published_only_rows.append(
                        [label, *published_cells, *[BLANK] * (2 * len(metrics)), "not in this sweep"]
                    )
                notes += [
                    f"Erratum: the Base and Novel of {label} at {shot} shot(s) make a Total of "
                    f"{erratum['total']}, not the printed {scores[shot][-1]}."
                    for erratum in source.get("errata", ())
                    if (erratum["dataset"], erratum["method"], erratum["shot"]) == (dataset, method, shot)
                ]
    columns = [Column("Method"), *[Column("Shots")] * few_shot, Column("Source")]
    for group in ("Published", "Ours", "Ours − published"):
        columns += build_number_columns(group, list(metrics.values()))
    columns.append(Column("Why no difference"))
    rows = measured_rows + published_only_rows
    title = f"Published figures beside ours ({'mIoU' if few_shot else 'mIoU and mAcc'}, %)"
    return [Table("published", title, columns, rows, notes)] if rows else []


def _uses_published_lambda(results: Results, variant: Variant, source: dict[str, Any]) -> bool:
    setting = results.methods[variant.method].lambda_setting
    return setting is None or variant.lam == source["lambdas"].get(setting)


def _has_changed_settings(run: dict[str, Any], variant: Variant) -> bool:
    """`departures` lists a grid axis if any variant changes it, so this checks the variant's own value."""
    axes = json.loads(variant.axes)
    changed_keys = [key for key in run["departures"][variant.method] if key not in axes]
    recipe_values = run.get("recipe_values", {}).get(variant.method, {})
    return bool(changed_keys) or any(
        axes[key] != recipe_values.get(key) for key in axes.keys() - {"precision"}
    )


def _describe_incomparability(
    results: Results, summary: SummaryIndex, variant: Variant, shot: int | None, source: Any
) -> str:
    run = results.run
    difference = source.get("differs", {}).get(variant.method)
    reasons = {
        "not the whole benchmark": not run["dataset"]["benchmark"],
        f"{run['recipe']} recipe, not {source['recipe']}": run["recipe"] != source["recipe"],
        "base model not trained here": has_supplied_base_models(results),
        "settings changed": _has_changed_settings(run, variant)
        or (not difference and not _uses_published_lambda(results, variant, source)),
        "not all folds": summary.get_row(variant, shot).folds < len(run["dataset"]["folds"]),
        "incomplete": not summary.is_complete(variant, shot),
        difference: difference,
    }
    return "; ".join(reason for reason, applies in reasons.items() if applies)
