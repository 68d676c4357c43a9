"""Distributes a table and its notes over floats that fit a page."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.report.latex.columns import UNWRAPPED_STYLES, fit_columns, lay_out_columns
from orchestrator.report.latex.tabular import Fragment, render_tabulars, select_font
from orchestrator.report.latex.text import escape_paragraph, measure_text, wrap_text
from orchestrator.report.table import Table

_NOTE_FONT_SIZE, _NOTE_LINE_HEIGHT = 8, 10.2
_CAPTION_FONT_SIZE, _CAPTION_LINE_HEIGHT, _CAPTION_SKIP = 12, 14.5, 24
"""Upper bounds, because the document's class formats captions."""
_MAX_WORD_WIDTH = 100
_MAX_PARAGRAPH_LINES = 12
_FRAGMENT_SKIP = 6
_MAX_FLOAT_HEIGHT = 540
"""The text height of a one-column article, which is less than CVPR's 641 points."""


class PageGeometry(NamedTuple):
    """The widths available to floats, in points."""

    text_width: float
    column_width: float = 0
    """Zero if the page has one column."""


CVPR_PAGE = PageGeometry(text_width=496.8, column_width=237)
ARTICLE_PAGE = PageGeometry(text_width=345)


@dataclass(frozen=True)
class FloatLayout:
    environment: str
    width: float
    """The width of the widest `tabular`."""
    tabulars: list[Fragment]
    floats: list[str]


def strip_table_number(title: str) -> str:
    """Removes a prefix such as "Table 1:", because LaTeX numbers the caption."""
    return re.sub(r"^Table [^:]+:\s*", "", title)


def _render_notes(notes: Sequence[str], width: float) -> list[Fragment]:
    """Joins `notes` into paragraphs that are short enough to share a float with a `tabular`."""
    max_length = _MAX_PARAGRAPH_LINES * width
    parts_by_paragraph: defaultdict[float, list[str]] = defaultdict(list)
    offset = 0.0
    for note in filter(str.strip, notes):
        for part in [note] if measure_text(note, _NOTE_FONT_SIZE) < max_length else note.split():
            parts_by_paragraph[offset // max_length].append(part)
            offset += measure_text(f"{part}.", _NOTE_FONT_SIZE)  # The period stands for the following space.
    paragraphs = []
    for paragraph in map(" ".join, parts_by_paragraph.values()):
        content = escape_paragraph(paragraph, _NOTE_FONT_SIZE, _MAX_WORD_WIDTH)
        source = rf"{{{select_font(_NOTE_FONT_SIZE)}\frenchspacing\raggedright {content}\par}}"
        line_count = len(wrap_text(paragraph, _NOTE_FONT_SIZE, width))
        paragraphs.append(Fragment(source, _NOTE_LINE_HEIGHT * line_count))
    return paragraphs


def _measure_fragments(fragments: list[Fragment]) -> float:
    return sum(fragment.height + _FRAGMENT_SKIP for fragment in fragments)


def lay_out_floats(table: Table, caveat: str, page: PageGeometry) -> FloatLayout:
    """Returns single-column floats if `table` fits a column of `page`, and otherwise full-width floats.

    Every float repeats the first paragraph of `caveat`. The notes follow the last `tabular`.
    """
    if layout := fit_columns(table, page.column_width, UNWRAPPED_STYLES):
        environment, width = "table", page.column_width
    else:
        environment, width = "table*", page.text_width
        layout = lay_out_columns(table, width)
    # The narrower width bounds the height of the caption and notes on both kinds of page.
    width = min(width, ARTICLE_PAGE.text_width)
    title = strip_table_number(table.title)
    caption_lines = wrap_text(f"Table 100: {title} (part 10 of 10)", _CAPTION_FONT_SIZE, width)
    caption_height = _CAPTION_SKIP + _CAPTION_LINE_HEIGHT * len(caption_lines)
    caveat_paragraphs = _render_notes([caveat], width)
    footer = caveat_paragraphs[:1]
    notes = caveat_paragraphs[1:] + _render_notes(table.notes, width)
    available = _MAX_FLOAT_HEIGHT - caption_height - _measure_fragments(footer)
    tabulars = render_tabulars(table, layout, available - _measure_fragments(notes[:1]) - _FRAGMENT_SKIP)

    parts: list[list[Fragment]] = [[]]
    for fragment in itertools.chain(tabulars, notes):
        if parts[-1] and _measure_fragments([*parts[-1], fragment]) > available:
            parts.append([])
        parts[-1].append(fragment)

    floats = []
    for number, part in enumerate(parts, 1):
        caption = title + f" (part {number} of {len(parts)})" * (len(parts) > 1)
        tabular_count = sum(fragment not in notes for fragment in part)
        fragments = part[:tabular_count] + footer + part[tabular_count:]
        lines = [
            rf"\begin{{{environment}}}[{'tbp' if environment == 'table' else 'tp'}]",
            r"\centering\sloppy",
            rf"\caption{{{escape_paragraph(caption, _CAPTION_FONT_SIZE, _MAX_WORD_WIDTH * 1.2)}}}",
            rf"\label{{tab:{table.name}{f':{number}' * (number > 1)}}}",
            *(f"\\par\\smallskip\n{fragment.source}" for fragment in fragments),
            rf"\end{{{environment}}}",
        ]
        floats.append("\n".join(lines) + "\n")
    return FloatLayout(environment, layout.width, tabulars, floats)
