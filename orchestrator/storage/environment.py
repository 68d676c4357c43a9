"""The software and hardware that a manifest records."""

import json
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator import __version__

_SOURCE_ROOT = Path(__file__).parents[2]


def describe_environment() -> dict[str, Any]:
    hardware = " + ".join(filter(None, [_read_gpu_name(), _read_cpu_name()]))
    return {"versions": _read_library_versions(), "commit": _read_commit(), "hardware": hardware}


@cache
def _read_library_versions() -> dict[str, str]:
    return {"popseg": __version__} | {
        name: metadata.version(name) for name in ("torch", "timm", "ray", "numpy")
    }


@cache
def _read_commit() -> str | None:
    """Returns popseg's commit, ending in `-dirty` if a checkout has changes, or None if it is unknown."""
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (_SOURCE_ROOT / ".git").exists():
            options = ["--always", "--dirty", "--abbrev=40", "--exclude=*"]
            command = ["git", "--no-optional-locks", "-C", str(_SOURCE_ROOT), "describe", *options]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(metadata.distribution("popseg").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


@cache
def _read_cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "", re.M)
    return match[1] if match else platform.machine()


def _read_gpu_name() -> str | None:
    """Returns the name of the GPU that this process uses, without importing PyTorch or initialising CUDA."""
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else None
