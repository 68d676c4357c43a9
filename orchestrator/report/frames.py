"""The tables of trials and classes, derived from the confusion matrices of the finished trials."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from orchestrator.config.method_record import MethodRecord
from orchestrator.config.methods import describe_builtin_methods
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.errors import InputError
from orchestrator.evaluation import metrics
from orchestrator.report.axes import build_setting_column, encode_axes
from orchestrator.report.summary import (
    BASE_BEFORE_COLUMN,
    BEST_ON_VAL_COLUMNS,
    MIOU_COLUMNS,
    ONE_WAY_COLUMN,
    summarize_trials,
)
from orchestrator.storage.files import open_arrays
from orchestrator.storage.run_directory import PARQUET_FILES, RunDirectory
from popseg_datasets.threads import map_files

_PLAN_DTYPES = {
    "key": "str",
    "base_key": "str",
    "base_score_key": "str",
    "method": "str",
    "fold": "Int64",
    "shot": "Int64",
    "seed": "int64",
    "lam": "float64",
    "tau": "float64",
    "step": "Int64",
}
_MANIFEST_DTYPES = {
    "support_ids": object,
    "scarce_classes": object,
    "seconds": float,
    "base_seconds": float,
    "evaluation_seconds": float,
    "versions": "str",
    "commit": "str",
    "hardware": "str",
    "update_key": "str",
}
_CLASS_ROW_COLUMNS = ["key", "method", "fold", "shot", "seed", "lam", "tau", "step"]


@dataclass(frozen=True)
class Results:
    run_directory: RunDirectory
    run: dict[str, Any]
    planned: pd.DataFrame
    trials: pd.DataFrame
    """The finished rows of `planned`. An incremental trial has a row for each step."""
    classes: pd.DataFrame
    summary: pd.DataFrame
    """A row for each cell, at its last step."""
    methods: Mapping[str, MethodRecord]
    """The record of every built-in or planned method, by method name."""

    @property
    def axis_keys(self) -> list[str]:
        return list_axis_keys(self.run)

    @property
    def is_incremental(self) -> bool:
        return PROTOCOLS[self.run["protocol"]].incremental

    @property
    def scored_classes(self) -> Sequence[int]:
        return list_scored_classes(self.run)

    def read_arrays(self, score_key: str) -> dict[str, np.ndarray]:
        with open_arrays(self.run_directory.path / "scores" / score_key / "scores.npz") as arrays:
            return dict(arrays)

    def render_parquet(self) -> dict[str, bytes]:
        frames = zip(PARQUET_FILES, (self.trials, self.classes, self.summary), strict=True)
        return {name: frame.to_parquet(index=False) for name, frame in frames}


class ScoredTrials(NamedTuple):
    trials: pd.DataFrame
    counts: np.ndarray
    """The pixel counts [3, trials, K] of `metrics.count_class_pixels`."""
    is_novel: np.ndarray


def list_axis_keys(run: Mapping[str, Any]) -> list[str]:
    return list(run.get("grid") or ())


def list_scored_classes(run: Mapping[str, Any]) -> Sequence[int]:
    return sorted(run["dataset"].get("scored_classes") or range(len(run["dataset"]["classes"])))


def load_results(run_directory: RunDirectory) -> Results:
    run = run_directory.read_run()
    planned = build_plan_frame(run)
    scored = load_trials(run_directory, run, planned, run_directory.list_finished_keys("scores"))
    classes = _build_class_frame(run, scored)
    summary = summarize_trials(planned, scored.trials, list_axis_keys(run))
    return Results(run_directory, run, planned, scored.trials, classes, summary, _read_method_records(run))


def build_plan_frame(run: Mapping[str, Any]) -> pd.DataFrame:
    """Returns a row for each trial of `run`, with a column for each grid axis."""
    planned = pd.DataFrame(run["trials"], columns=list(_PLAN_DTYPES)).astype(_PLAN_DTYPES)
    planned.insert(3, "dataset", pd.Series(run["dataset"]["name"], planned.index, "str"))
    planned.insert(4, "recipe", pd.Series(run["recipe"], planned.index, "str"))
    planned.insert(5, "protocol", run["protocol"])
    planned["is_last_step"] = np.array([trial.get("is_last_step", True) for trial in run["trials"]], bool)
    planned["precision"] = run["precision"]
    axes = [trial.get("axes") or {} for trial in run["trials"]]
    planned["axes"] = pd.Series(map(encode_axes, axes), dtype="str")
    for key in list_axis_keys(run):
        default = run["precision"] if key == "precision" else None
        planned[key] = build_setting_column([values.get(key, default) for values in axes])
    return planned


def load_trials(
    run_directory: RunDirectory, run: Mapping[str, Any], planned: pd.DataFrame, finished_keys: set[str]
) -> ScoredTrials:
    """Returns the rows of `planned` that are in `finished_keys`, with their scores and manifest fields."""
    class_names = run["dataset"]["classes"]
    trials = planned[planned["key"].isin(finished_keys)].reset_index(drop=True)
    is_novel = np.zeros((len(trials), len(class_names)), bool)
    for fold, novel in enumerate(run["dataset"]["folds"]):
        is_novel[np.ix_((trials["fold"] == fold).to_numpy(bool, na_value=False), novel)] = True

    counts = np.zeros((3, len(trials), len(class_names)), np.int64)
    best_counts, one_way, manifests = np.zeros_like(counts), np.full(len(trials), np.nan), []
    for row, (manifest, confusions, overlaps) in enumerate(read_scores(run_directory, list(trials["key"]))):
        one_way[row] = metrics.average_classes(metrics.compute_percent(*overlaps.T))
        snapshot_counts = metrics.count_class_pixels(confusions)
        counts[:, row] = snapshot_counts[:, -1]
        if len(confusions) > 1:
            best_snapshot = metrics.average_classes(metrics.compute_iou(snapshot_counts)).argmax()
            best_counts[:, row] = snapshot_counts[:, best_snapshot]
        manifests.append(_select_manifest_fields(manifest, class_names))

    def summarize_counts(class_counts: np.ndarray) -> dict[str, np.ndarray]:
        protocol, has_background = PROTOCOLS[run["protocol"]], run["dataset"]["has_background"]
        return metrics.summarize_scores(class_counts, is_novel, protocol, has_background)

    scores = summarize_counts(counts)
    base_counts = _count_base_model_pixels(run_directory, trials, finished_keys, len(class_names))
    scores[BASE_BEFORE_COLUMN] = summarize_counts(base_counts)["base_miou"]
    if best_counts.any():
        best = summarize_counts(best_counts)
        scores |= {column: best[name] for column, name in zip(BEST_ON_VAL_COLUMNS, MIOU_COLUMNS, strict=True)}
    if not np.isnan(one_way).all():
        scores[ONE_WAY_COLUMN] = one_way
    manifest_frame = pd.DataFrame(manifests, columns=list(_MANIFEST_DTYPES)).astype(_MANIFEST_DTYPES)
    return ScoredTrials(pd.concat([trials, pd.DataFrame(scores), manifest_frame], axis=1), counts, is_novel)


def _select_manifest_fields(manifest: dict[str, Any], class_names: Sequence[str]) -> dict[str, Any]:
    return {name: manifest.get(name) for name in _MANIFEST_DTYPES} | {
        "scarce_classes": [
            f"{class_names[int(c)]}: {kind}" for c, kind in manifest["scarce_classes"].items()
        ],
        "versions": json.dumps(manifest["versions"]),
        "update_key": manifest["job"]["update"],
    }


def _count_base_model_pixels(
    run_directory: RunDirectory, trials: pd.DataFrame, finished_keys: set[str], class_count: int
) -> np.ndarray:
    """Returns the counts [3, trials, K] of each few-shot trial's base model, or zeros if it has no score."""
    row_indices = trials[trials["shot"].notna()].reindex(trials.index).groupby("base_score_key").indices
    keys = [key for key in row_indices if key in finished_keys]
    counts = np.zeros((3, len(trials), class_count), np.int64)
    for key, (_, confusions, _) in zip(keys, read_scores(run_directory, keys), strict=True):
        counts[:, row_indices[key]] = metrics.count_class_pixels(confusions[-1:])
    return counts


def _build_class_frame(run: Mapping[str, Any], scored: ScoredTrials) -> pd.DataFrame:
    class_ids, trials = np.array(list_scored_classes(run)), scored.trials
    counts, row_class_ids = scored.counts[..., class_ids], np.tile(class_ids, len(trials))
    rows = trials[[*_CLASS_ROW_COLUMNS, *list_axis_keys(run)]].take(trials.index.repeat(len(class_ids)))
    return rows.reset_index(drop=True).assign(
        class_id=row_class_ids,
        class_name=pd.Series(run["dataset"]["classes"]).take(row_class_ids).reset_index(drop=True),
        novel=scored.is_novel[:, class_ids].ravel(),
        iou=metrics.compute_iou(counts).ravel(),
        accuracy=metrics.compute_accuracy(counts).ravel(),
        correct_pixels=counts[0].ravel(),
        true_pixels=counts[1].ravel(),
        predicted_pixels=counts[2].ravel(),
    )


def _read_method_records(run: dict[str, Any]) -> dict[str, MethodRecord]:
    """Returns the built-in records, overridden by those in `run`, and defaults for other planned methods."""
    recorded = {name: MethodRecord(**fields) for name, fields in run.get("methods", {}).items()}
    methods = describe_builtin_methods() | recorded
    for trial in run["trials"]:
        if trial["method"] not in methods:
            methods[trial["method"]] = MethodRecord(trial["method"], few_shot=trial["shot"] is not None)
    return methods


def read_scores(
    run_directory: RunDirectory, keys: list[str]
) -> Iterator[tuple[dict[str, Any], np.ndarray, np.ndarray]]:
    """Yields the manifest, confusion matrices and one-way overlaps of each of `keys`.

    The reads are concurrent, because each takes two round trips on S3.
    """
    return map_files(partial(_read_score, run_directory), keys, "", lambda *progress: None)


def _read_score(run_directory: RunDirectory, key: str) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    path = run_directory.path / "scores" / key
    try:
        with open_arrays(path / "scores.npz") as arrays:
            return json.loads((path / "manifest.json").read_bytes()), arrays["confusion"], arrays["one_way"]
    except (OSError, EOFError, ValueError, KeyError, BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it and run the sweep again.") from error
