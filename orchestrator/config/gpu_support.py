"""Checks that PyTorch supports this machine's GPUs. Imported only if the NVIDIA driver is installed."""

import re
import warnings

import torch

from orchestrator.errors import UnsupportedGpuError

_REINSTALL_HINT = "install a PyTorch build for another CUDA version (see pytorch.org/get-started)"


def inspect_gpus() -> tuple[int, bool]:
    """Returns the number of visible GPUs, and whether all have bf16 instructions. See `check_gpu_support`."""
    if gpu_count := torch.cuda.device_count():
        check_gpu_support()
    return gpu_count, all(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(gpu_count))


def check_gpu_support() -> None:
    """Raises `UnsupportedGpuError` if CUDA does not initialise, or PyTorch has no kernels for a GPU."""
    build_name = f"PyTorch {torch.__version__}"
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns about both conditions, in many lines.
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
            raise UnsupportedGpuError(
                f"{build_name} cannot initialise CUDA ({cause}). "
                f"Install an NVIDIA driver that supports CUDA {torch.version.cuda}, or {_REINSTALL_HINT}"
            ) from error
        architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        for index in range(torch.cuda.device_count()):
            capability = torch.cuda.get_device_capability(index)
            # Machine code (sm) runs within its major version, and PTX (compute) on every later GPU.
            if architectures and not any(
                (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
                for kind, major, minor in architectures
            ):
                raise UnsupportedGpuError(
                    f"{build_name} has no kernels for GPU {index}, {torch.cuda.get_device_name(index)} "
                    f"(compute capability {capability[0]}.{capability[1]}). "
                    f"Hide it with CUDA_VISIBLE_DEVICES, or {_REINSTALL_HINT}"
                )
