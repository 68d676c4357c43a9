"""The entry points of Ray's workers. PyTorch is imported late: Ray's helper processes load this too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import ray

from orchestrator.cluster.node_health import is_node_fault, raise_if_node_is_excluded
from orchestrator.cluster.progress import ProgressClient
from orchestrator.errors import InputError
from orchestrator.evaluation.shards import Shard, merge_shards, plan_passes
from orchestrator.execution.job_runner import JobRunner
from orchestrator.planning.jobs import BaseJob, UpdateJob
from orchestrator.planning.plan import Trial
from orchestrator.runtime.node import localize_workspace
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from orchestrator.runtime.device import Runtime

MAX_RAY_RESTARTS = 1
"""Restarts by Ray itself, which are fast. After those, the driver decides whether to retry."""


@dataclass(frozen=True)
class WorkerContext:
    workspace_ref: ray.ObjectRef
    """In the object store, as a large data set's index would slow every message that carried it."""
    run_directory: RunDirectory
    report: ProgressClient
    on_gpu: bool
    local: bool
    health_actor: Any
    """A `NodeHealthActor`, or None on a single machine."""

    def check_run_directory(self) -> None:
        if not (self.run_directory.path / "run.json").exists():  # The node may have joined after the start.
            raise InputError(
                f"A node cannot see {self.run_directory.path}. Mount it there, or use s3://BUCKET/PREFIX"
            )

    def start_runtime(self, thread_count: int) -> tuple[Workspace, Runtime]:
        import torch

        from orchestrator.runtime.device import Runtime

        device = torch.device("cpu")
        if self.on_gpu:
            from ray.air._internal.torch_utils import get_devices

            from orchestrator.config.gpu_support import check_gpu_support

            check_gpu_support()
            device = get_devices()[0]
        return _fetch_workspace(self.workspace_ref, self.local), Runtime.start(
            device, thread_count, self.report
        )


@lru_cache(maxsize=1)
def _fetch_workspace(reference: ray.ObjectRef, local: bool) -> Workspace:
    workspace: Workspace = ray.get(reference)
    return workspace if local else localize_workspace(workspace, lambda *progress: None)


@contextmanager
def _open_job_runner(context: WorkerContext, thread_count: int) -> Iterator[JobRunner]:
    """Raises `NodeError` if this node fails at start-up or in a job, and another can take its jobs."""

    def inspect_error(error: Exception) -> None:
        if is_node_fault(error, context.run_directory):
            raise_if_node_is_excluded(context.health_actor, error)

    runner = JobRunner(context.run_directory, partial(context.start_runtime, thread_count), inspect_error)
    if context.health_actor:
        raise_if_node_is_excluded(context.health_actor)
        try:
            context.check_run_directory()
            runner.start_runtime()
        except Exception as error:  # On the last usable node, each job repeats this and fails with its cause.
            raise_if_node_is_excluded(context.health_actor, error)
            context.check_run_directory()  # Without it, no failure could be recorded.
    with context.report.follow_checkpoint_requests():
        yield runner


def train_bases(
    jobs: Sequence[BaseJob], names: Mapping[str, str], context: WorkerContext, thread_count: int
) -> None:
    with _open_job_runner(context, thread_count) as runner:
        runner.train_bases(jobs, names)


def run_updates(
    jobs: Sequence[UpdateJob], names: Mapping[str, str], context: WorkerContext, thread_count: int
) -> None:
    with _open_job_runner(context, thread_count) as runner:
        runner.run_updates(jobs, names)


def score_shards(shards: Sequence[Shard], context: WorkerContext, thread_count: int) -> None:
    with _open_job_runner(context, thread_count) as runner:
        runner.score_shards(shards)


def run_trial(
    trial: Trial,
    lock_job: Callable[[str], AbstractContextManager[None]],
    context: WorkerContext,
    thread_count: int,
) -> None:
    """Runs the jobs that `trial` still lacks. `lock_job` keeps other workers from a job's key meanwhile."""
    if context.run_directory.is_done(trial.score):
        return
    with _open_job_runner(context, thread_count) as runner:
        _run_trial_jobs(trial, lock_job, runner)


def _run_trial_jobs(
    trial: Trial, lock_job: Callable[[str], AbstractContextManager[None]], runner: JobRunner
) -> None:
    job, run_directory = trial.score, runner.run_directory
    for base in job.base.lineage:
        with lock_job(base.key):
            runner.train_bases([base], {base.key: trial.method})
    with lock_job(job.key):
        for step in job.update.lineage if job.update else ():
            if runner.can_start(step, step.previous or job.base):
                runner.run_updates([step], {step.key: trial.method})
        if runner.can_start(job, job.update or job.base):
            (shards,) = plan_passes([job], len(runner.start_runtime()[0].index.val), 1)
            runner.score_shards(shards)
            if run_directory.is_pending(job):
                merge_shards(shards, run_directory)
