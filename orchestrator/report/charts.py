"""Draws the line plots of mIoU against shots and against incremental steps."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report.rendering import RenderedFigure, render_figure
from orchestrator.report.steps import index_steps
from orchestrator.report.variants import INCREMENTAL_METRICS, SummaryIndex

MAX_LINES = 10
MAX_TICKS = 10
MAX_PANEL_ROWS = 3

_MARKERS = "osD^vPX<>*"
_LEGEND_LINE_LENGTH = 32


def plot_scores(axis: Any, line_index: int, rows: Mapping[Any, Any], metric: str) -> Any:
    """Plots `metric` of the summary `rows` against their keys. Markers distinguish lines in greyscale."""
    means, stds = ([getattr(row, name) for row in rows.values()] for name in (metric, f"{metric}_std"))
    marker = _MARKERS[line_index] if len(rows) <= 2 * MAX_TICKS else None
    style = {"color": f"C{line_index}", "marker": marker, "markersize": 4, "capsize": 2 if marker else 0}
    return axis.errorbar(list(rows), means, np.nan_to_num(stds), elinewidth=0.8, **style)


def label_panel(axis: Any, metric_name: str, x_label: str, shot: int | None = None) -> None:
    y_label = "mAcc (%)" if metric_name == "mAcc" else "mIoU (%)"
    axis.set(title=metric_name + f", {shot}-shot" * bool(shot), xlabel=x_label, ylabel=y_label)
    axis.grid(axis="y", alpha=0.3)


def wrap_labels(labels: Sequence[str]) -> list[str]:
    return [
        textwrap.fill(label, _LEGEND_LINE_LENGTH, max_lines=3, break_on_hyphens=False) for label in labels
    ]


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    figure.legend(
        list(handles.values()), wrap_labels(list(handles)), loc="outside right center", frameon=False
    )


def thin_ticks[T](ticks: Sequence[T]) -> Sequence[T]:
    return ticks[:: math.ceil(len(ticks) / MAX_TICKS)]


def describe_error_bars(summary: SummaryIndex) -> str:
    return " Bars are one standard deviation over seeds." * (summary.seed_count > 1)


def describe_omitted_lines(shown_count: int, total_count: int) -> str:
    return f" {shown_count} of {total_count:,} rows are drawn." * (shown_count < total_count)


def draw_shot_chart(summary: SummaryIndex) -> Iterator[RenderedFigure]:
    shots = summary.list_shots(summary.variants)
    complete = [v for v in summary.variants if any(summary.is_complete(v, shot) for shot in shots)]
    if not (variants := summary.limit_variants(complete, MAX_LINES)):
        return
    figure, handles = Figure((10, 3.1), layout="constrained"), {}
    for axis, (metric, name) in zip(figure.subplots(1, 3), summary.few_shot_metrics.items(), strict=True):
        for line_index, variant in enumerate(variants):
            # At a single shot count the markers would coincide, so they are spread along the x axis.
            offset = (line_index - (len(variants) - 1) / 2) * (len(shots) == 1)
            rows = {
                shot + offset: summary.get_row(variant, shot)
                for shot in shots
                if summary.is_complete(variant, shot)
            }
            handles[summary.format_label(variant)] = plot_scores(axis, line_index, rows, metric)
        if len(shots) > 1:
            label_panel(axis, name, "Shots")
            axis.set_xticks(thin_ticks(shots))
        else:
            label_panel(axis, name, "", shots[0])
            axis.set(xticks=[], xmargin=0.3)
    add_legend(figure, handles)
    caption = "mIoU against shots." if len(shots) > 1 else "The mIoU of each method."
    caption += describe_error_bars(summary) + describe_omitted_lines(len(variants), len(complete))
    yield render_figure("shots", caption, figure)


def draw_step_chart(summary: SummaryIndex, steps: pd.DataFrame) -> Iterator[RenderedFigure]:
    cells = index_steps(steps[steps["complete"]])
    complete = list(dict.fromkeys(variant for variant, _ in cells))
    if not (variants := summary.limit_variants(complete, MAX_LINES)):
        return
    shots = summary.list_shots(variants)[:MAX_PANEL_ROWS]
    figure, handles = Figure((10, 0.4 + 2.7 * len(shots)), layout="constrained"), {}
    for axes, shot in zip(figure.subplots(len(shots), 3, squeeze=False, sharex=True), shots, strict=True):
        for axis, (metric, name) in zip(axes, INCREMENTAL_METRICS.items(), strict=True):
            for line_index, variant in enumerate(variants):
                if rows := cells.get((variant, shot)):
                    handles[summary.format_label(variant)] = plot_scores(axis, line_index, rows, metric)
            label_panel(axis, name, "Step", shot)
            axis.set_xticks(thin_ticks(range(steps["step"].max() + 1)))
    add_legend(figure, handles)
    caption = f"mIoU after every step. Step 0 is the base model.{describe_error_bars(summary)}"
    yield render_figure("steps", caption + describe_omitted_lines(len(variants), len(complete)), figure)
