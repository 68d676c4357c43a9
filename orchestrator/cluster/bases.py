"""Runs base training jobs on Ray Train trainers, in the order that `TrainerScheduler` decides."""

from collections.abc import Iterator, Sequence

import ray

from orchestrator.cluster.allocation import ResourceAllocation
from orchestrator.cluster.progress import get_driver_node_selector
from orchestrator.cluster.runner import Runner
from orchestrator.cluster.train import run_trainer
from orchestrator.execution.failures import describe_failure
from orchestrator.planning.draws import draw_base_schedule
from orchestrator.planning.jobs import BaseJob
from orchestrator.planning.scheduling import JobBatches, TrainerScheduler
from orchestrator.runtime.workspace import BASE_BAR

_UNFINISHED_REASON = "its trainer repeatedly returned without finishing it"


def train_bases(jobs: Sequence[BaseJob], runner: Runner, allocation: ResourceAllocation) -> Iterator[None]:
    """Trains `jobs`. Once all have started, yields whenever a trainer ends, so that updates can start."""
    train_split = runner.workspace.index.train
    runner.context.report.register_totals(
        BASE_BAR, {job.key: draw_base_schedule(job, train_split).steps for job in jobs}
    )
    # These tasks only wait for their trainers, whose controllers start on the same node.
    task = ray.remote(num_cpus=0, max_retries=0, label_selector=get_driver_node_selector())(run_trainer)
    # In a cluster, a single worker group would block until all of its nodes are available.
    single_trainer = runner.context.local and allocation.worker_count == 1
    scheduler = TrainerScheduler(
        jobs, runner.estimate_work, allocation.concurrency, single_trainer=single_trainer
    )
    running_trainers: dict[ray.ObjectRef, JobBatches] = {}

    def start_trainers() -> None:
        for job_batches in scheduler.start_trainers():
            names = {job.key: runner.names[job.key] for job_batch in job_batches for job in job_batch}
            running_trainers[task.remote(job_batches, names, runner.context, allocation)] = job_batches

    start_trainers()
    while running_trainers:
        ray.wait(list(running_trainers))
        # Several trainers may have ended during the last yield, and their retries must precede the next.
        finished_refs, _ = ray.wait(list(running_trainers), num_returns=len(running_trainers), timeout=0)
        for finished_ref in finished_refs:
            job_batches = running_trainers.pop(finished_ref)
            scheduler.finish_trainer(job_batches, *_collect_outcome(finished_ref, job_batches, runner))
        start_trainers()
        if running_trainers and scheduler.can_run_updates:
            yield
    yield


def _collect_outcome(
    finished_ref: ray.ObjectRef, job_batches: JobBatches, runner: Runner
) -> tuple[set[str], set[str]]:
    """Returns the keys of the trainer's jobs that are done, and of those to queue again."""
    reason, run_directory = _UNFINISHED_REASON, runner.run_directory
    try:
        ray.get(finished_ref)
    except ray.exceptions.RayError as error:
        reason = describe_failure(error)
    jobs = [job for job_batch in job_batches for job in job_batch]
    pending_jobs = list(filter(run_directory.is_pending, jobs))
    undone_keys = {job.key for job in jobs if not run_directory.is_done(job)}
    # A job whose parent is not done was never attempted, so this does not count towards its attempt limit.
    retry_jobs = [job for job in pending_jobs if job.parent and job.parent.key in undone_keys]
    if attempted_jobs := [job for job in pending_jobs if job not in retry_jobs]:
        retry_jobs += runner.select_retryable_jobs(attempted_jobs, reason)
    return {job.key for job in jobs} - undone_keys, {job.key for job in retry_jobs}
