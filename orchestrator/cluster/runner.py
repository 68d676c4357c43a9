"""The state that the stages of a sweep share on the driver."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import ray

from orchestrator.cluster import remote, worker
from orchestrator.cluster.node_health import NodeHealthActor
from orchestrator.cluster.progress import open_progress_client, start_driver_actor
from orchestrator.cluster.session import Session
from orchestrator.config.machine import Machine
from orchestrator.planning.estimate import Estimate, estimate_work
from orchestrator.planning.jobs import Job
from orchestrator.planning.plan import PendingJobs
from orchestrator.progress import ProgressReporter
from orchestrator.runtime.node import upload_weights
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.run_directory import RunDirectory

_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3


@dataclass(frozen=True)
class Runner:
    workspace: Workspace
    context: worker.WorkerContext
    machine: Machine
    names: Mapping[str, str]
    count_returned_jobs: Callable[[], int] = lambda: 0
    """Counts the attempts that ended because their node had failed."""
    _attempt_counts: Counter[Hashable] = field(default_factory=Counter)

    @property
    def run_directory(self) -> RunDirectory:
        return self.workspace.run_directory

    def estimate_work(self, pending_jobs: PendingJobs) -> Estimate:
        return estimate_work(
            pending_jobs, self.machine, len(self.workspace.index.train), len(self.workspace.index.val)
        )

    def select_retryable_jobs[J: Job](self, jobs: Sequence[J], reason: str) -> list[J]:
        """Returns those of `jobs` to retry after their workers were lost.

        A job that reaches the attempt limit without a new checkpoint is marked as failed with `reason`.
        The count restarts after a node has returned a job, as that attempt says nothing about the job.
        """
        retryable_jobs, returned_count = [], self.count_returned_jobs()
        for job in filter(self.run_directory.is_pending, jobs):
            self._attempt_counts[
                state := (job.key, self.run_directory.read_progress(job), returned_count)
            ] += 1
            if self._attempt_counts[state] < _MAX_ATTEMPTS_WITHOUT_PROGRESS:
                retryable_jobs.append(job)
            else:
                self.run_directory.mark_failed(job, reason)
        return retryable_jobs


@contextmanager
def open_runner(
    workspace: Workspace, names: Mapping[str, str], session: Session, reporter: ProgressReporter
) -> Iterator[Runner]:
    machine, health_actor, reported_nodes = session.machine, None, set[str]()
    if not session.local:
        health_actor = start_driver_actor(NodeHealthActor, machine, workspace.resources.workers or 1)
        remote.check_shared_storage(workspace.run_directory)
        upload_weights(workspace)
    if machine.is_autoscaling:
        reporter.print_message(
            f"Waiting for the autoscaler to start nodes, up to {machine}. `ray status` shows its progress."
        )

    def report_excluded_nodes() -> None:
        messages = ray.get(health_actor.get_messages.remote(), timeout=5) if health_actor else {}
        for node_id in messages.keys() - reported_nodes:
            reported_nodes.add(node_id)
            reporter.print_message(f"Warning: {messages[node_id]}")

    def count_returned_jobs() -> int:
        return ray.get(health_actor.count_returned_jobs.remote()) if health_actor else 0

    with open_progress_client(reporter.report_progress, report_excluded_nodes) as progress_client:
        context = worker.WorkerContext(
            ray.put(workspace),
            workspace.run_directory,
            progress_client,
            machine.gpus > 0,
            session.local,
            health_actor,
        )
        yield Runner(workspace, context, machine, names, count_returned_jobs)
