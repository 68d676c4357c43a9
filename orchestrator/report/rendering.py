"""Encodes a matplotlib figure as PNG and PDF."""

import io
import warnings
from typing import Any, NamedTuple

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

FIGURE_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A class may be called $x$.
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts.
}
_DPI = 150


class RenderedFigure(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes
    width_inches: float


def render_figure(name: str, caption: str, figure: Figure) -> RenderedFigure:
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context(FIGURE_STYLE):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # Unlike `Figure.savefig`, this draws a figure with a layout engine only once.
        figure.set_dpi(_DPI)
        FigureCanvasAgg(figure).print_png(png)
        figure.set_layout_engine(None)  # The PDF reuses the layout.
        figure.savefig(pdf, format="pdf", dpi=_DPI, metadata={"CreationDate": None})
    return RenderedFigure(name, caption, png.getvalue(), pdf.getvalue(), figure.get_figwidth())
