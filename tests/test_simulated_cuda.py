"""Runs the tests in `tests/device` on the simulated GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.simulated_cuda import build_environment

TEST_FILES = sorted(
    file for file in (Path(__file__).parent / "device").glob("test_*.py") if "encoders" not in file.name
)


@pytest.mark.skipif(not torch.version.cuda, reason="the simulation needs a CUDA build of PyTorch")
@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, id=file.stem, marks=[pytest.mark.multiprocess] * ("ray" in file.stem))
        for file in TEST_FILES
    ],
)
def test_device_tests_pass_on_the_simulated_gpu(file, tmp_path):
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", file]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        env=build_environment(),
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout + result.stderr
