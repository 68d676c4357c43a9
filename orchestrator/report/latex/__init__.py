"""Renders tables as LaTeX that requires no package."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from orchestrator.report.latex.floats import (
    ARTICLE_PAGE,
    CVPR_PAGE,
    FloatLayout,
    lay_out_floats,
    strip_table_number,
)
from orchestrator.report.latex.text import escape_latex
from orchestrator.report.table import Table

_MAX_QUEUED_FLOATS = 16
"""LaTeX fails if it has to defer more than 52 floats, which include the document's own."""
_PREAMBLE = r"""\documentclass[10pt,twocolumn,letterpaper]{article}
\usepackage[textwidth=6.875in,textheight=8.875in,columnsep=0.3125in,centering]{geometry}
% times.sty is installed even where the Times fonts are not. txfonts.sty is installed with them.
\IfFileExists{txfonts.sty}{\usepackage{times}}{}
"""


def _join_floats(floats: Iterable[str]) -> str:
    return "\\clearpage\n".join(map("".join, itertools.batched(floats, _MAX_QUEUED_FLOATS, strict=False)))


def _render_by_text_width(table: Table, caveat: str, render: Callable[[FloatLayout], str]) -> str:
    """Renders the two-column layout and, if that is too wide for a one-column article, an alternative."""
    layout = lay_out_floats(table, caveat, CVPR_PAGE)
    if layout.width <= ARTICLE_PAGE.text_width:
        return render(layout)
    return (
        f"\\ifdim\\textwidth>{CVPR_PAGE.text_width - 1:.0f}pt % The layout for a two-column page.\n"
        f"{render(layout)}\\else % The same table for a narrower page.\n"
        f"{render(lay_out_floats(table, caveat, ARTICLE_PAGE))}\\fi\n"
    )


def render_floats(table: Table, caveat: str) -> str:
    """Returns `table` as floats for `\\input`, with the caption, the label and the notes."""
    return _render_by_text_width(table, caveat, lambda layout: _join_floats(layout.floats))


def render_bare_tabulars(table: Table, caveat: str) -> str:
    """Returns the `tabular` environments of `table`, with the title and notes as comments."""

    def join_tabulars(layout: FloatLayout) -> str:
        tabulars = "\\par\\smallskip\n".join(f"\\noindent{tabular.source}\n" for tabular in layout.tabulars)
        return f"% Sized for a {layout.environment} environment.\n{tabulars}"

    comments = filter(None, [strip_table_number(table.title), caveat, *table.notes])
    header = "".join(f"% {escape_latex(comment)}\n" for comment in comments)
    return header + _render_by_text_width(table, caveat, join_tabulars)


def render_document(tables: Sequence[Table], caveat: str) -> str:
    """Returns a self-contained document with all `tables`, on two-column pages of CVPR's geometry."""
    floats = (each for table in tables for each in lay_out_floats(table, caveat, CVPR_PAGE).floats)
    return f"{_PREAMBLE}\\begin{{document}}\n{_join_floats(floats)}\\end{{document}}\n"
