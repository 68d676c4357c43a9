"""Installs the simulated GPU when `gpu_support` is imported, so Ray's helper processes skip PyTorch."""

import os
import sys
from pathlib import Path


class InstallOnImport:
    def find_spec(self, name, path, target=None):
        if name == "orchestrator.config.gpu_support":
            from tests.simulated_cuda.runtime import install_simulated_cuda

            install_simulated_cuda()
            if directory := os.environ.get("POPSEG_SIMULATED_CUDA_PROCESSES"):
                Path(directory, str(os.getpid())).touch()


sys.meta_path.insert(0, InstallOnImport())
