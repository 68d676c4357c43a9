"""Tests GPUs and drivers that the installed PyTorch cannot use, and systems without `fcntl`."""

import subprocess
import sys

import pytest
import torch

from orchestrator.config import machine
from orchestrator.config.settings import ResourceSettings
from orchestrator.errors import InputError
from tests.support import FIXTURES, run_verb

OLD_DRIVER_ERROR = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update it.\nOr else."
)


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_gpus(*capabilities, architectures="sm_75 sm_80 sm_90 sm_120 compute_120", driver_error=None):
        def initialize_cuda():
            if driver_error:
                raise RuntimeError(driver_error)

        machine._warn_once.cache_clear()
        monkeypatch.setattr(machine.shutil, "which", lambda program: program)
        monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")

    return install_gpus


@pytest.mark.parametrize(
    ("capabilities", "has_bf16"),
    [([(9, 0)], True), ([(8, 9)], True), ([(13, 0)], True), ([(7, 5)], False), ([(8, 0), (7, 5)], False)],
)
def test_bf16_is_enabled_only_if_every_gpu_supports_it(mock_gpus, capabilities, has_bf16):
    mock_gpus(*capabilities)
    detected = machine.detect_machine(ResourceSettings())
    assert (detected.gpus, detected.fast_bf16) == (len(capabilities), has_bf16)


@pytest.mark.parametrize("capabilities", [[(7, 0)], [(6, 0)], [(10, 0)], [(9, 0), (7, 0)]])
def test_gpu_without_kernels_is_rejected_with_its_index(mock_gpus, capabilities):
    mock_gpus(*capabilities)
    with pytest.raises(InputError, match=f"no kernels for GPU {len(capabilities) - 1}, Tesla V100"):
        machine.detect_machine(ResourceSettings())
    assert machine.detect_machine(ResourceSettings(gpus=0)).gpus == 0


@pytest.mark.parametrize(
    ("capability", "driver_error", "cause"),
    [((7, 0), None, "compute capability 7.0"), ((9, 0), OLD_DRIVER_ERROR, "too old (found version 12020)")],
)
def test_unsupported_gpu_fails_sweep_and_predict_falls_back_to_cpu(
    mock_gpus, tmp_path, caplog, capability, driver_error, cause
):
    mock_gpus(capability, driver_error=driver_error)
    (line,) = run_verb("sweep", "--out", tmp_path / "run", status=2).splitlines()
    assert cause in line
    assert "install a PyTorch build" in line
    assert "resources.gpus=0" in line

    for _ in range(2):
        run_verb(
            "predict", FIXTURES / "format-1/model", FIXTURES / "data/images/val/0.png", "--out", tmp_path
        )
    assert (tmp_path / "0.png").exists()
    (warning,) = caplog.messages
    assert warning.startswith("Using the CPU")
    assert cause in warning
    assert "\n" not in warning


def test_the_api_imports_without_fcntl():
    program = "import sys; sys.modules['fcntl'] = None; import orchestrator.api"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
