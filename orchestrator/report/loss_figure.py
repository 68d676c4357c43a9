"""Draws the loss curves of base training and of the updates."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report import charts
from orchestrator.report.base_stage import group_base_models
from orchestrator.report.frames import Results
from orchestrator.report.rendering import RenderedFigure, render_figure
from orchestrator.report.variants import SummaryIndex, Variant


def draw_loss_figure(
    results: Results, summary: SummaryIndex, curves: pd.DataFrame
) -> Iterator[RenderedFigure]:
    losses = curves[curves["term"] == "loss"]
    keys_by_panel = _select_jobs(results, summary, set(losses["key"].unique()))
    if not keys_by_panel:
        return
    figure = Figure(
        (5.6 * min(len(keys_by_panel), 2), 3 * (1 + len(keys_by_panel) // 3)), layout="constrained"
    )
    for panel_index, (title, keys) in enumerate(keys_by_panel.items(), start=1):
        axis = figure.add_subplot(1 + len(keys_by_panel) // 3, min(len(keys_by_panel), 2), panel_index)
        handles = []
        for key in keys.values():
            curve = losses[losses["key"] == key]
            handles += axis.plot(
                curve["iteration"], curve["value"], marker="." if len(curve) == 1 else None, linewidth=1.2
            )
        axis.set(title=title, xlabel="Iteration", ylabel="Training loss")
        axis.locator_params("x", integer=True, nbins=5)
        axis.grid(axis="y", alpha=0.3)
        labels = charts.wrap_labels(list(keys))
        axis.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    caption = (
        f"The training loss of up to {charts.MAX_LINES} jobs of each stage. Methods minimise different "
        "losses, so compare the shapes of curves, not their levels. curves.parquet has every job and term."
    )
    yield render_figure("losses", caption, figure)


def _select_jobs(results: Results, summary: SummaryIndex, curve_keys: set[str]) -> dict[str, dict[str, str]]:
    """Returns job keys by panel title and label: of the first fold and seed, at the shot nearest 5."""
    panels = {}

    def select_variant_jobs(trials: pd.DataFrame, key_column: str) -> dict[str, str]:
        keys = {Variant.from_row(trial): getattr(trial, key_column) for trial in trials.itertuples()}
        return {
            summary.format_label(v): keys[v] for v in summary.limit_variants(list(keys), charts.MAX_LINES)
        }

    if groups := group_base_models(results, summary):
        fold = min(groups[0].base_keys)
        keys = [(group.label, key) for group in groups if (key := group.base_keys[fold]) in curve_keys]
        panels[f"Base training, fold {fold}"] = dict(keys[: charts.MAX_LINES])
    trials = results.trials[results.trials["is_last_step"]]
    seed = trials["seed"].min()
    trials = trials[trials["seed"] == seed]
    if not (updated := trials[trials["update_key"].isin(curve_keys)]).empty:
        fold, shot = updated["fold"].min(), min(updated["shot"].unique(), key=lambda shot: abs(shot - 5))
        title = (
            f"{'Last update' if results.is_incremental else 'Update'}, fold {fold}, {shot}-shot, seed {seed}"
        )
        panels[title] = select_variant_jobs(
            updated[(updated["fold"] == fold) & (updated["shot"] == shot)], "update_key"
        )
    supervised = trials[trials["shot"].isna() & trials["base_key"].isin(curve_keys)]
    panels[f"Fully supervised training, seed {seed}"] = select_variant_jobs(supervised, "base_key")
    return {title: keys for title, keys in panels.items() if keys}
