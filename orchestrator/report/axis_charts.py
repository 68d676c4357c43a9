"""Draws mIoU against the settings that vary: a line plot for one, and heat maps for two."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from orchestrator.report import charts
from orchestrator.report.rendering import RenderedFigure, render_figure
from orchestrator.report.variants import LAMBDA, TAU, SummaryIndex, Variant

_MAX_HEAT_MAPS = 9
_MAX_REFERENCE_LINES = 2
_MAX_ANNOTATED_SIDE = 6
_MIN_LOG_SCALE_RATIO = 10
_MAX_TICK_LABEL_LENGTH = 24
_MAX_HORIZONTAL_TICK_CHARACTERS = 26
_LAMBDA_TAU_NAME = "lambda-tau"
_TUNING_NOTE = "These are the scored images' results: values picked here would be tuned on them."


def draw_axis_charts(summary: SummaryIndex) -> Iterator[RenderedFigure]:
    """Yields a figure for each set of one or two settings that a method's variants differ in."""
    methods_by_keys = defaultdict(list)
    for method, varying_keys in summary.varying_keys.items():
        variants = summary.select_variants([method])
        shots = summary.list_shots_or_none(variants)
        if len(varying_keys) in (1, 2) and any(
            summary.is_complete(v, shot) for v in variants for shot in shots
        ):
            methods_by_keys[tuple(varying_keys)].append(method)
    weight_keys = next((keys for keys in ((LAMBDA, TAU), (LAMBDA,), (TAU,)) if keys in methods_by_keys), None)
    for keys, methods in methods_by_keys.items():
        slug = re.sub(r"\W+", "-", " ".join(keys).replace(LAMBDA, "lambda").replace(TAU, "tau"))
        name = _LAMBDA_TAU_NAME if keys == weight_keys else f"grid-{slug}"
        if len(keys) == 1:
            yield _draw_line_plot(summary, name, keys[0], methods)
        else:
            yield _draw_heat_maps(summary, name, keys, methods)


def _format_value(summary: SummaryIndex, variant: Variant, key: str) -> str:
    return summary.formatter.format_value(key, summary.get_values(variant).get(key))


def _order_values(summary: SummaryIndex, variants: Sequence[Variant], key: str) -> dict[str, Any]:
    """Returns the values of `key` by their text: ascending if all are numbers, else in the grid's order."""
    values: dict[str, Any] = {
        _format_value(summary, variant, key): summary.get_values(variant).get(key) for variant in variants
    }
    return dict(sorted(values.items(), key=lambda item: item[1])) if _are_numbers(values) else values


def _are_numbers(values: dict[str, Any]) -> bool:
    return all(type(value) in (int, float) for value in values.values())


def _set_ticks(axis: Any, positions: dict[str, float]) -> None:
    """`axis` is an x or y axis. A long label, such as a path, keeps its end."""
    texts = charts.thin_ticks(list(positions))
    labels = [t if len(t) <= _MAX_TICK_LABEL_LENGTH else f"…{t[1 - _MAX_TICK_LABEL_LENGTH :]}" for t in texts]
    is_crowded = (
        axis.axis_name == "x" and len(labels) * max(map(len, labels)) > _MAX_HORIZONTAL_TICK_CHARACTERS
    )
    style = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axis.set_ticks([positions[text] for text in texts], labels, **style)
    axis.set_minor_locator(NullLocator())


def _choose_scale(values: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """Returns the x scale and each value's position. Values that suit neither scale are evenly spaced."""
    if _are_numbers(values):
        positive = [value for value in values.values() if value > 0]
        if not positive or max(positive) < _MIN_LOG_SCALE_RATIO * min(positive):
            return "linear", values
        if len(positive) == len(values):
            return "log", values
    return "linear", {text: index for index, text in enumerate(values)}


def _draw_line_plot(summary: SummaryIndex, name: str, key: str, methods: list[str]) -> RenderedFigure:
    """The methods without variants that come first in `priority` are horizontal lines."""
    variants = summary.select_variants(methods)
    scale, positions = _choose_scale(_order_values(summary, variants, key))
    constant_methods = [method for method, keys in summary.varying_keys.items() if not keys]
    constant_methods.sort(key=lambda method: summary.methods[method].priority)
    shown_methods = [*methods, *constant_methods[:_MAX_REFERENCE_LINES]][: charts.MAX_LINES]
    shots: list[int | None] = [*summary.list_shots(variants)[: charts.MAX_PANEL_ROWS]]
    shots += [None] * (not all(map(summary.is_few_shot, variants)))
    figure, handles = Figure((10, 0.4 + 2.7 * len(shots)), layout="constrained"), {}
    grid_spec = figure.add_gridspec(len(shots), 1)
    for row_index, shot in enumerate(shots):
        metrics = summary.get_metrics(few_shot=shot is not None)
        axes = grid_spec[row_index].subgridspec(1, len(metrics)).subplots(squeeze=False)[0]
        for line_index, method in enumerate(shown_methods):
            rows = {v: row for v in summary.select_variants([method]) if (row := summary.get_row(v, shot))}
            if not any(row.complete for row in rows.values()):
                continue
            for axis, metric in zip(axes, metrics, strict=True):
                if method in methods:
                    points = {positions[_format_value(summary, v, key)]: row for v, row in rows.items()}
                    handle = charts.plot_scores(axis, line_index, dict(sorted(points.items())), metric)
                else:
                    (row,) = rows.values()
                    handle = axis.axhline(
                        getattr(row, metric), color=f"C{line_index}", linestyle="--", linewidth=1
                    )
                handles[summary.methods[method].label] = handle
        for axis, metric_name in zip(axes, metrics.values(), strict=True):
            axis.set_xscale(scale)
            charts.label_panel(axis, metric_name, key, shot)
            _set_ticks(axis.xaxis, positions)
    charts.add_legend(figure, handles)
    dashed_note = f" A dashed line is a method that does not vary {key}." * (
        len(shown_methods) > len(methods)
    )
    omitted_note = charts.describe_omitted_lines(charts.MAX_LINES, len(methods))
    caption = (
        f"mIoU against {key}.{charts.describe_error_bars(summary)}{dashed_note}{omitted_note} {_TUNING_NOTE}"
    )
    return render_figure(name, caption, figure)


def _draw_heat_maps(
    summary: SummaryIndex, name: str, keys: Sequence[str], methods: list[str]
) -> RenderedFigure:
    panels = [
        (variants, shot)
        for variants in (summary.select_variants([method]) for method in methods)
        for shot in summary.list_shots_or_none(variants)
        if any(summary.is_complete(variant, shot) for variant in variants)
    ][:_MAX_HEAT_MAPS]
    column_count, row_count = min(len(panels), 3), math.ceil(len(panels) / 3)
    figure = Figure((3.9 * column_count, 3 * row_count), layout="constrained")
    for panel_index, (variants, shot) in enumerate(panels, start=1):
        _draw_heat_map(
            figure.add_subplot(row_count, column_count, panel_index), summary, keys, variants, shot
        )
    return render_figure(name, f"mIoU against {' and '.join(keys)}. {_TUNING_NOTE}", figure)


def _draw_heat_map(
    axis: Any, summary: SummaryIndex, keys: Sequence[str], variants: list[Variant], shot: int | None
) -> None:
    (x_key, y_key), metric = keys, "novel_miou" if shot else "total_miou"
    columns, rows = (
        {text: index for index, text in enumerate(_order_values(summary, variants, key))} for key in keys
    )
    values = np.full((len(rows), len(columns)), np.nan)
    for variant in variants:
        cell_index = (
            rows[_format_value(summary, variant, y_key)],
            columns[_format_value(summary, variant, x_key)],
        )
        values[cell_index] = getattr(summary.get_row(variant, shot), metric)
    image = axis.imshow(values, cmap="viridis", origin="lower", aspect="auto")
    _set_ticks(axis.xaxis, dict(columns))
    _set_ticks(axis.yaxis, dict(rows))
    axis.figure.colorbar(image, ax=axis, label="Novel mIoU (%)" if shot else "mIoU (%)")
    if max(values.shape) <= _MAX_ANNOTATED_SIDE:
        for (row, column), value in np.ndenumerate(values):
            text = "incomplete" if np.isnan(value) else f"{value:.1f}"
            color = "white" if image.norm(value) < 0.6 else "black"
            axis.text(column, row, text, ha="center", va="center", color=color)
    axis.set(
        title=summary.methods[variants[0].method].label + f", {shot}-shot" * bool(shot),
        xlabel=x_key,
        ylabel=y_key,
    )
