"""Builds the tables of a comparison: scores, paired differences and the settings that differ."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestrator.report.axes import ValueFormatter, format_exact_value
from orchestrator.report.compare.comparison import Comparison, Section
from orchestrator.report.compare.rows import Row
from orchestrator.report.compare.statistics import list_incomparabilities
from orchestrator.report.notes import HARMONIC_MEAN_NOTE, STD_NOTATION
from orchestrator.report.paper_tables import mark_best_cells
from orchestrator.report.summary import HARMONIC_OF_MEANS_COLUMN
from orchestrator.report.table import BLANK, Cell, Column, Table, build_number_columns
from orchestrator.report.variants import format_summary_row, get_shot

TABLE_NAME = "comparison"
_MAX_LABEL_SETTINGS, _MAX_LISTED_NAMES = 3, 2


def _abbreviate_list(texts: Sequence[str], max_count: int) -> str:
    return ", ".join(texts[:max_count]) + f" and {len(texts) - max_count} more" * (len(texts) > max_count)


def _format_ranges(numbers: Iterable[int]) -> str:
    """Formats ascending `numbers`, abbreviating each run of three or more: "0, 2-5"."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts)


def _format_counts(counts: Sequence[int]) -> str:
    """Formats a count for each shot, or one count if all are equal."""
    return "/".join(map(str, counts if len(set(counts)) > 1 else counts[:1])) if any(counts) else BLANK


def _label_rows(comparison: Comparison, section: Section) -> dict[Row, list[Cell]]:
    """Returns each row's number, method and settings. Of many settings, those of the baseline are omitted."""
    keys, baseline_values = comparison.differing_keys, section.baseline.settings
    values = {row: {key: row.settings[key] for key in keys if key in row.settings} for row in section.rows}
    formatter, labels = ValueFormatter(values.values()), {}
    for row, row_values in values.items():
        texts = [
            formatter.format_values({key: value})
            for key, value in row_values.items()
            if len(keys) <= _MAX_LABEL_SETTINGS or value != baseline_values.get(key, ...)
        ]
        method = row.first_group.method_record.label + " (baseline)" * (row is section.baseline)
        # LaTeX may print the scores in another block than the reason, but always beside this label.
        method += " (not comparable)" * bool(list_incomparabilities(row, section.baseline))
        cells: list[Cell] = [str(row.number), method, _abbreviate_list(texts, _MAX_LABEL_SETTINGS) or BLANK]
        labels[row] = cells
    return labels


def _list_shots(section: Section) -> list[int | None]:
    return sorted({shot for row in section.rows for shot in row.seeds_by_shot}, key=lambda shot: shot or 0)


def _build_section_table(
    section: Section, suffix: str, title: str, headers: list[str], rows: list[list[Cell]], notes: list[str]
) -> Table:
    """`headers` names the label columns. Those that are blank in every row are omitted."""
    columns = list(map(Column, headers))
    for shot in _list_shots(section):
        columns += build_number_columns(f"{shot}-shot" if shot else "", list(section.metrics.values()))
    kept = [i for i, column in enumerate(columns) if column.numeric or any(row[i] != BLANK for row in rows)]
    return Table(
        TABLE_NAME + suffix + "-supervised" * (not section.baseline.is_few_shot),
        title,
        [columns[index] for index in kept],
        [[row[index] for index in kept] for row in rows],
        notes,
        spread_name="ci95" if suffix else "std",
    )


def _get_metric_name(section: Section) -> str:
    return "mIoU" if section.baseline.is_few_shot else "mIoU and mAcc"


def _build_score_table(comparison: Comparison, section: Section, labels: dict[Row, list[Cell]]) -> Table:
    summary = {(cell.row, get_shot(cell)): cell for cell in comparison.summary.itertuples()}
    shots, metrics = _list_shots(section), list(section.metrics)
    reasons = {row: ", ".join(list_incomparabilities(row, section.baseline)) for row in section.rows}
    cells: dict[Row, list[Cell]] = {
        row: [
            *labels[row],
            _abbreviate_list(list(row.run_names), _MAX_LISTED_NAMES),
            _format_ranges(row.folds) or BLANK,
            _format_counts([len(seeds) for seeds in row.seeds_by_shot.values()]),
            reasons[row] or BLANK,
            *(c for shot in shots for c in format_summary_row(summary.get((row.number, shot)), metrics)),
        ]
        for row in section.rows
    }
    comparable_rows = [row for row in section.rows if not reasons[row]]
    cells |= zip(comparable_rows, mark_best_cells([cells[row] for row in comparable_rows]), strict=True)

    has_spread = any(len(seeds) > 1 for row in section.rows for seeds in row.seeds_by_shot.values())
    notes = ["Each seed's mean over the row's folds."] * section.baseline.is_few_shot
    notes += ["Mean ± standard deviation over seeds."] * has_spread
    if any(len({*map(len, row.seeds_by_shot.values())}) > 1 for row in section.rows):
        notes.append("Seed counts separated by / are those of the row's shots, in order.")
    if HARMONIC_OF_MEANS_COLUMN in metrics:
        notes.append(f"Incremental rows are scored after their last step. {HARMONIC_MEAN_NOTE}")
    if any(reasons.values()):
        notes.append("A row that is marked as not comparable is not scored as the baseline is.")
    notes += dict.fromkeys(filter(None, (row.first_group.method_record.note for row in section.rows)))
    title = f"Comparison of runs ({_get_metric_name(section)}, %{f'; {STD_NOTATION}' * has_spread})"
    headers = ["Row", "Method", "Settings", "Runs", "Folds", "Seeds", "Not comparable"]
    return _build_section_table(section, "", title, headers, list(cells.values()), notes)


def _build_paired_table(section: Section, labels: dict[Row, list[Cell]]) -> Table:
    shots, rows = _list_shots(section), []
    for row in (row for row in section.rows if row is not section.baseline):
        differences = {shot: section.differences[row.number, shot] for shot in row.seeds_by_shot}
        cells = [*labels[row], _format_counts([each.seed_count for each in differences.values()])]
        for difference in map(differences.get, shots):
            cells += [
                difference.cells.get(metric, difference.unpaired_reason) if difference else BLANK
                for metric in section.metrics
            ]
        rows.append(cells)
    has_interval = any(difference.seed_count > 1 for difference in section.differences.values())
    notes = ["Trials are paired only if their folds, shots, seeds, supports and validation images are equal."]
    if has_interval:
        notes.append(
            "The 95% confidence interval (CI) is from Student's t over the seeds that both rows have."
        )
    if any(difference.seed_count == 1 for difference in section.differences.values()):
        notes.append("One seed gives no confidence interval.")
    title = (
        f"Paired differences from row {section.baseline.number}, "
        f"{section.baseline.first_group.method_record.label} "
        f"({_get_metric_name(section)}, % points{'; mean ± 95% CI' * has_interval})"
    )
    headers = ["Row", "Method", "Settings", "Paired seeds"]
    return _build_section_table(section, "-paired", title, headers, rows, notes)


def _build_settings_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for key in comparison.differing_keys:
        row_numbers = defaultdict(list)
        for row in (row for row in comparison.rows if key in row.settings):
            row_numbers[format_exact_value(row.settings[key])].append(row.number)
        rows += [[key, value, _format_ranges(numbers)] for value, numbers in row_numbers.items()]
    columns = list(map(Column, ("Setting", "Value", "Rows")))
    note = "Rows are listed only for the settings that they read. Files and code appear as digests."
    return Table(f"{TABLE_NAME}-settings", "Settings and inputs that differ", columns, rows, [note])


def build_tables(comparison: Comparison) -> list[Table]:
    tables = []
    for section in comparison.sections:
        labels = _label_rows(comparison, section)
        tables.append(_build_score_table(comparison, section, labels))
        if len(section.rows) > 1:
            tables.append(_build_paired_table(section, labels))
    return [*tables, _build_settings_table(comparison)] if comparison.differing_keys else tables


def merge_caveats(comparison: Comparison) -> str:
    """Returns each sentence of the runs' caveats once, with the runs' names unless it applies to all."""
    run_names = defaultdict(list)
    for source in comparison.sources:
        for sentence in filter(None, re.split(r"(?<=\.) (?=[A-Z])", source.caveat)):
            run_names[sentence].append(source.name)
    sentences = [
        sentence
        if len(names) == len(comparison.sources)
        else f"{sentence.removesuffix('.')} ({_abbreviate_list(names, _MAX_LISTED_NAMES)})."
        for sentence, names in run_names.items()
    ]
    if departures := sorted({key for source in comparison.sources for key in source.departures}):
        sentences.append(f"Changed from the recipe in one or more rows: {', '.join(departures)}.")
    if count := sum(len(row.inconsistent_trials) for row in comparison.rows):
        sentences.append(
            f"Several directories have different scores for {count} trial(s): the first is used."
        )
    return " ".join(sentences)
