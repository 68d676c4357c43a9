"""Selects one trial of a run directory, and describes it as the origin of a model."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.api.model import ModelOrigin
from orchestrator.errors import InputError
from orchestrator.evaluation.scores import read_trial_scores
from orchestrator.planning.jobs import ScoreJob
from orchestrator.storage.run_directory import RunDirectory

_COORDINATES = ("method", "fold", "shot", "seed", "lam", "tau", "step")


def select_trial(
    entries: Sequence[dict[str, Any]], run_directory: RunDirectory, columns: Mapping[str, Any], *, base: bool
) -> dict[str, Any]:
    """Returns the finished entry of run.json with `columns`. With `base`, only its base must be unique."""
    finished, key_field = run_directory.list_finished_keys("scores"), "base_score_key" if base else "key"
    rows = [entry | entry.get("axes", {}) for entry in entries if entry[key_field] in finished]
    if not columns.keys() & {"key", "step"}:
        rows = [row for row in rows if row.get("is_last_step", True)]
    matches = [row for row in rows if all(_is_equal(row.get(name), value) for name, value in columns.items())]
    if not matches:
        raise InputError(
            f"{run_directory.path} has no finished trial with {columns or 'any settings'}. "
            "See trials.parquet."
        )
    if len(distinct := list({row[key_field]: row for row in matches}.values())) > 1:
        names = dict.fromkeys([*_COORDINATES, *(axis for row in distinct for axis in row.get("axes", {}))])
        differing = [name for name in names if len({repr(row.get(name)) for row in distinct}) > 1]
        options = [
            {"lam": "lambda"}.get(name, name) if name in _COORDINATES else f"--grid {name}"
            for name in differing
        ]
        noun = "base models" if base else "trials"
        raise InputError(f"{len(distinct)} {noun} fit. Choose one by its {', '.join(options)}.")
    return matches[0]


def _is_equal(stored: Any, given: Any) -> bool:
    if isinstance(stored, float) and isinstance(given, str):  # YAML reads 1e-3 as text.
        with suppress(ValueError):
            return stored == float(given)
    return stored == given


def describe_origin(
    record: Mapping[str, Any], entry: Mapping[str, Any], job: ScoreJob, run_directory: RunDirectory
) -> ModelOrigin:
    scores = read_trial_scores(job, run_directory, record["dataset"]["has_background"])
    if job.base.novel and not job.update:
        scores = {"base_miou": scores["base_miou"]}
    return ModelOrigin(
        run=str(run_directory.path),
        key=job.key,
        dataset=record["dataset"]["name"],
        protocol=record["protocol"],
        method=entry["method"],
        fold=entry["fold"],
        shot=job.update.shot if job.update else None,
        seed=job.update.seed if job.update else job.base.training.seed,
        step=entry.get("step") if job.update else None,
        scores={name: value for name, value in scores.items() if not math.isnan(value)},
    )
