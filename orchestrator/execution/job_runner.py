"""Runs each kind of job. The stages are imported late, because Ray's helper processes load this module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.errors import DivergedError
from orchestrator.evaluation.shards import Shard
from orchestrator.execution.failures import record_failures
from orchestrator.planning.jobs import BaseJob, Job, UpdateJob
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from orchestrator.runtime.device import Runtime


@dataclass(frozen=True)
class JobRunner:
    run_directory: RunDirectory
    start_runtime: Callable[[], tuple[Workspace, Runtime]]
    """Called for each job, which fails if this does."""
    inspect_error: Callable[[Exception], None] = lambda error: None
    """Is shown each error of a job first. It raises `NodeError` if the job is not at fault."""

    def can_start(self, job: Job, dependency: Job | None) -> bool:
        is_ready = dependency is None or self.run_directory.is_done(dependency)
        return is_ready and self.run_directory.is_pending(job)

    def _start_job(self, job: BaseJob) -> tuple[Workspace, Runtime]:
        workspace, runtime = self.start_runtime()
        return workspace.prepare_for_job(job), runtime

    @contextmanager
    def _guard_jobs(self, jobs: Sequence[Job], recoverable: type[Exception] = Exception) -> Iterator[None]:
        with record_failures(jobs, self.run_directory, recoverable):
            try:
                yield
            except Exception as error:
                self.inspect_error(error)
                raise

    def _guard_job(self, job: Job) -> AbstractContextManager[None]:
        return self._guard_jobs([job])

    def train_bases(self, jobs: Sequence[BaseJob], names: Mapping[str, str]) -> None:
        from orchestrator.training.base import train_base
        from popseg_models.ops.distributed import get_rank_and_world_size

        # All workers detect divergence together. After any other error in one, Ray Train must restart all.
        recoverable = Exception if get_rank_and_world_size()[1] == 1 else DivergedError
        for job in jobs:
            if self.can_start(job, job.parent):
                with self._guard_jobs([job], recoverable):
                    train_base(job, names[job.key], *self._start_job(job))

    def run_updates(self, jobs: Sequence[UpdateJob], names: Mapping[str, str]) -> None:
        """All `jobs` have one base model and one scope."""
        from orchestrator.training.update import open_updater

        with (
            self._guard_jobs(jobs),
            open_updater(jobs[0], *self._start_job(jobs[0].base)) as updater,
        ):
            updater.run_jobs(list(filter(self.run_directory.is_pending, jobs)), names, self._guard_job)

    def score_shards(self, shards: Sequence[Shard]) -> None:
        from orchestrator.evaluation.evaluate import score_shard

        for shard in shards:
            if not shard.get_file(self.run_directory).exists():  # Ray repeats a task whose worker was lost.
                with self._guard_jobs(shard.jobs):
                    score_shard(shard, *self._start_job(shard.base), self._guard_job)
