"""Chooses a table's font size and column widths, and splits its columns into blocks that fit a width."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.report.latex.text import measure_text
from orchestrator.report.table import Number, Table

_SPREAD_SCALE, _BOLD_SCALE = 1.15, 1.16
"""The widths of Computer Modern's 6-point and bold glyphs, relative to `measure_text`."""
_MAX_UNBROKEN_WIDTH = 60
"""Wrapping never splits a word that is narrower than this."""


class Style(NamedTuple):
    """All lengths are in points."""

    font_size: int
    padding: int
    """On each side of a column."""
    max_text_width: float = math.inf
    """Longer text in a label column wraps. In a numeric column, the limit is a third of this."""

    @property
    def line_height(self) -> int:
        return self.font_size + 2

    @property
    def spread_font_size(self) -> int:
        return self.font_size - 2


UNWRAPPED_STYLES = (Style(9, 4), Style(8, 3))
_WRAPPED_STYLES = (Style(8, 3, 200), Style(8, 2, 130), Style(8, 2, 100), Style(8, 2, 75))
_SPLIT_STYLE = Style(8, 3, 130)


@dataclass(frozen=True)
class ColumnLayout:
    style: Style
    widths: Sequence[float]
    """The width of each column of the table, without its padding."""
    blocks: Sequence[Sequence[int]]
    """The column indices of each `tabular`."""

    def measure_columns(self, indices: Sequence[int]) -> float:
        return sum(self.widths[index] + 2 * self.style.padding for index in indices)

    @property
    def width(self) -> float:
        return max(map(self.measure_columns, self.blocks))


def format_spread(table: Table, number: Number) -> str:
    """Returns the text after a value. Only a standard deviation is printed without brackets."""
    if not number.spread_text:
        return ""
    return f"±{number.spread_text}" if table.spread_name == "std" else f"[±{number.spread_text}]"


def _measure_number(table: Table, number: Number, style: Style) -> float:
    value_width = measure_text(number.value_text.replace("-", "−"), style.font_size)
    spread_width = measure_text(format_spread(table, number), style.spread_font_size) * _SPREAD_SCALE
    return value_width * (_BOLD_SCALE if number.best else 1) + spread_width


def _measure_wrapped_text(text: str, font_size: int, max_width: float) -> float:
    longest_word = max((measure_text(word, font_size) for word in text.split()), default=0)
    return min(measure_text(text, font_size), max(max_width, min(longest_word, _MAX_UNBROKEN_WIDTH)))


def _build_layout(table: Table, style: Style) -> ColumnLayout:
    """Returns the layout that has all columns in one block."""
    widths = []
    for index, column in enumerate(table.columns):
        max_width = style.max_text_width / (3 if column.numeric else 1)
        # Not a set: numbers with a NaN spread have equal hashes but are unequal, which takes quadratic time.
        cells = {repr(cell): cell for cell in (column.name, *(row[index] for row in table.rows))}.values()
        widths.append(
            max(
                _measure_number(table, cell, style)
                if isinstance(cell, Number)
                else _measure_wrapped_text(cell, style.font_size, max_width)
                for cell in cells
            )
        )
    # A group's heading wraps to the width of its columns, which are widened if its words need it.
    for group, indices in group_columns(table, range(len(widths))):
        required = _measure_wrapped_text(group, style.font_size, _MAX_UNBROKEN_WIDTH)
        available = sum(widths[index] for index in indices) + 2 * style.padding * (len(indices) - 1)
        widths[indices[-1]] += max(0, required - available)
    return ColumnLayout(style, widths, [range(len(widths))])


def group_columns(table: Table, indices: Sequence[int]) -> list[tuple[str, list[int]]]:
    """Returns the runs of `indices` whose columns have the same group."""
    runs = itertools.groupby(indices, lambda index: table.columns[index].group)
    return [(group, list(members)) for group, members in runs]


def fit_columns(table: Table, max_width: float, styles: Sequence[Style]) -> ColumnLayout | None:
    """Returns the layout of the first of `styles` in which all columns fit `max_width`, if there is one."""
    layouts = (_build_layout(table, style) for style in styles)
    return next((layout for layout in layouts if layout.width <= max_width), None)


def lay_out_columns(table: Table, max_width: float) -> ColumnLayout:
    """Tries a smaller font, then wrapped text, and then blocks that each repeat the leading label columns."""
    if layout := fit_columns(table, max_width, UNWRAPPED_STYLES + _WRAPPED_STYLES):
        return layout
    layout = _build_layout(table, _SPLIT_STYLE)
    label_indices: list[int] = []
    for index, column in enumerate(table.columns):
        if column.numeric or column.group or layout.measure_columns(range(index + 1)) > 0.55 * max_width:
            break
        label_indices.append(index)
    available = max_width - layout.measure_columns(label_indices)
    units: list[list[int]] = []
    for group, indices in group_columns(table, range(len(label_indices), len(table.columns))):
        is_indivisible = group and layout.measure_columns(indices) <= available
        units += [indices] if is_indivisible else [[index] for index in indices]

    def pack_units(max_unit_count: int) -> list[list[int]]:
        blocks: list[list[int]] = [[]]
        unit_count = 0
        for unit in units:
            if unit_count == max_unit_count or layout.measure_columns([*blocks[-1], *unit]) > available:
                blocks.append([])
                unit_count = 0
            blocks[-1] += unit
            unit_count += 1
        return blocks

    blocks = pack_units(len(units))
    balanced_blocks = pack_units(math.ceil(len(units) / len(blocks)))
    blocks = min(balanced_blocks, blocks, key=len)
    return ColumnLayout(layout.style, layout.widths, [[*label_indices, *block] for block in blocks])
