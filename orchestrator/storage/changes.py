"""Explains why the finished trials of a run directory do not serve a new plan."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.experiment.layers import flatten_settings
from orchestrator.planning.jobs import BaseJob, Job, UpdateJob
from orchestrator.planning.plan import Trial
from orchestrator.storage.run_directory import RunDirectory

_MAX_LISTED_CHANGES = 8
_INPUT_NAMES = {
    "train_fingerprint": "the training images or masks",
    "val_fingerprint": "the validation images or masks",
    "supports.fingerprint": "the candidate supports or their lists",
    "supports.benchmark": "whether the data is the whole benchmark",
    "class_count": "the classes",
    "novel": "the fold's novel classes",
    "imported_sha256": "the weights of base_model",
    "head.kind": "the method's source code",
    "adapter": "the method's source code",
    "version": "popseg's version",
}
_SETTING_NAMES = {
    "supports.min_area": "update.min_area",
    "new_class_count": "incremental.classes_per_step",
    "rehearsal": "incremental.rehearsal",
}
_STRUCTURAL_FIELDS = (
    "base",
    "update",
    "parent",
    "previous",
    "shot",
    "seed",
    "episode_shots",
    "supports.listed",
)


def describe_changes(trials: Sequence[Trial], run_directory: RunDirectory) -> list[str]:
    """Returns one line for each setting or input in which unfinished `trials` differ from finished ones.

    One trial of each method and fold is compared with a finished trial of the previous sweep that `trials`
    no longer include. So a sweep that only adds trials has no changes.
    """
    if not (run_directory.path / "run.json").exists():
        return []
    finished_keys, planned_keys = run_directory.list_finished_keys("scores"), {t.score.key for t in trials}
    superseded = defaultdict(list)
    for entry in run_directory.read_run()["trials"]:
        if entry["key"] in finished_keys and entry["key"] not in planned_keys:
            superseded[entry["method"], entry["fold"]].append(entry)
    methods_by_change: dict[str, dict[str, None]] = defaultdict(dict)
    for trial in (trial for trial in trials if trial.score.key not in finished_keys):
        if entries := superseded.pop((trial.method, trial.fold), None):
            closest = max(entries, key=lambda entry: _count_equal_coordinates(entry, trial))
            for change in _compare_jobs(trial.score, closest["key"], trial, run_directory):
                methods_by_change[change][trial.method] = None
    lines = [f"  {change} ({', '.join(methods)})" for change, methods in methods_by_change.items()]
    if len(lines) > _MAX_LISTED_CHANGES:
        lines[_MAX_LISTED_CHANGES:] = [f"  and {len(lines) - _MAX_LISTED_CHANGES} more"]
    return [f"Finished trials in {run_directory.path} are kept but not reused. Changed:", *lines] * bool(
        lines
    )


def _count_equal_coordinates(entry: Mapping[str, Any], trial: Trial) -> int:
    names = ("shot", "seed", "lam", "tau", "step", "axes")
    return sum(entry.get(name) == getattr(trial, name) for name in names)


def _compare_jobs(job: Job, stored_key: str, trial: Trial, run_directory: RunDirectory) -> Iterator[str]:
    """Yields the differences between `job` with its dependencies, and the stored job with its own."""
    if job.key == stored_key or not (run_directory.path / job.kind / stored_key / "manifest.json").exists():
        return
    stored = run_directory.read_stored_manifest(job.kind, stored_key)["job"]
    defaults = {name: getattr(type(job), name) for name in job.optional_fields}
    old, new = (
        flatten_settings(json.loads(json.dumps(defaults | description)))
        for description in (stored, job.description)
    )
    changed = [key for key in new if key in old and old[key] != new[key] and key not in _STRUCTURAL_FIELDS]
    if trial.fold is None:  # A fully supervised trial's seed is that of its base job.
        changed = [key for key in changed if key != "training.seed"]
    for key in changed:
        if key == "supports.fingerprint" and new[key] == trial.score.base.train_fingerprint:
            yield _INPUT_NAMES["train_fingerprint"]
        elif key in _INPUT_NAMES:
            yield _INPUT_NAMES[key]
        else:
            yield f"{_get_setting_name(job, key)}: {json.dumps(old[key])} -> {json.dumps(new[key])}"
    for name in ("base", "parent", "update"):
        if job.kind != "updates" and (dependency := getattr(job, name, None)) and stored.get(name):
            yield from _compare_jobs(dependency, stored[name], trial, run_directory)


def _get_setting_name(job: Job, key: str) -> str:
    section, _, name = key.partition(".")
    if isinstance(job, UpdateJob) and section in ("training", "options"):
        return f"{'update' if section == 'training' else job.spec.section}.{name}"
    if isinstance(job, BaseJob) and section in ("training", "head"):
        return f"{'base' if section == 'training' and not job.parent else job.spec.section}.{name}"
    if isinstance(job, BaseJob) and key == "triplet.weight":
        return "triplet.base_weight"
    return _SETTING_NAMES.get(key, key)
