"""A simulated `cuda:0` that computes on the CPU, with CUDA's autocast policy and rules for mixing devices.

It records host synchronisations and operations, and its CUDA graphs replay recorded operations with their
recorded arguments. It does not model races between streams, cuDNN, NCCL, the compiler or memory use.
It uses PyTorch's private interfaces and cannot be undone, so it is installed only in subprocesses.
"""

import os
from pathlib import Path

_DIRECTORY = Path(__file__).parent


def build_environment():
    """Returns the environment variables that enable the simulated GPU in a process and its Ray workers."""
    startup_directory = _DIRECTORY / "startup"
    return os.environ | {
        "POPSEG_SIMULATED_CUDA": "1",
        "PATH": os.pathsep.join([str(startup_directory), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(map(str, [startup_directory, _DIRECTORY.parents[1]])),
    }
