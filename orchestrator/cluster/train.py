"""Trains base models on a Ray Train worker group."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray.train
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
    get_or_create_autoscaling_coordinator,
)
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.cluster import worker
from orchestrator.cluster.allocation import ResourceAllocation
from orchestrator.cluster.temporary_directories import create_temporary_directory
from orchestrator.planning.jobs import BaseJob


class _LoopbackBackend(Backend):
    """Uses a file rendezvous, because Ray's PyTorch backend opens a port on every interface."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        rendezvous_file, worker_count = (
            backend_config.rendezvous_directory / uuid.uuid4().hex,
            len(worker_group),
        )
        init_refs = [
            worker_group.execute_single_async(
                rank, _init_process_group, rendezvous_file, rank, worker_count, backend_config.on_gpu
            )
            for rank in range(worker_count)
        ]
        ray.get(init_refs)


@dataclass
class _LoopbackConfig(BackendConfig):
    rendezvous_directory: Path
    on_gpu: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


def _init_process_group(rendezvous_file: Path, rank: int, worker_count: int, on_gpu: bool) -> None:
    import torch.distributed as dist

    dist.init_process_group(
        "nccl" if on_gpu else "gloo", f"file://{rendezvous_file}", rank=rank, world_size=worker_count
    )


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Omits two callbacks that each start a process: one for Ray Data, one that needs the dashboard."""
        unused_types = (DatasetsCallback, PlacementGroupCleanerCallback)
        return [
            callback
            for callback in super()._create_default_callbacks()
            if not isinstance(callback, unused_types)
        ]


def _wait_for_autoscaling_coordinator() -> None:
    """Starts the actor that Ray Train sends resource requests to, and blocks until it accepts calls.

    Otherwise the first request starts it. That request times out after 5 s and logs a traceback, and the
    actor's start-up takes longer than that on a busy machine.
    """
    ray.get(get_or_create_autoscaling_coordinator().__ray_ready__.remote())


def run_trainer(
    job_batches: Sequence[Sequence[BaseJob]],
    names: Mapping[str, str],
    context: worker.WorkerContext,
    allocation: ResourceAllocation,
) -> None:
    """Trains one batch of jobs on `allocation.workers` workers, or several batches on one worker each."""

    def train_on_worker() -> None:
        rank = ray.train.get_context().get_world_rank()
        worker.train_bases(job_batches[rank % len(job_batches)], names, context, allocation.thread_count)

    _wait_for_autoscaling_coordinator()
    # Checkpoints are in the run directory, under the job's key, where a restarted worker finds them.
    # Ray's storage path holds only Ray's metadata.
    with create_temporary_directory() as temporary_directory:
        backend = BackendConfig()
        if allocation.worker_count > 1 and context.local:
            backend = _LoopbackConfig(temporary_directory, context.on_gpu)
        elif allocation.worker_count > 1:
            from ray.train.torch import TorchConfig

            backend = TorchConfig()
        _Trainer(
            train_on_worker,
            backend_config=backend,
            scaling_config=ray.train.ScalingConfig(
                num_workers=allocation.worker_count * len(job_batches),
                use_gpu=context.on_gpu,
                resources_per_worker={"CPU": allocation.thread_count}
                | ({"GPU": 1} if context.on_gpu else {}),
            ),
            run_config=ray.train.RunConfig(
                name=f"{job_batches[0][0].key}-{temporary_directory.name}",
                storage_path=str(temporary_directory),
                failure_config=ray.train.FailureConfig(max_failures=worker.MAX_RAY_RESTARTS),
            ),
        ).fit()
