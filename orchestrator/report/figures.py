"""Draws the figures of single trials, and collects all figures. Trial selection never depends on a score."""

import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation

from orchestrator.report import charts
from orchestrator.report.axis_charts import draw_axis_charts
from orchestrator.report.frames import Results
from orchestrator.report.loss_figure import draw_loss_figure
from orchestrator.report.rendering import FIGURE_STYLE, RenderedFigure, render_figure
from orchestrator.report.search_figures import draw_search_figures
from orchestrator.report.variants import SummaryIndex, Variant
from popseg_datasets.source import IGNORE

_MAX_EXAMPLES = 8
_MAX_NAMED_CLASSES = 30


def draw_figures(results: Results, curves: pd.DataFrame, steps: pd.DataFrame | None) -> list[RenderedFigure]:
    """`curves` is from `load_stage_records`, and `steps` from `summarize_steps` if the run is incremental."""
    summary = SummaryIndex(results)
    with matplotlib.rc_context(FIGURE_STYLE):
        figures = [
            *draw_search_figures(results.run),
            *([] if steps is None else charts.draw_step_chart(summary, steps)),
            *draw_axis_charts(summary),
            *charts.draw_shot_chart(summary),
            *draw_loss_figure(results, summary, curves),
        ]
        for few_shot, suffix in ((True, ""), (False, "-supervised")):
            if not (trials := _select_trials(results, summary, few_shot)).empty:
                figures += _draw_predictions(results, summary, trials, suffix)
                first_fold_trials = next(iter(trials.groupby("fold", dropna=False, sort=False)))[1]
                figures += (
                    [_draw_confusion_change(results, summary, first_fold_trials.head(2))] if few_shot else []
                )
                figures.append(_draw_cosines(results, summary, first_fold_trials.head(4), suffix))
    return figures


def _select_trials(results: Results, summary: SummaryIndex, few_shot: bool) -> pd.DataFrame:
    """Returns one finished trial per fold and method, in priority order.

    It is the last step of the variant nearest the recipe, at the shot nearest 5.
    """
    trials = results.trials[(results.trials["shot"].notna() == few_shot) & results.trials["is_last_step"]]
    trials = trials[trials["base_score_key"].isin(results.run_directory.list_finished_keys("scores"))]
    if few_shot and not trials.empty:
        trials = trials[trials["shot"] == min(trials["shot"].unique(), key=lambda shot: abs(shot - 5))]
    trials = trials[trials["seed"] == trials["seed"].min()]
    variants = list(map(Variant.from_row, trials.itertuples()))
    references = summary.select_reference_variants(variants)
    trials = trials[np.array([variant == references[variant.method] for variant in variants], bool)]
    priorities = [results.methods[method].priority for method in trials["method"]]
    return trials.assign(priority=priorities).sort_values(["fold", "priority"], kind="stable")


def _split_classes(results: Results, trial: Any) -> tuple[list[int], list[int]]:
    """Returns the base and the novel class ids of `trial`, in the order of its logit channels."""
    dataset = results.run["dataset"]
    novel = [] if pd.isna(trial.fold) else dataset["folds"][trial.fold]
    return [class_id for class_id in range(len(dataset["classes"])) if class_id not in novel], novel


def _wrap_label(summary: SummaryIndex, trial: Any, line_length: int = 40) -> str:
    label = summary.format_label(Variant.from_row(trial))
    return textwrap.fill(label, line_length, max_lines=3, break_long_words=False, break_on_hyphens=False)


def _describe_trial(trial: Any) -> str:
    return f"seed {trial.seed}" if pd.isna(trial.shot) else f"{trial.shot}-shot, seed {trial.seed}"


def _build_palette(classes_by_area: np.ndarray, has_background: bool) -> np.ndarray:
    """Returns RGB colors by class id. The largest classes get the most distinct colors; IGNORE is white."""
    paired = matplotlib.colormaps["tab20"](range(20), bytes=True)[:, :3]
    colors = np.concatenate(
        [paired[::2], paired[1::2], matplotlib.colormaps["tab20b"](range(20), bytes=True)[:, :3]]
    )
    palette = np.full((IGNORE + 1, 3), 255, np.uint8)
    palette[classes_by_area] = np.resize(colors, (len(classes_by_area), 3))
    if has_background:
        palette[0] = 32
    return palette


def _build_offset(figure: Figure, x_points: float, y_points: float) -> ScaledTranslation:
    return ScaledTranslation(x_points / 72, y_points / 72, figure.dpi_scale_trans)


def _draw_predictions(
    results: Results, summary: SummaryIndex, trials: pd.DataFrame, suffix: str
) -> Iterator[RenderedFigure]:
    class_names = results.run["dataset"]["classes"]
    methods = list(trials.sort_values("priority", kind="stable")["method"].unique()[:2])
    examples = []  # (example index, trial, image, [ground truth, each method's prediction])
    for _, group in trials[trials["method"].isin(methods)].groupby("fold", dropna=False):
        first = group.iloc[0]
        if len(group) == len(methods):
            labels = [_wrap_label(summary, trial, 18) for trial in group.itertuples()]
            base, predicted = (
                results.read_arrays(first.base_score_key),
                [results.read_arrays(key) for key in group["key"]],
            )
            for example_index in range(sum(name.startswith("photo") for name in base)):
                masks = [
                    base[f"truth{example_index}"],
                    *(arrays[f"prediction{example_index}"] for arrays in predicted),
                ]
                # A prediction of a class that is not scored counts as background.
                masks = [
                    np.where(np.isin(mask, [*results.scored_classes, IGNORE]), mask, 0) for mask in masks
                ]
                examples.append((example_index, first, base[f"photo{example_index}"], masks))
    examples = sorted(examples, key=lambda example: example[0])[:_MAX_EXAMPLES]
    if not examples:
        return
    class_areas = np.sum(
        [np.bincount(m.ravel(), minlength=IGNORE + 1) / m.size for *_, masks in examples for m in masks], 0
    )
    classes_by_area = np.argsort(-class_areas[: len(class_names)], kind="stable")
    palette = _build_palette(classes_by_area, has_background=class_names[0] == "background")
    figure = Figure((max(1.35 * len(examples), 6), 1.2 * (2 + len(methods)) + 0.9), layout="constrained")
    axes = figure.subplots(2 + len(methods), len(examples), squeeze=False)
    for column, (_, trial, input_image, masks) in zip(axes.T, examples, strict=True):
        for axis, image in zip(column, [input_image, *(palette[mask] for mask in masks)], strict=True):
            axis.imshow(image, interpolation="nearest" if image is not input_image else None)
            axis.set_axis_off()
        novel = [class_names[c] for c in _split_classes(results, trial)[1] if (masks[0] == c).mean() > 0.005]
        column[0].set_title("novel: " + ",\n".join(novel[:2]) if novel else "", fontsize=8, y=1)
    for axis, label in zip(axes[:, 0], ["Image", "Truth", *labels], strict=True):
        axis.set_axis_on()
        axis.set(xticks=[], yticks=[], frame_on=False, ylabel=label)
    legend_classes = sorted(c for c in classes_by_area[:24] if class_areas[c] > 0.01)
    patches = [Patch(color=palette[c] / 255) for c in legend_classes]
    figure.legend(
        patches,
        [class_names[c] for c in legend_classes],
        loc="outside lower center",
        ncols=max(len(examples) - 2, 3),
        frameon=False,
    )
    caption = (
        f"Predictions beside the truth ({_describe_trial(first)}). "
        "The images are chosen by their labels alone."
    )
    yield render_figure(f"predictions{suffix}", caption, figure)


def _draw_class_matrix(
    axis: Any, matrix: np.ndarray, results: Results, trial: Any, title: str, **image_options: Any
) -> Any:
    """Draws the scored classes of `matrix`, with lines before the first novel class.

    `matrix` is in channel order, and may end before the novel classes that the model has not learned.
    """
    base, novel = _split_classes(results, trial)
    class_ids = np.array([*base, *novel][: len(matrix)])
    channels = np.flatnonzero(np.isin(class_ids, results.scored_classes))
    image = axis.imshow(matrix[np.ix_(channels, channels)], interpolation="none", **image_options)
    # Text artists are several times faster to create, lay out and draw than tick labels.
    axis.xaxis.set_visible(False)
    axis.yaxis.set_visible(False)
    below = axis.get_xaxis_transform() + _build_offset(axis.figure, 0, -3.5)
    left = axis.get_yaxis_transform() + _build_offset(axis.figure, -3.5, 0)
    class_names = results.run["dataset"]["classes"]
    names = [class_names[class_id] for class_id in class_ids[channels] if len(channels) <= _MAX_NAMED_CLASSES]
    # Only these decide the margins, so the layout skips the rest.
    longest_names = sorted(names, key=len)[-2:]
    for channel, name in enumerate(names):
        style = {"size": 6, "in_layout": name in longest_names}
        axis.text(channel, 0, name, transform=below, rotation=90, ha="center", va="top", **style)
        axis.text(0, channel, name, transform=left, ha="right", va="center", **style)
    axis.spines[:].set_visible(True)
    axis.set_title(title, fontsize=9, y=1)  # An explicit `y` skips the automatic title placement.
    if novel:
        boundary = np.sum(channels < len(base)) - 0.5
        axis.axhline(boundary, color="0.3", linewidth=0.6)
        axis.axvline(boundary, color="0.3", linewidth=0.6)
    return image


def _draw_confusion_change(results: Results, summary: SummaryIndex, trials: pd.DataFrame) -> RenderedFigure:
    first = trials.iloc[0]
    base, novel = _split_classes(results, first)

    def read_confusion_percent(key: str) -> np.ndarray:
        confusion = results.read_arrays(key)["confusion"][-1][np.ix_(base + novel, base + novel)]
        return 100 * confusion / np.maximum(confusion.sum(1, keepdims=True), 1)

    figure = Figure((11, 3.5 * len(trials)), layout="constrained")
    for axes, trial in zip(figure.subplots(len(trials), 3, squeeze=False), trials.itertuples(), strict=True):
        label, before, after = (
            _wrap_label(summary, trial),
            read_confusion_percent(trial.base_score_key),
            read_confusion_percent(trial.key),
        )
        _draw_class_matrix(
            axes[0], before, results, trial, f"{label}\nafter base training", cmap="Blues", vmin=0, vmax=100
        )
        after_image = _draw_class_matrix(
            axes[1], after, results, trial, "after the update", cmap="Blues", vmin=0, vmax=100
        )
        change_image = _draw_class_matrix(
            axes[2], after - before, results, trial, "change", cmap="RdBu", vmin=-100, vmax=100
        )
        figure.colorbar(after_image, ax=axes[1], shrink=0.7)
        figure.colorbar(change_image, ax=axes[2], shrink=0.7)
    caption = (
        f"Where each true class (a row) is predicted (a column), in percent of its pixels: "
        f"fold {first.fold}, {_describe_trial(first)}. The novel classes lie beyond the lines."
    )
    caption += " After base training, their pixels are not scored yet." * results.is_incremental
    return render_figure("confusion", caption, figure)


def _draw_cosines(
    results: Results, summary: SummaryIndex, trials: pd.DataFrame, suffix: str
) -> RenderedFigure:
    first = trials.iloc[0]
    base, novel = _split_classes(results, first)
    figure = Figure((3.1 * len(trials) + 0.8, 3.7), layout="constrained")
    axes = figure.subplots(1, len(trials), squeeze=False)[0]
    for axis, trial in zip(axes, trials.itertuples(), strict=True):
        cosines = results.read_arrays(trial.key)["cosines"].astype(float)
        has_vector = (cosines.diagonal() > 0) & np.isin(
            (base + novel)[: len(cosines)], results.scored_classes
        )
        pairs = np.outer(has_vector, has_vector) & ~np.eye(len(cosines), dtype=bool)
        title = f"{_wrap_label(summary, trial)}\nmean |cos| {np.abs(cosines[pairs]).mean():.3f}"
        image = _draw_class_matrix(axis, cosines, results, trial, title, cmap="RdBu", vmin=-1, vmax=1)
    figure.colorbar(image, ax=axes, shrink=0.7)
    fold_text = "" if pd.isna(first.fold) else f"fold {first.fold}, "
    trial_text = f"{fold_text}{_describe_trial(first)}"
    caption = f"Cosines between prototypes, or between a linear classifier's rows: {trial_text}."
    return render_figure(
        f"cosines{suffix}", caption + " A residual background has none." * (not suffix), figure
    )
