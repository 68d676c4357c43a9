"""Runs a sweep's jobs one after another in this process, where debuggers and profilers work."""

from collections.abc import Mapping

import torch

from orchestrator.config.machine import Machine
from orchestrator.evaluation.shards import merge_shards, plan_passes
from orchestrator.execution.failures import record_failures
from orchestrator.execution.job_runner import JobRunner
from orchestrator.planning.plan import PendingJobs
from orchestrator.planning.scheduling import group_by_step, group_items
from orchestrator.runtime.device import ReportCallback, Runtime
from orchestrator.runtime.workspace import Workspace


def execute_in_process(
    pending: PendingJobs,
    names: Mapping[str, str],
    workspace: Workspace,
    machine: Machine,
    report: ReportCallback,
) -> None:
    """Uses the first GPU, if there is one. A job that fails is recorded in the run directory."""
    run_directory = workspace.run_directory
    runtime = Runtime.start(torch.device("cuda:0" if machine.gpus else "cpu"), machine.cpus, report)
    runner = JobRunner(run_directory, lambda: (workspace, runtime))
    runner.train_bases(pending.bases, names)

    for step_jobs in group_by_step(pending.updates):
        ready_jobs = [job for job in step_jobs if runner.can_start(job, job.previous or job.base)]
        for updates in group_items(ready_jobs, lambda job: (job.base.key, job.scope)):
            runner.run_updates(updates, names)

    scores = [job for job in pending.scores if runner.can_start(job, job.update or job.base)]
    for shards in plan_passes(scores, len(workspace.index.val), 1):
        runner.score_shards(shards)
        if all(shard.get_file(run_directory).exists() for shard in shards):
            with record_failures(shards[0].jobs, run_directory):
                merge_shards(shards, run_directory)
    run_directory.remove_shards()
