"""all-trials.parquet: every finished trial of a run directory, whichever command planned it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from orchestrator.report.axes import build_setting_column
from orchestrator.report.frames import Results, build_plan_frame, load_trials
from orchestrator.report.history import read_earlier_runs
from orchestrator.report.stored_settings import read_manifests, read_trial_settings

_CONTEXT_FIELDS = ("dataset", "recipe", "protocol", "precision")


def load_all_trials(results: Results) -> pd.DataFrame:
    """Returns the latest command's trials, then the others, with a column for each setting that differs."""
    run_directory = results.run_directory
    finished_keys = run_directory.list_finished_keys("scores")
    earlier_runs = _merge_earlier_runs(results, finished_keys)
    frames = [results.trials.assign(is_latest=True)]
    for run in [*earlier_runs, *_describe_unrecorded_trials(results, earlier_runs, finished_keys)]:
        trials = load_trials(run_directory, run, build_plan_frame(run), finished_keys).trials
        frames.append(trials.assign(is_latest=False))
        if "fold" in run:
            frames[-1]["fold"] = pd.Series(run["fold"], trials.index, "Int64")
    if len(frames) == 1:
        return frames[0]
    trials = pd.concat(frames, ignore_index=True)
    columns = _build_setting_columns(results, trials)
    return pd.concat([trials.drop(columns=list(columns), errors="ignore"), pd.DataFrame(columns)], axis=1)


def _merge_earlier_runs(results: Results, finished_keys: set[str]) -> list[dict[str, Any]]:
    """Returns the finished trials that only earlier records name, in one record for each scoring context."""
    seen = {(trial["key"], trial["method"]) for trial in results.run["trials"]}
    trials_by_context = defaultdict(list)
    for run in read_earlier_runs(results.run_directory):
        context = json.dumps({field: run[field] for field in _CONTEXT_FIELDS})
        for trial in run["trials"]:
            if trial["key"] in finished_keys and (identity := (trial["key"], trial["method"])) not in seen:
                seen.add(identity)
                trials_by_context[context].append(trial)
    # `precision` is the only axis that fills a column of its own; `_build_setting_columns` adds the others.
    return [
        json.loads(context) | {"grid": {"precision": []}, "trials": trials}
        for context, trials in trials_by_context.items()
    ]


def _describe_unrecorded_trials(
    results: Results, earlier_runs: list[dict[str, Any]], finished_keys: set[str]
) -> Iterator[dict[str, Any]]:
    """Yields a record, with one `fold`, for each base model that has finished trials that no record names.

    Manifests name no method, recipe or data set, so those are null.
    """
    run_directory, dataset = results.run_directory, results.run["dataset"]
    recorded = [trial for run in (results.run, *earlier_runs) for trial in run["trials"]]
    other_keys = finished_keys - {trial["key"] for trial in recorded}
    if not other_keys - {trial["base_score_key"] for trial in recorded}:
        return
    scores = {
        key: manifest["job"] for key, manifest in read_manifests(run_directory, "scores", sorted(other_keys))
    }
    base_scores = {
        (job["base"], job["val_fingerprint"]): key for key, job in scores.items() if not job["update"]
    }
    update_keys = [job["update"] for job in scores.values() if job["update"]]
    updates = {
        key: manifest["job"] for key, manifest in read_manifests(run_directory, "updates", update_keys)
    }
    trials_by_base = defaultdict(list)
    for key, job in scores.items():
        update = updates.get(job["update"], {})
        trials_by_base[job["base"]].append(
            {"key": key, "base_key": job["base"], "shot": update.get("shot"), "seed": update.get("seed")}
            | {"base_score_key": base_scores.get((job["base"], job["val_fingerprint"]))}
        )

    fold_indices = {frozenset(novel): fold for fold, novel in enumerate(dataset["folds"])}
    for base_key, manifest in read_manifests(run_directory, "base", list(trials_by_base)):
        base, trials = manifest["job"], trials_by_base[base_key]
        if base["novel"]:  # The score of the base model itself is not a trial.
            trials = [trial | {"fold": 0} for trial in trials if trial["shot"]]
        else:
            trials = [trial | {"seed": base["training"]["seed"]} for trial in trials]
        has_same_classes = base["class_count"] == len(dataset["classes"])
        classes = dataset["classes"] if has_same_classes else list(map(str, range(base["class_count"])))
        if trials:
            yield {
                "dataset": dataset
                | {"name": None, "classes": classes, "folds": [base["novel"]] if base["novel"] else []},
                "recipe": None,
                "protocol": base["protocol"],
                "precision": base["precision"],
                "fold": fold_indices.get(frozenset(base["novel"])) if has_same_classes else None,
                "trials": trials,
            }


def _build_setting_columns(results: Results, trials: pd.DataFrame) -> dict[str, pd.Series]:
    """Returns a column for each grid axis, and for each setting that differs between trials of one method.

    A trial of an unknown method is compared with all other trials.
    """
    text_indices: dict[
        str, int
    ] = {}  # Most trials share their settings, so each distinct set is stored once.
    stored_settings = read_trial_settings(results.run_directory, list(trials["key"]))
    setting_indices = [
        text_indices.setdefault(json.dumps(settings | json.loads(axes)), len(text_indices))
        for settings, axes in zip(stored_settings, trials["axes"], strict=True)
    ]
    distinct_settings = list(map(json.loads, text_indices))
    groups = [None] * len(trials) if trials["method"].hasnans else trials["method"]
    values = defaultdict(set)
    for method, index in dict.fromkeys(zip(groups, setting_indices, strict=True)):
        for key, value in distinct_settings[index].items():
            values[method, key].add(repr(value))
    keys = [key for axes in trials["axes"].unique() for key in json.loads(axes)]
    keys += [key for (_, key), distinct_values in values.items() if len(distinct_values) > 1]
    return {
        key: build_setting_column([distinct_settings[index].get(key) for index in setting_indices])
        for key in dict.fromkeys(keys)
        if key != "precision"
    }
