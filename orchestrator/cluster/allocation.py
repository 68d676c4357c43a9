"""Allocates CPUs and GPUs to jobs.

Allocations depend on the whole plan, not on its pending jobs, so resuming does not change rounding errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.config.machine import Machine
from orchestrator.config.settings import ResourceSettings
from orchestrator.planning.estimate import CostAccumulator
from orchestrator.planning.jobs import BaseJob
from orchestrator.planning.rates import GpuModel
from orchestrator.planning.scheduling import compute_chain_seconds
from orchestrator.planning.simulation import SimulatedCluster

_MAX_LOADER_THREADS = 16
_MEMORY_BYTES_PER_WORKER = 2e9


class ResourceAllocation(NamedTuple):
    """`concurrency` jobs run in parallel, each on `workers` workers with `threads` and `gpus` each."""

    concurrency: int
    worker_count: int
    thread_count: int
    gpu_count: float


def _compute_max_workers(machine: Machine) -> int:
    return max(int(min(machine.cpus, machine.memory / _MEMORY_BYTES_PER_WORKER)), 1)


def _count_loader_threads(machine: Machine, gpu_count: int) -> int:
    return min(machine.cpus // gpu_count, machine.node_cpus, _MAX_LOADER_THREADS)


def _select_worker_count(bases: Sequence[BaseJob], machine: Machine, train_count: int) -> int:
    """Returns the worker count, within the GPUs that parallel jobs leave idle, that ends `bases` soonest.

    The estimate takes an H100's rates and the default execution mode, so that neither changes an allocation.
    """

    def estimate_elapsed_seconds(worker_count: int) -> float:
        seconds_by_key = {}
        for job in bases:
            accumulator = CostAccumulator(machine, train_count, 0)
            accumulator.add_base(job, worker_count)
            seconds_by_key[job.key] = accumulator.total_seconds
        return max(compute_chain_seconds(bases, seconds_by_key).values())

    max_worker_count = min(
        min(machine.gpus, _compute_max_workers(machine)) // len(bases),
        machine.node_gpus or machine.gpus,
        *(job.training.batch_size for job in bases),
    )
    return min(range(1, max_worker_count + 1), key=estimate_elapsed_seconds) if max_worker_count > 1 else 1


def allocate_base_resources(
    bases: Sequence[BaseJob],
    machine: Machine,
    resources: ResourceSettings,
    *,
    batch_norm: bool,
    train_count: int | None = None,
) -> ResourceAllocation:
    """Returns the allocation for training `bases`, preferring parallel jobs to data-parallel workers.

    Parallel jobs need no communication. A job spans several nodes only if `resources.workers` requires it,
    because the loss of any of those nodes interrupts it. Without `resources.workers`, a job gets several GPUs
    only if that shortens the estimated run, which requires `train_count`, the number of training images.
    """
    device_count = min(machine.gpus or machine.cpus, _compute_max_workers(machine))
    requested_workers = resources.workers or (
        _select_worker_count(bases, machine, train_count) if train_count else 1
    )
    worker_count = min(requested_workers, device_count, *(job.training.batch_size for job in bases))
    # PyTorch synchronises batch norm only between GPUs.
    if (batch_norm and not machine.gpus) or not all(job.supports_data_parallel for job in bases):
        worker_count = 1
    concurrency = min(device_count // worker_count, len(bases))
    if machine.gpus:
        return ResourceAllocation(concurrency, worker_count, _count_loader_threads(machine, device_count), 1)
    if any(not job.encoder.frozen and job.encoder.backbone != "tiny" for job in bases):
        concurrency = min(concurrency, machine.cpus // machine.node_cpus)  # One job per node, for memory.
    return ResourceAllocation(
        concurrency, worker_count, min(machine.cpus // (concurrency * worker_count), machine.node_cpus), 0
    )


def allocate_trial_resources(machine: Machine) -> ResourceAllocation:
    """Returns the allocation for updates and evaluation: one process per GPU, or per core without GPUs.

    Several processes would time-slice a GPU, whereas trials in one process overlap and share cached views.
    """
    if not machine.gpus:
        return ResourceAllocation(_compute_max_workers(machine), 1, 1, 0)
    concurrency = min(machine.gpus, _compute_max_workers(machine))
    return ResourceAllocation(concurrency, 1, _count_loader_threads(machine, concurrency), 1)


def build_simulated_cluster(
    bases: Sequence[BaseJob],
    machine: Machine,
    resources: ResourceSettings,
    train_count: int,
    gpu_model: GpuModel | None = None,
) -> SimulatedCluster | None:
    """Returns the allocations that a sweep of `bases` would get, or None if `machine` has no GPU."""
    if not machine.gpus:
        return None
    # `batch_norm` affects only CPU allocations.
    allocation = allocate_base_resources(bases, machine, resources, batch_norm=True, train_count=train_count)
    usable_gpu_count = allocate_trial_resources(machine).concurrency
    return SimulatedCluster(
        machine, gpu_model, allocation.concurrency, allocation.worker_count, usable_gpu_count
    )
