"""Builds the main result tables in the layouts of the papers."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.config.method_record import MethodRecord, list_table_rows
from orchestrator.config.methods import TABLES, PaperTable
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.report.frames import Results
from orchestrator.report.notes import HARMONIC_MEAN_NOTE, build_averaging_note, describe_metric
from orchestrator.report.table import BLANK, TICK, Cell, Column, Number, Table, build_number_columns
from orchestrator.report.variants import SummaryIndex, Variant


def build_paper_tables(results: Results) -> list[Table]:
    """Returns the comparison table, then the ablation tables.

    Unless the `tables` setting selects them, an ablation table is included if it is the primary table of a
    planned method.
    """
    summary = SummaryIndex(results)
    requested, dataset = results.run["settings"]["tables"], results.run["dataset"]
    primary_tables = {v.method: _find_primary_table(results.methods[v.method]) for v in summary.variants}
    ablations = [name for name, layout in TABLES.items() if layout.factors]
    tables = []

    comparison = "2" if dataset["name"] == "coco" and not dataset["own"] else "1"
    if not requested or comparison in requested:
        variants = summary.select_variants([m for m, name in primary_tables.items() if name not in ablations])
        layout = TABLES[comparison]
        if results.is_incremental:
            layout = replace(layout, title="Incremental few-shot segmentation")
        if few_shot := [variant for variant in variants if summary.is_few_shot(variant)]:
            tables.append(_build_table(results, summary, comparison, layout, few_shot))
        # Fully supervised methods have other metrics and no shots, so they cannot share those columns.
        if supervised := [variant for variant in variants if not summary.is_few_shot(variant)]:
            layout = replace(layout, file=f"{layout.file}-supervised", title="Fully supervised segmentation")
            tables.append(_build_table(results, summary, comparison, layout, supervised))

    for name in ablations:
        variants = summary.select_variants(list_table_rows(name, results.methods))
        if variants and name in (requested or primary_tables.values()):
            tables.append(_build_table(results, summary, name, TABLES[name], variants))
    return tables


def _find_primary_table(method: MethodRecord) -> str | None:
    """Returns the name of the first paper table that contains `method`, or None if none does."""
    return next((name for name in TABLES if name in method.tables), None)


def _build_table(
    results: Results, summary: SummaryIndex, name: str, layout: PaperTable, variants: Sequence[Variant]
) -> Table:
    few_shot = summary.is_few_shot(variants[0])
    metrics = summary.get_metrics(few_shot=few_shot)
    shots = summary.list_shots_or_none(variants)
    settings = results.run["settings"]
    if layout.factors and few_shot and not settings["shots"] and not settings["methods"]:
        shots = layout.shots
    records = {variant.method: results.methods[variant.method] for variant in variants}
    ticks = {method: tuple(record.tables.get(name, ())) for method, record in records.items()}
    # An ablation table needs labels only if the ticks do not identify each method.
    show_labels = not layout.factors or len(set(ticks.values())) < len(ticks)
    show_values = not show_labels and any(map(summary.format_values, variants))

    def build_row(variant: Variant) -> list[Cell]:
        return [
            *[summary.format_label(variant)] * show_labels,
            *(TICK if enabled else BLANK for enabled in ticks[variant.method]),
            *[summary.format_values(variant) or BLANK] * show_values,
            *(cell for shot in shots for cell in summary.format_scores(variant, shot, list(metrics))),
        ]

    columns = list(map(Column, [*["Method"] * show_labels, *layout.factors, *["Values"] * show_values]))
    for shot in shots:
        columns += build_number_columns(f"{shot}-shot" if shot else "", list(metrics.values()))
    notes = [build_averaging_note(results, few_shot=few_shot)]
    if few_shot and results.run["protocol"] == "pop" and results.run["dataset"]["has_background"]:
        notes.append(PROTOCOLS["pop"].note)  # `build_caveat` includes the note of any other protocol.
    if few_shot and results.is_incremental:
        notes.append(f"After the last step. {HARMONIC_MEAN_NOTE}")
    notes += dict.fromkeys(record.note for record in records.values() if record.note)
    prefix = "Table 1 of the fixed-prototype paper" if layout.factors and not few_shot else f"Table {name}"
    metric_text = describe_metric(results, "mIoU" if few_shot else "mIoU and mAcc")
    title = f"{prefix}: {layout.title} on {results.run['dataset']['title']} {metric_text}"
    return Table(layout.file, title, columns, mark_best_cells(list(map(build_row, variants))), notes)


def mark_best_cells(rows: list[list[Cell]]) -> list[list[Cell]]:
    """Marks each column's highest value, and every value that equals it at the displayed precision."""
    for column_index, column in enumerate(zip(*rows, strict=True)):
        numbers = {row: cell for row, cell in enumerate(column) if isinstance(cell, Number)}
        if len(numbers) > 1:
            best_text = max(numbers.values(), key=lambda number: number.value).value_text
            for row, number in numbers.items():
                if number.value_text == best_text:
                    rows[row][column_index] = replace(number, best=True)
    return rows
