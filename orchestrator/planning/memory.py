"""Estimates the peak GPU and host memory of jobs. docs/performance.md gives the source of each constant."""

from typing import NamedTuple

from orchestrator.planning.estimate import get_cached_channels, get_forward_cost, list_view_pools
from orchestrator.planning.jobs import BaseJob
from orchestrator.planning.plan import PendingJobs

RESIDENT_VIEW_FRACTION = 0.6
"""The fraction of a GPU's free memory that `training/view_store.py` uses for cached views."""

_CUDA_CONTEXT_BYTES = 1e9
_BYTES_PER_TRAINED_PARAMETER = 16  # Weight, gradient and optimizer state.
_TRAINING_BYTES_PER_FLOP = 1.1e9 / 265e9  # Activations in bf16, per operation of the forward pass.
_INFERENCE_BYTES_PER_PIXEL = 0.06e9 / 473**2
_EVALUATION_BATCH_SIZE = 32
_EVALUATION_LOGIT_BYTES = 4 * 2**28
_DRIVER_BYTES = 3e9
_WORKER_BYTES = 4e9
_BUFFERED_VIEW_COUNT = 256  # Prefetched or being uploaded.


class MemoryEstimate(NamedTuple):
    """Peak bytes. The first three are per GPU, and `host_bytes` is the sum over all nodes."""

    base_bytes: float
    view_bytes: float
    """The cached views of the largest update."""
    evaluation_bytes: float
    host_bytes: float


def _estimate_inference_bytes(job: BaseJob, image_count: float) -> float:
    precision_factor = 2 if job.precision == "fp32" else 1
    return precision_factor * image_count * get_forward_cost(job).pixels * _INFERENCE_BYTES_PER_PIXEL


def _estimate_base_bytes(job: BaseJob, worker_count: int) -> float:
    cost, trains_backbone = get_forward_cost(job), not (job.encoder.frozen or job.parent)
    image_count = job.training.batch_size * (1 + (job.episode_shots or 0)) / worker_count
    trained_flops = cost.head + trains_backbone * cost.backbone + (0 if job.parent else cost.decoder)
    precision_factor = 2 if job.precision == "fp32" else 1
    parameter_count = cost.network.parameters + cost.decoder_parameters + cost.head_parameters
    return (
        _CUDA_CONTEXT_BYTES
        + _BYTES_PER_TRAINED_PARAMETER * parameter_count
        + precision_factor * image_count * trained_flops * _TRAINING_BYTES_PER_FLOP
        + (0 if trains_backbone else _estimate_inference_bytes(job, image_count))
    )


def estimate_memory(
    pending_jobs: PendingJobs, train_count: int, *, gpu_count: int, workers_per_trainer: int
) -> MemoryEstimate:
    max_view_bytes = max_update_bytes = 0.0
    for job in pending_jobs.updates:
        view_bytes = get_forward_cost(job.base).compute_view_bytes(get_cached_channels(job))
        max_view_bytes = max(max_view_bytes, view_bytes)
        max_update_bytes = max(max_update_bytes, view_bytes * sum(list_view_pools(job, train_count).values()))
    evaluation_bytes = (
        _CUDA_CONTEXT_BYTES
        + _EVALUATION_LOGIT_BYTES
        + _estimate_inference_bytes(job.base, _EVALUATION_BATCH_SIZE)
        for job in pending_jobs.scores
    )
    return MemoryEstimate(
        max((_estimate_base_bytes(job, workers_per_trainer) for job in pending_jobs.bases), default=0),
        max_update_bytes,
        max(evaluation_bytes, default=0),
        _DRIVER_BYTES + gpu_count * (_WORKER_BYTES + _BUFFERED_VIEW_COUNT * max_view_bytes),
    )
