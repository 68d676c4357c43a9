"""Runs the stages of a sweep in order: base training, updates, evaluation."""

import math
from collections.abc import Sequence

import ray

from orchestrator.cluster import worker
from orchestrator.cluster.allocation import (
    ResourceAllocation,
    allocate_base_resources,
    allocate_trial_resources,
)
from orchestrator.cluster.bases import train_bases
from orchestrator.cluster.runner import Runner, open_runner
from orchestrator.cluster.session import Session
from orchestrator.cluster.tune import run_update_batches
from orchestrator.evaluation import shards
from orchestrator.execution.failures import describe_failure, record_failures
from orchestrator.planning.estimate import estimate_update_steps
from orchestrator.planning.jobs import ScoreJob, UpdateJob
from orchestrator.planning.plan import PendingJobs, Plan, list_unfinished_updates
from orchestrator.planning.scheduling import LONG_RUN_SECONDS, group_by_step, group_items
from orchestrator.progress import ProgressReporter
from orchestrator.runtime.workspace import SCORE_BAR, UPDATE_BAR, Workspace

_BATCHES_PER_WORKER = 6
_MAX_JOBS_PER_BATCH = 32


def execute_on_ray(
    pending_jobs: PendingJobs, plan: Plan, workspace: Workspace, session: Session, reporter: ProgressReporter
) -> None:
    """Runs `pending_jobs`. A failed job stays unfinished, with its error in the run directory."""
    run_directory, resources = workspace.run_directory, workspace.resources
    batch_norm = any(
        job.encoder.decoder in ("pyramid", "segformer")
        or (workspace.backbone.batch_norm and not job.encoder.frozen)
        for job in plan.bases
    )
    base_allocation = allocate_base_resources(
        plan.bases, session.machine, resources, batch_norm=batch_norm, train_count=len(workspace.index.train)
    )
    trial_allocation = allocate_trial_resources(session.machine)
    if pending_jobs.bases and base_allocation.worker_count < (resources.workers or 1):
        reporter.print_message(
            f"Each base model trains on {base_allocation.worker_count} worker(s): each needs a core and an "
            "image of the batch, only GPUs synchronise batch norm, and some losses need the whole batch."
        )

    with open_runner(workspace, plan.names, session, reporter) as runner:
        runner.context.report.register_totals(
            UPDATE_BAR, {job.key: estimate_update_steps(job) for job in pending_jobs.updates}
        )
        pending_scores = list(pending_jobs.scores)
        for _ in train_bases(pending_jobs.bases, runner, base_allocation):
            trained_keys = run_directory.list_finished_keys("base")
            _update_and_score(
                [job for job in pending_scores if job.base.key in trained_keys], runner, trial_allocation
            )
            pending_scores = [job for job in pending_scores if job.base.key not in trained_keys]
    run_directory.remove_shards()


def _update_and_score(jobs: Sequence[ScoreJob], runner: Runner, allocation: ResourceAllocation) -> None:
    """Runs the score `jobs` and their updates, fold by fold in a long sweep to allow partial reports."""
    finished_keys = runner.run_directory.list_finished_keys("updates")
    updates = list_unfinished_updates(jobs, finished_keys)
    by_fold = runner.estimate_work(PendingJobs([], updates, [])).total_seconds > LONG_RUN_SECONDS
    for scores in group_items(jobs, lambda job: job.base.novel if by_fold else None):
        base_keys = {job.base.key for job in scores}
        for step_jobs in group_by_step(job for job in updates if job.base.key in base_keys):
            ready_jobs = [job for job in step_jobs if not job.previous or job.previous.key in finished_keys]
            _run_updates(ready_jobs, runner, allocation)
            finished_keys = runner.run_directory.list_finished_keys("updates")
        _run_scoring(
            [job for job in scores if job.update is None or job.update.key in finished_keys],
            runner,
            allocation,
        )


def _run_updates(jobs: Sequence[UpdateJob], runner: Runner, allocation: ResourceAllocation) -> None:
    """Runs `jobs` in batches that read the same feature cache, so that each batch loads it once."""
    # A GPU runs the jobs of a batch concurrently.
    batch_count = allocation.concurrency * (1 if allocation.gpu_count else _BATCHES_PER_WORKER)
    jobs_per_batch = min(math.ceil(len(jobs) / batch_count), _MAX_JOBS_PER_BATCH)
    # Trials with the same seed share their supports.
    jobs = sorted(jobs, key=lambda job: job.seed) if allocation.gpu_count else jobs
    while jobs:
        job_batches: list[list[UpdateJob]] = []
        cache_keys: list[str] = []
        for group in group_items(jobs, lambda job: (job.base.key, job.scope)):
            job_batches += [
                group[start : start + jobs_per_batch] for start in range(0, len(group), jobs_per_batch)
            ]
            cache_key = runner.workspace.compute_cache_key(
                group[0].base, with_decoder=group[0].scope == "head"
            )
            cache_keys += [cache_key] * (len(job_batches) - len(cache_keys))
        errors = run_update_batches(
            job_batches, cache_keys, runner.names, runner.context, allocation, runner.workspace.resources
        )
        jobs = runner.select_retryable_jobs(jobs, errors[-1]) if errors else []
        jobs_per_batch = 1  # Retry separately, so that a job that crashes its worker affects no other.


def _run_scoring(jobs: Sequence[ScoreJob], runner: Runner, allocation: ResourceAllocation) -> None:
    run_directory = runner.run_directory
    task = ray.remote(num_cpus=allocation.thread_count, num_gpus=allocation.gpu_count)(worker.score_shards)
    # Ray stops a GPU worker after each task, so one task per shard would reinitialise PyTorch and CUDA.
    max_task_count = allocation.concurrency if allocation.gpu_count else None
    while jobs:
        passes = shards.plan_passes(jobs, len(runner.workspace.index.val), allocation.concurrency)
        missing_shards = [
            shard
            for pass_shards in passes
            for shard in pass_shards
            if not shard.get_file(run_directory).exists()
        ]
        runner.context.report.register_totals(
            SCORE_BAR, {shard.key: len(shard.images) for shard in missing_shards}
        )
        task_count = min(max_task_count or len(missing_shards), len(missing_shards))
        refs_by_shard: dict[str, ray.ObjectRef] = {}
        for group in (missing_shards[index::task_count] for index in range(task_count)):
            task_ref = task.remote(group, runner.context, allocation.thread_count)
            refs_by_shard |= {shard.key: task_ref for shard in group}
        retryable_jobs: list[ScoreJob] = []
        for pass_shards in passes:
            try:
                ray.get([refs_by_shard[shard.key] for shard in pass_shards if shard.key in refs_by_shard])
            except ray.exceptions.RayError as error:
                retryable_jobs += runner.select_retryable_jobs(pass_shards[0].jobs, describe_failure(error))
            else:
                if all(shard.get_file(run_directory).exists() for shard in pass_shards):
                    with record_failures(pass_shards[0].jobs, run_directory):
                        shards.merge_shards(pass_shards, run_directory)
        # Retry with one task per shard, so that a shard that crashes its worker affects no other.
        jobs, max_task_count = retryable_jobs, None
