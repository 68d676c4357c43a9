"""These tests run on a real GPU, and in a subprocess of `test_simulated_cuda.py` on the simulated one.

The files are numbered so that the most informative run first.
"""

import pytest
import torch

import orchestrator.config.gpu_support  # noqa: F401  Importing it installs a simulated GPU, if one is set up.
from tests.device.support import IS_SIMULATED

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]
collect_ignore = ["test_3_encoders.py" if IS_SIMULATED else "test_traces.py"]


@pytest.fixture(autouse=True)
def disable_tf32():
    """Disables TF32 convolutions, so that fp32 results on a GPU are comparable with those on the CPU."""
    with torch.backends.cudnn.flags(enabled=not IS_SIMULATED, allow_tf32=False):
        yield
