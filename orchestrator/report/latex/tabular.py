"""Renders a table's cells as `tabular` environments of limited height."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.report.latex.columns import ColumnLayout, format_spread, group_columns
from orchestrator.report.latex.text import escape_latex, escape_paragraph, measure_text, wrap_text
from orchestrator.report.table import Cell, Number, Table

_SPREAD_DESCRIPTIONS = {"ci95": "half the 95% confidence interval"}
_ALIGNMENT_COMMANDS = {"l": r"\raggedright", "c": r"\centering", "r": r"\raggedleft"}
_RULES_HEIGHT = 4


class Fragment(NamedTuple):
    source: str
    height: float
    """An upper bound, in points."""


def select_font(font_size: int) -> str:
    """Returns the commands for an absolute size, so that widths do not depend on the document's class."""
    return rf"\fontsize{{{font_size}}}{{{font_size + 2}}}\selectfont"


def _render_number(table: Table, number: Number) -> str:
    sign, digits = number.value_text[0], number.value_text[1:]
    sign, digits = (f"${sign}$", digits) if sign in "+-" else ("", number.value_text)
    value = sign + (rf"\textbf{{{digits}}}" if number.best else digits)
    spread = format_spread(table, number).replace("±", r"$\pm$")
    return rf"{value}\popsegspread{{{spread}}}" if spread else value


def _render_text(text: str, layout: ColumnLayout, width: float, alignment: str) -> Fragment:
    font_size, line_height = layout.style.font_size, layout.style.line_height
    if measure_text(text, font_size) <= width + 0.01:
        return Fragment(escape_latex(text), line_height)
    content = rf"{_ALIGNMENT_COMMANDS[alignment]}\strut {escape_paragraph(text, font_size, width)}\strut"
    height = line_height * len(wrap_text(text, font_size, width))
    return Fragment(rf"\parbox[t]{{{width:.2f}pt}}{{{content}}}", height)


def _render_spanning_text(
    text: str, layout: ColumnLayout, indices: Sequence[int], alignment: str
) -> Fragment:
    width = layout.measure_columns(indices) - 2 * layout.style.padding
    source, height = _render_text(text, layout, width, alignment)
    return Fragment(rf"\multicolumn{{{len(indices)}}}{{{alignment}}}{{{source}}}", height)


def _join_cells(cells: Sequence[Fragment]) -> Fragment:
    # The extra half point allows for a glyph that is taller than the row's strut.
    return Fragment(" & ".join(c.source for c in cells) + r" \\", max(c.height for c in cells) + 0.5)


def _get_alignment(table: Table, index: int) -> str:
    return "r" if table.columns[index].numeric else "l"


def _render_row(table: Table, layout: ColumnLayout, indices: Sequence[int], row: Sequence[Cell]) -> Fragment:
    def render_cell(index: int) -> Fragment:
        if isinstance(cell := row[index], Number):
            return Fragment(_render_number(table, cell), layout.style.line_height)
        return _render_text(cell, layout, layout.widths[index], _get_alignment(table, index))

    return _join_cells(list(map(render_cell, indices)))


def _render_header(table: Table, layout: ColumnLayout, indices: Sequence[int]) -> list[Fragment]:
    names = _render_row(table, layout, indices, [column.name for column in table.columns])
    groups = group_columns(table, indices)
    if not any(group for group, _ in groups):
        return [names]
    return [_join_cells([_render_spanning_text(g, layout, members, "c") for g, members in groups]), names]


def _render_legend(table: Table, layout: ColumnLayout, indices: Sequence[int]) -> list[Fragment]:
    """Returns a row that defines a spread other than the standard deviation, if the table has one."""
    cells = (row[index] for row in table.rows for index in indices)
    has_spread = any(isinstance(cell, Number) and cell.spread_text for cell in cells)
    if table.spread_name == "std" or not has_spread:
        return []
    text = f"[±]: {_SPREAD_DESCRIPTIONS.get(table.spread_name, table.spread_name)}"
    return [_join_cells([_render_spanning_text(text, layout, indices, "l")])]


def _split_rows(rows: Sequence[Fragment], max_height: float) -> list[list[Fragment]]:
    """Splits `rows` into the fewest runs of at most `max_height`, with similar heights."""

    def pack_rows(target_height: float) -> list[list[Fragment]]:
        runs: list[list[Fragment]] = [[]]
        height = 0.0
        for row in rows:
            if runs[-1] and (height >= target_height or height + row.height > max_height):
                runs.append([])
                height = 0
            runs[-1].append(row)
            height += row.height
        return runs

    runs = pack_rows(math.inf)
    return min(pack_rows(sum(row.height for row in rows) / len(runs)), runs, key=len)


def render_tabulars(table: Table, layout: ColumnLayout, max_height: float) -> list[Fragment]:
    """Returns a self-contained `tabular` for each block of columns and each run of rows that fits."""
    setup = rf"{select_font(layout.style.font_size)}\setlength{{\tabcolsep}}{{{layout.style.padding}pt}}"
    spread_macro = rf"\def\popsegspread#1{{{{{select_font(layout.style.spread_font_size)}#1}}}}%"
    tabulars = []
    for indices in layout.blocks:
        header, legend = _render_header(table, layout, indices), _render_legend(table, layout, indices)
        fixed_height = sum(row.height for row in header + legend) + _RULES_HEIGHT
        all_rows = [_render_row(table, layout, indices, row) for row in table.rows]
        for rows in _split_rows(all_rows, max_height - fixed_height):
            lines = [
                rf"{{{setup}\frenchspacing",
                *[spread_macro] * any(r"\popsegspread" in row.source for row in rows),
                rf"\begin{{tabular}}{{{''.join(_get_alignment(table, index) for index in indices)}}}",
                r"\hline",
                *(row.source for row in header),
                r"\hline",
                *(row.source for row in rows),
                r"\hline",
                *(row.source for row in legend),
                r"\end{tabular}}%",
            ]
            tabulars.append(Fragment("\n".join(lines), fixed_height + sum(row.height for row in rows)))
    return tabulars
