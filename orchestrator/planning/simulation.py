"""Simulates a sweep on GPUs with estimated durations, in the order of `cluster/execute.py`."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from orchestrator.config.machine import Machine
from orchestrator.config.settings import ResourceSettings
from orchestrator.planning.estimate import START_SECONDS, CostAccumulator, Estimate, estimate_work
from orchestrator.planning.jobs import Job, ScoreJob, UpdateJob
from orchestrator.planning.plan import PendingJobs
from orchestrator.planning.rates import H100, GpuModel
from orchestrator.planning.scheduling import LONG_RUN_SECONDS, JobBatches, TrainerScheduler, group_items

# As in cluster/execute.py and evaluation/shards.py.
_MAX_JOBS_PER_BATCH = 32
_MIN_SHARD_IMAGES = 48


class SimulatedCluster(NamedTuple):
    machine: Machine
    gpu_model: GpuModel | None
    """None if it is unknown, in which case an H100's rates apply."""
    trainer_count: int
    """The maximum number of concurrent trainers."""
    workers_per_trainer: int
    usable_gpu_count: int
    """Less than `machine.gpus` if cores or host memory limit the number of workers."""


@dataclass(frozen=True)
class SimulationResult:
    wall_seconds: float
    gpu_seconds_by_key: dict[str, float]
    """The GPU time of each job, including its share of start-ups and of shared encoder passes."""


def simulate_sweep(
    pending_jobs: PendingJobs, cluster: SimulatedCluster, resources: ResourceSettings, sizes: tuple[int, int]
) -> SimulationResult:
    """Simulates `pending_jobs` without failures. `sizes` are the training and validation image counts."""
    accumulator = CostAccumulator(
        cluster.machine, *sizes, resources=resources, gpu_model=cluster.gpu_model or H100
    )
    # The driver's decisions use the default rates, whatever its GPUs are.
    estimate = partial(estimate_work, machine=cluster.machine, train_count=sizes[0], val_count=sizes[1])
    return _Simulator(cluster, accumulator, estimate).run_sweep(pending_jobs)


class _Simulator:
    def __init__(
        self,
        cluster: SimulatedCluster,
        accumulator: CostAccumulator,
        estimate: Callable[[PendingJobs], Estimate],
    ) -> None:
        self._cluster, self._accumulator, self._estimate = cluster, accumulator, estimate
        self._driver_time = 0.0
        self._gpu_free_times = [0.0] * cluster.usable_gpu_count  # A heap.
        self._gpu_seconds: dict[str, float] = defaultdict(float)

    def run_sweep(self, pending_jobs: PendingJobs) -> SimulationResult:
        cluster = self._cluster
        scheduler = TrainerScheduler(
            pending_jobs.bases, self._estimate, cluster.trainer_count, single_trainer=False
        )
        untrained_keys = {job.key for job in pending_jobs.bases}
        update_keys = {job.key for job in pending_jobs.updates}
        pending_scores = list(pending_jobs.scores)
        running_trainers = [self._start_trainer(batches) for batches in scheduler.start_trainers()]
        while running_trainers:
            self._driver_time = max(self._driver_time, min(end_time for end_time, _ in running_trainers))
            for end_time, job_batches in running_trainers:
                if end_time <= self._driver_time:
                    done_keys = {job.key for job_batch in job_batches for job in job_batch}
                    scheduler.finish_trainer(job_batches, done_keys)
                    untrained_keys -= done_keys
            running_trainers = [trainer for trainer in running_trainers if trainer[0] > self._driver_time]
            running_trainers += map(self._start_trainer, scheduler.start_trainers())
            if running_trainers and scheduler.can_run_updates:
                ready_scores = [job for job in pending_scores if job.base.key not in untrained_keys]
                pending_scores = [job for job in pending_scores if job.base.key in untrained_keys]
                self._update_and_score(ready_scores, update_keys)
        self._update_and_score(pending_scores, update_keys)
        return SimulationResult(self._driver_time, dict(self._gpu_seconds))

    @contextmanager
    def _charge_jobs(self, jobs: Sequence[Job], gpu_count: int = 1) -> Iterator[None]:
        """Divides the time that the block adds to the accumulator equally among `jobs`."""
        initial_seconds = self._accumulator.total_seconds
        yield
        self._add_gpu_seconds(jobs, gpu_count * (self._accumulator.total_seconds - initial_seconds))

    def _add_gpu_seconds(self, jobs: Sequence[Job], seconds: float) -> None:
        for job in jobs:
            self._gpu_seconds[job.key] += seconds / len(jobs)

    def _start_task(self, jobs: Sequence[Job], seconds: float, gpu_count: int = 1) -> float:
        """Reserves the `gpu_count` GPUs that are free first, and returns the task's end time."""
        free_times = [heapq.heappop(self._gpu_free_times) for _ in range(gpu_count)]
        end_time = max(self._driver_time, *free_times) + START_SECONDS + seconds
        for _ in range(gpu_count):
            heapq.heappush(self._gpu_free_times, end_time)
        self._add_gpu_seconds(jobs, gpu_count * START_SECONDS)
        return end_time

    def _start_trainer(self, job_batches: JobBatches) -> tuple[float, JobBatches]:
        (jobs,), worker_count = job_batches, self._cluster.workers_per_trainer
        initial_seconds = self._accumulator.total_seconds
        for job in jobs:
            with self._charge_jobs([job], worker_count):
                self._accumulator.add_base(job, worker_count)
        seconds = self._accumulator.total_seconds - initial_seconds
        return self._start_task(jobs, seconds, worker_count), job_batches

    def _update_and_score(self, jobs: Sequence[ScoreJob], update_keys: set[str]) -> None:
        """Blocks the driver for the updates and then the evaluations, fold by fold in a long sweep."""

        def list_updates(scores: Sequence[ScoreJob]) -> list[UpdateJob]:
            return [job.update for job in scores if job.update and job.update.key in update_keys]

        by_fold = self._estimate(PendingJobs([], list_updates(jobs), [])).total_seconds > LONG_RUN_SECONDS
        for scores in group_items(jobs, lambda job: job.base.novel if by_fold else None):
            self._run_updates(list_updates(scores))
            self._run_scoring(scores)

    def _run_updates(self, jobs: Sequence[UpdateJob]) -> None:
        jobs_per_batch = min(math.ceil(len(jobs) / self._cluster.usable_gpu_count), _MAX_JOBS_PER_BATCH)
        end_time = self._driver_time
        for group in group_items(
            sorted(jobs, key=lambda job: job.seed), lambda job: (job.base.key, job.scope)
        ):
            for job_batch in itertools.batched(group, jobs_per_batch, strict=False):
                initial_seconds = self._accumulator.total_seconds
                for job in job_batch:
                    with self._charge_jobs([job]):
                        self._accumulator.add_update(job, len(job_batch))
                seconds = self._accumulator.total_seconds - initial_seconds
                end_time = max(end_time, self._start_task(job_batch, seconds))
        self._driver_time = end_time

    def _run_scoring(self, jobs: Sequence[ScoreJob]) -> None:
        initial_seconds = self._accumulator.total_seconds
        passes = group_items(jobs, lambda job: job.base.key)
        for pass_jobs in passes:
            with self._charge_jobs(pass_jobs):
                self._accumulator.add_encoder_pass(pass_jobs[0].base)
            for job in pass_jobs:
                with self._charge_jobs([job]):
                    self._accumulator.add_score(job)
        max_shard_count = len(passes) * math.ceil(self._accumulator.val_count / _MIN_SHARD_IMAGES)
        task_count = max(min(self._cluster.usable_gpu_count, max_shard_count), 1)
        seconds = (self._accumulator.total_seconds - initial_seconds) / task_count
        self._driver_time = max([self._start_task(jobs, seconds) for _ in range(task_count)])
