"""The search workflow: the default settings, the candidates, and then the winner's own sweep."""

import io
import json
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import yaml

from orchestrator.cluster.session import Session, open_session
from orchestrator.errors import InputError
from orchestrator.evaluation.scores import read_trial_scores
from orchestrator.experiment import layers
from orchestrator.experiment.experiment_file import collect_portable_settings
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.jobs import compute_digest
from orchestrator.planning.plan import select_methods
from orchestrator.planning.search_space import Candidate, SearchSpace
from orchestrator.progress import ProgressReporter
from orchestrator.report import open_digest_registry
from orchestrator.storage.files import write_atomically
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.workflows import prepare
from orchestrator.workflows.base_models import load_base_models
from orchestrator.workflows.sweep import WorkflowResult, check_default_directory, run_sweep_in_session

_HOLDOUT = 0.25


def run_search(experiment: Experiment, reporter: ProgressReporter) -> WorkflowResult:
    if experiment.grid:
        raise InputError("A search has no grid. Move its axes to search.space, as lists, or remove them.")
    experiment = load_base_models(experiment)
    settings, run_directory = experiment.settings, prepare.open_run_directory(experiment)
    if settings.data.support_lists:
        raise InputError(
            "A search holds out images that data.support_lists may name. Leave that setting out."
        )
    if (run_directory.path / "best.yaml").exists() and not (
        run_directory.path / "held-out" / "run.json"
    ).exists():
        raise InputError(
            f"{run_directory.path} holds no search, and its best.yaml would be lost. Change --out."
        )
    check_default_directory(experiment, run_directory)
    overrides = {
        "out": str(run_directory.path / "held-out"),
        "data.holdout": settings.data.holdout or _HOLDOUT,
    }
    held_out = experiment.apply_overrides(overrides)
    with open_session(settings) as session:
        space = SearchSpace(held_out, prepare.collect_job_inputs(held_out, session.machine))
        space.check_ranges()
        experiment.check_settings_are_read(select_methods(experiment))
        if (defaults := run_sweep_in_session(session, held_out, reporter)).failures:
            return defaults
        rows, errors = _evaluate_candidates(held_out, session, reporter)
        winner = max((row for row in rows if row["state"] == "complete"), key=lambda row: row["score"])
        best = experiment.apply_overrides(winner["settings"] | {"data.holdout": 0})
        experiment_file = _render_experiment_file(
            experiment, space.plan_trials({})[0].method, winner["settings"]
        )
        with open_digest_registry(run_directory) as digest_registry:
            digest_registry.write_files(
                {"search.parquet": _render_parquet(rows, winner), "best.yaml": experiment_file}
            )
        record = {"metric": settings.search.metric, "winner": winner["candidate"], "candidates": rows}
        text, failures = run_sweep_in_session(
            session, best, reporter, repeated_search=experiment, search=record
        )
    return WorkflowResult(f"{text}\nBest settings: {run_directory.path / 'best.yaml'}", errors + failures)


def _evaluate_candidates(
    held_out: Experiment, session: Session, reporter: ProgressReporter
) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns each candidate's row, starting with the default settings, and the error messages."""
    run_directory = prepare.open_run_directory(held_out)
    _, index = prepare.plan_with_data(held_out, session.machine, run_directory, reporter, warn=False)
    space = SearchSpace(held_out, prepare.collect_job_inputs(held_out, session.machine, index, run_directory))
    file, errors = run_directory.path / "candidates.json", []
    with run_directory.acquire_lock():
        stored = json.loads(file.read_bytes()) if file.exists() else {"candidates": [], "finished": None}
        state = compute_digest(
            [space.settings.model_dump(mode="json"), [trial.score.key for trial in space.plan_trials({})]]
        )

        # Earlier candidates that lie in these ranges still compete, but only those drawn from them count.
        ranges_key, earlier_count = (
            compute_digest(repr(space.ranges)),
            sum(map(space.contains_candidate, stored["candidates"])),
        )
        drawn_counts = stored.setdefault(
            "drawn", {ranges_key: earlier_count * (stored["finished"] in (state, None))}
        )

        def list_candidates() -> list[Candidate]:
            return [candidate for candidate in stored["candidates"] if space.contains_candidate(candidate)]

        def record_candidate(candidate: Candidate) -> None:
            if candidate not in stored["candidates"]:
                stored["candidates"].append(candidate)
                drawn_counts[ranges_key] = drawn_counts.get(ranges_key, 0) + 1
                write_atomically(file, json.dumps(stored).encode())

        if stored["finished"] != state:
            workspace = prepare.build_workspace(held_out, run_directory, index)
            session.start(run_directory.log_file)
            from orchestrator.cluster.search import run_candidates  # Imports Ray.

            run_directory.clear_failures()
            new_count = max(space.settings.trials - drawn_counts.get(ranges_key, 0), 0)
            errors = run_candidates(
                space, list_candidates(), new_count, record_candidate, workspace, session, reporter
            )
            write_atomically(file, json.dumps(stored | {"finished": None if errors else state}).encode())
        rows = [
            _build_candidate_row(candidate_index, each, space, run_directory)
            for candidate_index, each in enumerate([{}, *list_candidates()])
        ]
    return rows, [f"a candidate: {error}." for error in errors]


def _build_candidate_row(
    index: int, candidate: Candidate, space: SearchSpace, run_directory: RunDirectory
) -> dict[str, Any]:
    scores: list[float] = []
    failure = None
    try:
        for trial in space.plan_trials(candidate):
            if not run_directory.is_done(trial.score):
                jobs = [*trial.score.base.lineage, trial.score.update, trial.score]
                failure = next(filter(None, (job and run_directory.read_failure(job) for job in jobs)), None)
                break
            measured = read_trial_scores(
                trial.score, run_directory, space.experiment.dataset_spec.has_background
            )
            scores.append(measured[space.settings.metric])
    except InputError as error:
        failure = str(error)
    if any(map(math.isnan, scores)):
        raise InputError(
            f"The held-out images give no {space.settings.metric}. Change search.metric or data.holdout."
        )
    planned = len(space.plan_trials({}))
    return {
        "candidate": index,
        "settings": candidate,
        "state": "failed" if failure else "complete" if len(scores) == planned else "stopped",
        "score": sum(scores) / len(scores) if scores else None,
        "scores": scores,
        "planned": planned,
        "failure": failure,
    }


def _render_parquet(rows: Sequence[dict[str, Any]], winner: dict[str, Any]) -> bytes:
    frame = pd.DataFrame(rows).assign(winner=[row is winner for row in rows])
    settings = pd.DataFrame(frame.pop("settings").tolist()).convert_dtypes()
    mixed = settings.select_dtypes(object, exclude="str").columns
    frame.join(settings.astype(dict.fromkeys(mixed, str))).to_parquet(buffer := io.BytesIO(), index=False)
    return buffer.getvalue()


def _render_experiment_file(experiment: Experiment, method: str, winner: Candidate) -> bytes:
    """The winner's values go under `per_method`, so that no other method of a later sweep takes them."""
    given = collect_portable_settings(experiment)
    kept = {
        key: value for key, value in given.items() if not key.startswith("search.") and key != "data.holdout"
    }
    setting_of_axis = {"lambda": experiment.methods[method].lambda_setting, "tau": "contrast.tau"}
    tuned = {f"per_method.{method}.{setting_of_axis.get(key, key)}": value for key, value in winner.items()}
    for axis in setting_of_axis.keys() & winner.keys():
        kept.pop(axis, None)  # It would win over the setting that it stands for.
    return yaml.safe_dump(layers.merge_layers(kept, tuned), sort_keys=True, allow_unicode=True).encode()
