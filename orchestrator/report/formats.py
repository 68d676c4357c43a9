"""Renders a table as Markdown, CSV or plain text, with class names and labels escaped."""

import csv
import io
import re

from orchestrator.report.table import BLANK, Cell, Number, Table


def render_markdown(table: Table, caveat: str) -> str:
    def escape_markdown(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))

    def format_cell(value: Cell) -> str:
        return f"**{value}**" if isinstance(value, Number) and value.best else escape_markdown(str(value))

    grid = [
        [escape_markdown(column.full_name) for column in table.columns],
        ["--:" if column.numeric else ":--" for column in table.columns],
        *([format_cell(value) for value in row] for row in table.rows),
    ]
    body = "\n".join(f"| {' | '.join(row)} |" for row in grid)
    notes = [escape_markdown(note) for note in (caveat, *table.notes) if note]
    return "\n\n".join([f"**{escape_markdown(table.title)}**", body, *notes]) + "\n"


def render_csv(table: Table, caveat: str) -> str:
    """Returns `table` as CSV, with each value and its spread in separate numeric columns."""

    def escape_formula(text: str) -> str:
        """Prefixes an apostrophe if a spreadsheet would evaluate `text` as a formula."""
        return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text

    columns: list[list[str]] = []
    for column_index, column in enumerate(table.columns):
        cells = [row[column_index] for row in table.rows]
        values = [
            f"{c.value:.2f}" if isinstance(c, Number) else "" if c == BLANK else escape_formula(c)
            for c in cells
        ]
        spreads = [c.spread_text if isinstance(c, Number) else "" for c in cells]
        columns.append([escape_formula(column.full_name), *values])
        if any(spreads):
            columns.append([escape_formula(f"{column.full_name} {table.spread_name}"), *spreads])
    if caveat:
        columns.append(["Note", *[escape_formula(caveat)] * len(table.rows)])
    buffer = io.StringIO()
    csv.writer(buffer).writerows(zip(*columns, strict=True))
    return buffer.getvalue()


def render_text(table: Table) -> str:
    """Returns `table` as aligned text, one line per row. Column groups are stacked to limit the width."""
    label_indices = [i for i, column in enumerate(table.columns) if not column.group]
    groups = [group for group, _ in table.groups if group] or [""]
    grid: list[list[str]] = []
    for group in groups:
        indices = label_indices + [
            i for i, column in enumerate(table.columns) if group and column.group == group
        ]
        grid = grid or [[*[""] * bool(group), *(table.columns[i].name for i in indices)]]
        for row in table.rows:
            if any(row[i] != BLANK for i in indices if table.columns[i].group == group):
                grid.append([*[group] * bool(group), *(" ".join(str(row[i]).split()) for i in indices)])
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in grid]
    return "\n".join([table.title, *lines])
