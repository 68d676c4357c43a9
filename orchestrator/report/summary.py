"""Averages trials over folds and seeds."""

from collections.abc import Sequence

import pandas as pd

from orchestrator.evaluation.metrics import compute_harmonic_mean

CELL_COLUMNS = ["method", "lam", "tau", "axes", "shot"]
"""The trials of one cell of a table differ only in fold and seed."""
MIOU_COLUMNS = ["base_miou", "novel_miou", "total_miou"]
BEST_ON_VAL_COLUMNS = [f"best_on_val_{name}" for name in MIOU_COLUMNS]
ONE_WAY_COLUMN = "one_way_miou"
BASE_BEFORE_COLUMN = "base_miou_before"
HARMONIC_OF_MEANS_COLUMN = "harmonic_of_means"
"""The harmonic mean of the averaged Base and Novel, whereas `harmonic_miou` averages each trial's."""

_METRIC_COLUMNS = (*MIOU_COLUMNS, "harmonic_miou", "macc", BASE_BEFORE_COLUMN, ONE_WAY_COLUMN)


def summarize_trials(
    planned: pd.DataFrame, trials: pd.DataFrame, axis_keys: Sequence[str] = (), *, by_step: bool = False
) -> pd.DataFrame:
    """Returns, for each cell, the mean and standard deviation over seeds of each seed's mean over folds.

    A cell with a missing trial is NaN: folds differ too much for a partial mean to be comparable.
    An incremental cell is its last step or, if `by_step` is true, has a row for each step.
    """
    metric_names = [name for name in (*_METRIC_COLUMNS, *BEST_ON_VAL_COLUMNS) if name in trials]
    scores = trials[["key", *metric_names]].drop_duplicates("key").assign(done=1)
    rows = (planned if by_step else planned[planned["is_last_step"]]).merge(scores, how="left", on="key")
    group_columns = ["dataset", "recipe", "protocol", *CELL_COLUMNS, *["step"] * by_step]
    cells = rows.groupby(group_columns, dropna=False, sort=False)
    summary = cells.agg(
        **{key: (key, "first") for key in axis_keys if key not in group_columns},
        **({} if by_step else {"step": ("step", "max")}),
        folds=("fold", "nunique"),
        seeds=("seed", "nunique"),
        planned=("key", "size"),
        trials=("done", "count"),
    ).reset_index()
    summary["complete"] = summary["trials"] == summary["planned"]

    cell_index = cells.ngroup()
    seed_means = rows[metric_names].groupby([cell_index, rows["seed"]]).mean(skipna=False)
    seed_means[HARMONIC_OF_MEANS_COLUMN] = compute_harmonic_mean(seed_means.base_miou, seed_means.novel_miou)
    by_cell = seed_means.groupby(level=0)
    means, stds = by_cell.mean(skipna=False), by_cell.std(skipna=False)
    means[HARMONIC_OF_MEANS_COLUMN] = compute_harmonic_mean(means.base_miou, means.novel_miou)
    statistics = {
        column: values[name] for name in means for column, values in ((name, means), (f"{name}_std", stds))
    }
    return pd.concat([summary, pd.DataFrame(statistics)], axis=1)
