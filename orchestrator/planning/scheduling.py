"""The policy that assigns base jobs to trainers. Both the driver and the simulator follow it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from orchestrator.planning.estimate import Estimate
from orchestrator.planning.jobs import BaseJob, UpdateJob
from orchestrator.planning.plan import PendingJobs

LONG_RUN_SECONDS = 900
"""The estimated duration above which a stage is split for scheduling, despite the additional start-ups."""

type JobBatches = list[list[BaseJob]]
"""The jobs of one trainer. The batches run concurrently, and the jobs of a batch run in order."""


def group_items[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def group_by_step(jobs: Iterable[UpdateJob]) -> list[list[UpdateJob]]:
    """Groups `jobs` by their incremental step, in the order in which the groups must run."""
    return sorted(group_items(jobs, lambda job: len(job.lineage)), key=lambda group: len(group[0].lineage))


def compute_chain_seconds(jobs: Sequence[BaseJob], seconds_by_key: Mapping[str, float]) -> dict[str, float]:
    """Returns, for each job's key, its duration plus that of its longest chain of descendants in `jobs`."""
    chain_seconds = {job.key: seconds_by_key[job.key] for job in jobs}
    for job in sorted(jobs, key=lambda job: len(job.lineage), reverse=True):
        if job.parent and (parent_key := job.parent.key) in chain_seconds:
            through_job = seconds_by_key[parent_key] + chain_seconds[job.key]
            chain_seconds[parent_key] = max(chain_seconds[parent_key], through_job)
    return chain_seconds


class TrainerScheduler:
    """Decides which base jobs start next on up to `concurrency` trainers.

    In a long sweep each job has its own trainer, and of the jobs whose parents are done, the one with the
    longest chain starts first. In a short sweep jobs share trainers, as a trainer takes seconds to start:
    one trainer for all if `single_trainer`, or else one for each of `concurrency` batches.
    """

    def __init__(
        self,
        jobs: Sequence[BaseJob],
        estimate_work: Callable[[PendingJobs], Estimate],
        concurrency: int,
        *,
        single_trainer: bool,
    ) -> None:
        self._concurrency, self._running_count = concurrency, 0
        self._has_starting_trainers = False
        seconds_by_key = {
            job.key: estimate_work(PendingJobs([job], [], [])).seconds["base training"] for job in jobs
        }
        self._chain_seconds = compute_chain_seconds(jobs, seconds_by_key)
        self._unfinished_keys = {job.key for job in jobs}
        self._queued_jobs: list[BaseJob] = []
        self._shared_trainers: list[JobBatches] = []
        if not jobs or estimate_work(PendingJobs(jobs, [], [])).total_seconds > LONG_RUN_SECONDS:
            self._queued_jobs = list(jobs)
        else:
            job_batches = _balance_lineages(jobs, seconds_by_key, concurrency)
            self._shared_trainers = [job_batches] if single_trainer else [[batch] for batch in job_batches]

    @property
    def can_run_updates(self) -> bool:
        """True if no job is queued, and the last `start_trainers` started none.

        Updates block the driver, so no queued job could start during them. They would also take the
        devices of trainers that are still starting.
        """
        return not (self._queued_jobs or self._shared_trainers or self._has_starting_trainers)

    def start_trainers(self) -> list[JobBatches]:
        """Returns the trainers to start now, and counts them as running."""
        trainers, self._shared_trainers = self._shared_trainers, []
        ready_jobs = [
            job for job in self._queued_jobs if not (job.parent and job.parent.key in self._unfinished_keys)
        ]
        ready_jobs.sort(key=lambda job: self._chain_seconds[job.key], reverse=True)
        for job in ready_jobs[: self._concurrency - self._running_count - len(trainers)]:
            self._queued_jobs.remove(job)
            trainers.append([[job]])
        self._running_count += len(trainers)
        self._has_starting_trainers = bool(trainers)
        return trainers

    def finish_trainer(
        self, job_batches: JobBatches, done_keys: Collection[str], retry_keys: Collection[str] = ()
    ) -> None:
        """Records the end of a trainer. A job in neither `done_keys` nor `retry_keys` has failed.

        Each retried job gets its own trainer, so that a job that crashes its worker affects no other.
        The descendants of a failed job are removed from the queue.
        """
        self._running_count -= 1
        failed_keys = set()
        for job in (job for job_batch in job_batches for job in job_batch):
            if job.key in done_keys:
                self._unfinished_keys.remove(job.key)
            elif job.key in retry_keys:
                self._queued_jobs.append(job)
            else:
                failed_keys.add(job.key)
        self._queued_jobs = [
            job for job in self._queued_jobs if failed_keys.isdisjoint(base.key for base in job.lineage)
        ]


def _balance_lineages(
    jobs: Sequence[BaseJob], seconds_by_key: Mapping[str, float], max_batch_count: int
) -> JobBatches:
    """Splits `jobs` into batches of similar duration, in which each parent precedes its children."""

    def sum_seconds(job_batch: Sequence[BaseJob]) -> float:
        return sum(seconds_by_key[job.key] for job in job_batch)

    lineages = group_items(jobs, lambda job: job.lineage[0].key)
    job_batches: JobBatches = [[] for _ in range(min(max_batch_count, len(lineages)))]
    for lineage in sorted(lineages, key=sum_seconds, reverse=True):
        min(job_batches, key=sum_seconds).extend(lineage)
    return job_batches
