"""Detects the cores, GPUs and memory that are available to a sweep."""

import logging
import math
import os
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil

from orchestrator.config import slurm
from orchestrator.config.settings import Precision, ResourceSettings, Settings
from orchestrator.errors import InputError, UnsupportedGpuError


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int
    fast_bf16: bool
    min_node_cpus: int | None = None
    """In a cluster, the smallest core count of any worker node."""
    node_gpus: int | None = None
    is_autoscaling: bool = False
    """True if the counts include nodes that an autoscaler has not started yet."""
    memory: float = math.inf

    @property
    def node_cpus(self) -> int:
        return min(self.min_node_cpus or self.cpus, self.cpus)

    def __str__(self) -> str:
        return f"{self.cpus} CPU core(s)" + (f" and {self.gpus} GPU(s)" if self.gpus else "")

    def resolve_precision(self, settings: Settings) -> Precision:
        if settings.precision == "auto":
            return "bf16" if self.fast_bf16 else "fp32"
        return settings.precision

    def apply_limits(self, settings: Settings) -> Machine:
        """Returns this machine limited to `settings.resources`.

        Raises `InputError` if they request more than is available, as Ray would then block indefinitely.
        """
        requested = settings.resources
        for key, requested_count, available_count in (
            ("cpus", requested.cpus, self.cpus),
            ("gpus", requested.gpus, self.gpus),
        ):
            if requested_count and requested_count > available_count:
                raise InputError(
                    f"resources.{key} is {requested_count}, but there can be only {available_count}. "
                    "Lower it, or leave it out."
                )
        allocation = replace(
            self,
            cpus=requested.cpus or self.cpus,
            gpus=self.gpus if requested.gpus is None else requested.gpus,
        )
        if requested.workers and requested.workers > (allocation.gpus or allocation.cpus):
            raise InputError(
                f"resources.workers is {requested.workers}, but each worker needs a "
                f"{'GPU' if allocation.gpus else 'core'} and there are only {allocation}. Lower it."
            )
        return replace(allocation, fast_bf16=False) if self.gpus and not allocation.gpus else allocation


def detect_machine(resources: ResourceSettings, *, cpu_fallback: bool = False) -> Machine:
    """Returns the local machine's resources.

    Raises `InputError` for a GPU that PyTorch does not support. With `cpu_fallback`, logs a warning and
    returns a machine without GPUs instead.
    """
    cpus, memory = _count_usable_cores(), min(psutil.virtual_memory().total, slurm.read_allocated_memory())
    may_use_gpus = not slurm.is_job_without_gpus() if resources.gpus is None else resources.gpus > 0
    if may_use_gpus and shutil.which("nvidia-smi"):
        from orchestrator.config.gpu_support import inspect_gpus  # Imports PyTorch, which takes seconds.

        try:
            gpu_count, has_bf16 = inspect_gpus()
        except UnsupportedGpuError as error:
            if not cpu_fallback:
                raise InputError(f"{error}. To use the CPU, pass --set resources.gpus=0.") from error
            _warn_once(f"Using the CPU: {error}.")
        else:
            if gpu_count:
                return Machine(cpus, gpu_count, fast_bf16=has_bf16, memory=memory)
    cpu_info = Path("/proc/cpuinfo")
    return Machine(
        cpus, 0, fast_bf16=cpu_info.exists() and "avx512_bf16" in cpu_info.read_text(), memory=memory
    )


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _count_usable_cores() -> int:
    """Returns the core count, limited by a Slurm allocation and by the cgroup CPU quota of a container."""
    core_count = int(min(os.process_cpu_count() or 1, slurm.read_allocated_cores()))
    limit_file = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit_file.read_text().split() if limit_file.exists() else ("max", "")
    return core_count if quota == "max" else min(core_count, math.ceil(int(quota) / int(period)))


def get_cache_directory() -> Path:
    """Returns the directory for downloads, indexes and feature caches, all of which can be regenerated."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "popseg")
    return Path(os.environ.get("POPSEG_CACHE") or default_directory).expanduser().absolute()
