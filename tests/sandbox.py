"""Private network, PID and mount namespaces for tests that start Ray clusters.

Processes in a sandbox cannot reach other hosts or see other Ray instances, and are killed when it closes.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

BIN_DIRECTORY = Path(sys.executable).parent
UNSHARE_COMMAND = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
MOCK_AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
RAY_LOOPBACK_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "GLOO_SOCKET_IFNAME": "lo",
}
HOST = "127.0.0.2"  # Ray would replace 127.0.0.1 with an external address.
ADDRESS = f"{HOST}:6379"


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Sandbox:
    def __init__(self, namespace_process, directory):
        self.directory, self._init_pid = directory, psutil.Process(namespace_process.pid).children()[0].pid
        (directory / "ray_bootstrap_config.yaml").write_text("{}")  # Disables Ray's metadata probe.
        self.environment = os.environ | MOCK_AWS_ENVIRONMENT | RAY_LOOPBACK_ENVIRONMENT
        self.environment |= {"HOME": str(directory), "RAY_TMPDIR": str(directory), "TMPDIR": str(directory)}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

    def start_process(self, *command, log_name, **environment):
        nsenter_command = [
            "nsenter",
            "-t",
            self._init_pid,
            "-n",
            "-p",
            "-m",
            f"--wdns={Path.cwd()}",
            *command,
        ]
        with (self.directory / log_name).open("w") as output:
            return subprocess.Popen(
                list(map(str, nsenter_command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.environment | environment,
            )

    def read_log(self, log_name):
        return (self.directory / log_name).read_text()

    def run_command(self, *command, expected_status=0, **environment):
        exit_status = self.start_process(*command, log_name="run.log", **environment).wait(900)
        assert exit_status == expected_status, self.read_log("run.log")
        return self.read_log("run.log")

    def start_server(self, *command, log_name, ready_message, **environment):
        process = self.start_process(*command, log_name=log_name, PYTHONUNBUFFERED="1", **environment)
        wait_until(lambda: ready_message in self.read_log(log_name) or process.poll() is not None)
        assert process.poll() is None, self.read_log(log_name)
        return process

    def start_node(self, name, *options, **environment):
        """Starts a node with a separate cache directory, and 0 CPUs if `name` is "head" or 1 otherwise."""
        role_options = ["--address", ADDRESS, "--num-cpus=1"]
        if name == "head":
            role_options = ["--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false"]
        port_options = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        node_options = [f"--node-ip-address={HOST}", "--num-gpus=0", "--object-store-memory=100000000"]
        return self.start_server(
            BIN_DIRECTORY / "ray", "start", "--block", *role_options, *port_options, *node_options, *options,
            log_name=f"{name}.log", ready_message="Ray runtime started",
            POPSEG_CACHE=str(self.directory / name), **environment,
        )  # fmt: skip


@contextlib.contextmanager
def open_sandbox(*programs):
    missing_programs = [
        program for program in ("unshare", "nsenter", "ip", *programs) if not shutil.which(program)
    ]
    if missing_programs or subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {missing_programs or 'root, for namespaces'}"
        )
    script = "ip link set lo up && echo ready && while :; do sleep 1000 & wait; done"
    with (
        tempfile.TemporaryDirectory("", "s", "/tmp", True) as directory,  # Ray's sockets need short paths.
        subprocess.Popen(
            [*UNSHARE_COMMAND, "bash", "-c", script], stdout=subprocess.PIPE
        ) as namespace_process,
    ):
        try:
            assert namespace_process.stdout.readline() == b"ready\n"
            yield Sandbox(namespace_process, Path(directory))
        finally:
            kill_process_tree(namespace_process)
