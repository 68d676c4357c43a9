"""Draws the scores of a hyperparameter search against each setting."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from orchestrator.report.rendering import RenderedFigure, render_figure
from orchestrator.report.search import list_setting_keys

_PLOTS_PER_ROW = 4


def draw_search_figures(run: dict[str, Any]) -> Iterator[RenderedFigure]:
    if not (search := run.get("search")):
        return
    default, *candidates = search["candidates"]
    scored = [row for row in candidates if row["scores"]]

    def compute_gains(row: dict[str, Any]) -> np.ndarray:
        """Returns the running mean gain of `row` over the defaults on the same trials."""
        trial_counts = np.arange(1, len(row["scores"]) + 1)
        return np.cumsum(np.subtract(row["scores"], default["scores"][: len(trial_counts)])) / trial_counts

    def get_color(row: dict[str, Any]) -> str:
        return "C3" if row["candidate"] == search["winner"] else "C0" if row["state"] == "complete" else "0.7"

    figure = Figure((6, 3.2), layout="constrained")
    axis = figure.subplots()
    for row in sorted(scored, key=get_color):
        axis.plot(range(1, len(row["scores"]) + 1), compute_gains(row), color=get_color(row), marker=".")
    axis.axhline(0, color="black", linewidth=0.8)
    axis.set(xlabel="Trials scored", ylabel="Gain over the defaults")
    axis.locator_params("x", integer=True)
    legend = "Red is the winner, blue ran to the end, and ASHA stopped the grey."
    yield render_figure(
        "search-progress",
        f"Each candidate's mean gain on held-out images, as its trials come in. {legend}",
        figure,
    )

    if not (keys := list_setting_keys(search)):
        return
    column_count, row_count = min(len(keys), _PLOTS_PER_ROW), -(-len(keys) // _PLOTS_PER_ROW)
    figure = Figure((0.8 + 2.7 * column_count, 2.7 * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for axis, key in zip(axes, keys, strict=False):
        values = [row["settings"][key] for row in scored]
        is_numeric = all(type(value) in (int, float) for value in values)
        axis.scatter(
            values if is_numeric else list(map(str, values)),
            [compute_gains(row)[-1] for row in scored],
            18,
            list(map(get_color, scored)),
        )
        axis.axhline(0, color="black", linewidth=0.8)
        axis.set_xlabel(key)
        if values and is_numeric and 0 < 20 * min(values) < max(values):
            axis.set_xscale("log")
            axis.xaxis.set_major_formatter(
                "{x:g}"
            )  # The default formatter emits mathtext, which is disabled.
            axis.tick_params("x", which="minor", labelbottom=False)
    for axis in axes[len(keys) :]:
        axis.remove()
    axes[0].set_ylabel("Gain over the defaults")
    yield render_figure("search-settings", f"That gain against each setting. {legend}", figure)
