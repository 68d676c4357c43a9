"""The resources of a Slurm allocation on this node. Not every site enforces them through cgroups."""

import math
import os

_GPU_VARIABLES = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES")


def read_allocated_cores() -> float:
    """Returns infinity outside Slurm."""
    return min(
        int(os.environ.get(name) or 0) or math.inf for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
    )


def read_allocated_memory() -> float:
    """Returns bytes, or infinity if no limit was requested."""
    per_node, per_core, core_count = (
        int(os.environ.get(name) or 0)
        for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    )
    return (per_node or per_core * core_count or math.inf) * 2**20


def is_job_without_gpus() -> bool:
    """Slurm restricts CUDA_VISIBLE_DEVICES only for a job that has GPUs. Any others belong to other jobs."""
    return "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, _GPU_VARIABLES))
