"""Starts a private single-node Ray instance that uses only the loopback interface."""

import os
import re
import secrets
import site
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from orchestrator.cluster.temporary_directories import create_temporary_directory
from orchestrator.config.machine import Machine
from orchestrator.termination import block_termination_signals

_OBJECT_STORE_BYTES = 1 << 29  # The object store holds only the dataset index.

# By default malloc returns each step's tensors to the kernel, which then faults them in again in 4 KB pages.
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "THP_MEM_ALLOC_ENABLE": "1",
}


@contextmanager
def start_local_ray(machine: Machine) -> Iterator[None]:
    """Starts Ray with the resources of `machine`, listening on loopback and making no outbound connection.

    By default, Ray finds its address through a public DNS server, and probes cloud metadata addresses
    unless the home directory contains a cluster's bootstrap file.
    """
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUSERBASE": site.getuserbase(),  # The workers' HOME is the temporary directory.
        **ALLOCATOR_SETTINGS,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        # Not under TMPDIR: the paths of Ray's sockets must stay within about 100 bytes.
        temporary_directory = str(stack.enter_context(create_temporary_directory(Path("/tmp"))))
        Path(temporary_directory, "ray_bootstrap_config.yaml").write_text("{}")

        import ray

        stack.callback(ray.shutdown)
        with (
            block_termination_signals(),
            patch.dict(os.environ, HOME=temporary_directory),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init(
                "local",
                num_cpus=machine.cpus,
                num_gpus=machine.gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                _temp_dir=temporary_directory,
            )
            stack.enter_context(_start_cleanup_process(temporary_directory))
        yield


@contextmanager
def _start_cleanup_process(temporary_directory: str) -> Iterator[None]:
    """Starts a process that kills Ray's agents and removes `temporary_directory` if this one is killed.

    The two agents would otherwise keep running for a minute.
    """
    agent_pids = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if re.search(r"^ray::\w+Agent|/agent(/main)?\.py", " ".join(child.cmdline()[:3])):
                agent_pids.append(str(child.pid))
    # `read` returns when this process's end of the pipe closes.
    script = 'read line; kill -9 "$@"; sleep 2; rm -rf "$0"'
    with subprocess.Popen(
        ["sh", "-c", script, temporary_directory, *agent_pids], stdin=subprocess.PIPE
    ) as cleanup_process:
        try:
            yield
        finally:
            cleanup_process.kill()
