"""The throughput of a CPU core and of each GPU model. docs/performance.md derives these values."""

import re
from typing import NamedTuple

from orchestrator.config.machine import Machine
from orchestrator.config.settings import Settings
from orchestrator.errors import InputError

COMPILE_SECONDS = 73
"""The time to compile one base training step, measured on the H100's host."""
MIN_COMPILED_STEPS = 5000
"""The step count from which `resources.execution=auto` compiles a job."""
DATA_PARALLEL_EFFICIENCY = 0.7
"""The assumed fraction of a linear speed-up that data-parallel workers reach. It has not been measured."""
EAGER_BASE_STEP_SECONDS = 0.0387
"""The measured eager base step. It is the assumed minimum, as each worker launches all of its kernels."""
EAGER_UPDATE_STEP_SECONDS = 0.0107
"""The measured eager update step, which kernel launches bound at batch sizes 2 and 8 alike."""
UPDATE_LATENCY_SECONDS = {"compiled": 0.00023, "graph": 0.00063}
"""The part of a replayed update step that is independent of its size. Concurrent trials overlap it."""

_CPUS_PER_GPU = 16
_MAX_GPUS_PER_NODE = 8
_MAX_GPU_COUNT = 100_000


class GpuModel(NamedTuple):
    """The vendor's specification of a GPU."""

    name: str
    bf16_flops: float
    memory_bytes_per_second: float
    memory_bytes: float

    @property
    def slowdown(self) -> float:
        """Time relative to an H100: the geometric mean of the compute ratio and the bandwidth ratio."""
        compute_ratio = H100.bf16_flops / self.bf16_flops
        return (compute_ratio * H100.memory_bytes_per_second / self.memory_bytes_per_second) ** 0.5


H100 = GpuModel("H100", 990e12, 3.35e12, 80e9)
GPU_MODELS = {
    model.name: model
    for model in (H100, GpuModel("A100", 312e12, 2.04e12, 80e9), GpuModel("A10G", 70e12, 0.6e12, 24e9))
}


class GpuRates(NamedTuple):
    """Operations per second, as `estimate.py` counts operations."""

    compiled_training: float
    graph_training: float
    eager_training: float
    head_training: float
    inference: float
    scoring: float
    """Upsampling logits and accumulating confusion matrices."""


_H100_RATES = GpuRates(279e12, 184e12, 165e12, 97e12, 201e12, 42.7e12)


def get_gpu_rates(model: GpuModel) -> GpuRates:
    return GpuRates(*(rate / model.slowdown for rate in _H100_RATES))


def parse_gpu_target(text: str, settings: Settings) -> tuple[Machine, GpuModel]:
    """Returns the machine and GPU model that `text`, such as `8xH100`, describes.

    Raises `InputError` for any other text, or if `resources.workers` exceeds the GPU count.
    """
    match = re.fullmatch(r"([0-9]{1,6})X(\w+)", text.strip().upper())
    if not match or match[2] not in GPU_MODELS or not 1 <= int(match[1]) <= _MAX_GPU_COUNT:
        raise InputError(
            f"--plan-for is {text!r}, but must be COUNTxMODEL, such as 8xH100, with COUNT from 1 to "
            f"{_MAX_GPU_COUNT:,}. Choose MODEL from {', '.join(GPU_MODELS)}."
        )
    gpu_count = int(match[1])
    node_gpus = min(gpu_count, _MAX_GPUS_PER_NODE)
    machine = Machine(
        gpu_count * _CPUS_PER_GPU,
        gpu_count,
        fast_bf16=True,
        min_node_cpus=node_gpus * _CPUS_PER_GPU,
        node_gpus=node_gpus,
    )
    resources = settings.resources.model_copy(update={"cpus": None, "gpus": None})
    return machine.apply_limits(settings.model_copy(update={"resources": resources})), GPU_MODELS[match[2]]
