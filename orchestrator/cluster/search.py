"""Ray Tune with Optuna and ASHA: each trial is a candidate, scored on one fold and seed after another."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from orchestrator.cluster import worker
from orchestrator.cluster.allocation import allocate_trial_resources
from orchestrator.cluster.dispatch import JobLockActor
from orchestrator.cluster.progress import start_driver_actor
from orchestrator.cluster.runner import open_runner
from orchestrator.cluster.session import Session
from orchestrator.cluster.tune import run_tuner
from orchestrator.errors import InputError
from orchestrator.evaluation.scores import read_trial_scores
from orchestrator.planning.plan import Trial
from orchestrator.planning.search_space import Candidate, Range, SearchSpace
from orchestrator.progress import ProgressReporter
from orchestrator.runtime.workspace import Workspace

_CANDIDATE_BAR = "Candidates"
_SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}


class _CandidateCallback(tune.Callback):
    def __init__(
        self, on_start: Callable[[Candidate], None], on_end: Callable[[], None], lock_actor: Any
    ) -> None:
        self._on_start, self._on_end, self._lock_actor = on_start, on_end, lock_actor

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, but the tuner is never restored.

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._on_start(dict(trial.config))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._lock_actor.release_locks.remote(trial.trial_id)
        self._on_end()

    on_trial_error = on_trial_complete


def run_candidates(
    space: SearchSpace,
    previous_candidates: Sequence[Candidate],
    new_count: int,
    record_candidate: Callable[[Candidate], None],
    workspace: Workspace,
    session: Session,
    reporter: ProgressReporter,
) -> list[str]:
    """Runs `previous_candidates` and `new_count` new ones, and returns the errors of lost workers.

    The previous candidates run first and report their stored scores, which restores Optuna and ASHA.
    """
    settings, allocation = space.settings, allocate_trial_resources(session.machine)
    candidate_count, finished_count = len(previous_candidates) + new_count, 0
    trials_per_candidate = len(space.plan_trials({}))
    searcher = OptunaSearch(
        {key: _build_distribution(values) for key, values in space.ranges.items()},
        metric="score",
        mode="max",
        points_to_evaluate=list(previous_candidates),
        # The offset keeps a resumed search from sampling the same candidates again.
        sampler=_SAMPLERS[settings.algorithm](seed=(settings.seed + len(previous_candidates)) % 2**32),
    )
    scheduler = ASHAScheduler(
        metric="score",
        mode="max",
        max_t=trials_per_candidate,
        grace_period=min(settings.first_rung, trials_per_candidate),
        reduction_factor=settings.keep_one_in,
    )

    def count_finished_candidate() -> None:
        nonlocal finished_count
        reporter.report_progress(_CANDIDATE_BAR, finished_count := finished_count + 1, candidate_count)

    with open_runner(workspace, {}, session, reporter) as runner:
        has_background = space.experiment.dataset_spec.has_background
        context, lock_actor = runner.context, start_driver_actor(JobLockActor)

        def run_candidate(candidate: Candidate) -> None:
            lock_job = partial(_lock_job, lock_actor, tune.get_context().get_trial_id())
            scores: list[float] = []
            trials: list[Trial] = []
            with suppress(InputError):  # Incompatible values, which the search results report.
                trials = space.plan_trials(candidate)
            for trial in trials:
                worker.run_trial(trial, lock_job, context, allocation.thread_count)
                if not context.run_directory.is_done(trial.score):
                    break
                scores.append(
                    read_trial_scores(trial.score, context.run_directory, has_background)[settings.metric]
                )
                tune.report({"score": sum(scores) / len(scores)})
            if len(scores) < trials_per_candidate:
                tune.report({"score": 0.0, "done": True})

        reporter.report_progress(_CANDIDATE_BAR, 0, candidate_count)
        callback = _CandidateCallback(record_candidate, count_finished_candidate, lock_actor)
        return run_tuner(
            run_candidate,
            allocation,
            None,
            [callback],
            # The driver does not retry a candidate, which must outlast a few failed nodes.
            max_restarts=worker.MAX_RAY_RESTARTS + (0 if session.local else 3),
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=candidate_count,
        )


def _build_distribution(values: Range | list[Any]) -> optuna.distributions.BaseDistribution:
    if isinstance(values, list):
        return optuna.distributions.CategoricalDistribution(values)
    if values.is_integer:
        return optuna.distributions.IntDistribution(int(values.low), int(values.high), log=values.log)
    return optuna.distributions.FloatDistribution(values.low, values.high, log=values.log)


@contextmanager
def _lock_job(lock_actor: Any, owner_id: str, key: str) -> Iterator[None]:
    while not ray.get(lock_actor.try_acquire.remote(key, owner_id)):
        time.sleep(0.5)
    try:
        yield
    finally:
        ray.get(lock_actor.release_locks.remote(owner_id))
