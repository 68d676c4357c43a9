"""Validates cluster.yaml against Ray's schema and EC2's API model, and launches it in a sandbox."""

import getpass
import json
import os
import platform
import re
import site
import subprocess
import sys
from pathlib import Path

import botocore.session
import pandas as pd
import pytest
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

from orchestrator.cluster.allocation import allocate_base_resources
from orchestrator.cluster.remote import list_launchable_nodes, summarize_nodes
from orchestrator.config.settings import ResourceSettings
from orchestrator.planning.estimate import estimate_fold_cache_bytes
from orchestrator.planning.plan import PendingJobs
from popseg_datasets.catalog import BUILTIN_DATASETS
from tests.sandbox import BIN_DIRECTORY, RAY_LOOPBACK_ENVIRONMENT, open_sandbox, wait_until
from tests.test_plan import plan_sweep

pytestmark = pytest.mark.multiprocess

ROOT = Path(__file__).parents[1]


def load_cluster_config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def read_pinned_python():
    (version,) = re.findall(r"version=(\d+\.\d+\.\d+);", " ".join(load_cluster_config()["setup_commands"]))
    return version


def test_all_nodes_get_one_patch_version_of_the_projects_python_that_uv_can_download():
    version = read_pinned_python()
    assert version.startswith((ROOT / ".python-version").read_text().strip() + ".")
    list_command = [
        BIN_DIRECTORY / "uv",
        "python",
        "list",
        "--offline",
        "--only-downloads",
        "--all-versions",
        version,
    ]
    assert f"cpython-{version}-" in subprocess.run(list_command, capture_output=True, text=True).stdout


def test_config_passes_ray_schema_and_overrides_unsafe_defaults():
    validate_config(config := prepare_config(load_cluster_config()))
    commands = json.dumps([value for key, value in config.items() if key.endswith("_commands")])
    assert "0.0.0.0" not in commands
    assert "ray-wheels" not in commands
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_node_configs_are_valid_ec2_requests_with_existing_roles():
    request_shape = (
        botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    )
    resources = yaml.safe_load((ROOT / "cluster-access.yaml").read_text())["Resources"].values()
    profiles = {resource["Properties"].get("InstanceProfileName") for resource in resources}

    def check_enum_values(value, shape):
        """Checks enum values, because botocore validates only names and types."""
        if isinstance(value, dict | list):
            for name, part in value.items() if isinstance(value, dict) else enumerate(value):
                check_enum_values(part, shape.members[name] if isinstance(value, dict) else shape.member)
        elif getattr(shape, "enum", None):
            assert value in shape.enum

    for node_type in load_cluster_config()["available_node_types"].values():
        validate_parameters(node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}, request_shape)
        check_enum_values(node_type["node_config"], request_shape)
        assert node_type["node_config"]["IamInstanceProfile"]["Name"] in profiles


def test_a_sweep_plans_for_the_workers_that_do_not_exist_yet():
    machine = summarize_nodes([{"memory": 1e9}], list_launchable_nodes(prepare_config(load_cluster_config())))
    assert (machine.gpus, machine.cpus, machine.fast_bf16, machine.is_autoscaling) == (4, 64, True, True)
    assert (
        allocate_base_resources(
            plan_sweep("methods=pop", "folds=0", "base.batch_size=128").bases,
            machine,
            ResourceSettings(),
            batch_norm=True,
            train_count=10_582,
        ).worker_count
        == 1
    )


def run_worker_setup(directory, *, is_mounted):
    """Runs the workers' set-up twice with stubs of `mountpoint` and `sudo`, and returns the new variables."""
    (directory / "bin").mkdir()
    for name, script in {"mountpoint": f"exit {int(not is_mounted)}", "sudo": 'exec "$@"'}.items():
        (directory / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / "bin" / name).chmod(0o755)
    (directory / ".bashrc").touch()
    environment = {"HOME": str(directory), "PATH": f"{directory}/bin:{os.defpath}"}
    for command in 2 * load_cluster_config()["worker_setup_commands"]:
        local_command = command.replace("/opt/dlami/nvme", str(directory / "nvme"))
        subprocess.run(["bash", "-c", local_command], env=environment, check=True)
    assert len((directory / ".bashrc").read_text().splitlines()) == is_mounted
    output = subprocess.check_output(["bash", "-c", ". ~/.bashrc; env"], env=environment, text=True)
    return dict(line.split("=", 1) for line in output.splitlines() if line.startswith("POPSEG_"))


def test_workers_cache_a_default_coco_fold_on_nvme(tmp_path):
    variables = run_worker_setup(tmp_path, is_mounted=True)
    assert variables["POPSEG_FEATURE_CACHE"] == str(tmp_path / "nvme/popseg")
    assert (tmp_path / "nvme/popseg").is_dir()
    plan = plan_sweep("dataset=coco")
    fold_bytes = estimate_fold_cache_bytes(
        PendingJobs(plan.bases, plan.updates, plan.scores), *BUILTIN_DATASETS["coco"].sizes
    )
    instance_type = load_cluster_config()["available_node_types"]["gpu"]["node_config"]["InstanceType"]
    usable_bytes = 0.9 * {"g5.4xlarge": 600e9}[instance_type]
    assert 160e9 < fold_bytes <= float(variables["POPSEG_FEATURE_CACHE_GB"]) * 1e9 <= usable_bytes


def test_workers_without_mounted_nvme_keep_the_default_cache(tmp_path):
    assert run_worker_setup(tmp_path, is_mounted=False) == {}
    assert not (tmp_path / "nvme").exists()


def test_no_command_formats_a_disk():
    commands = json.dumps(
        [value for key, value in load_cluster_config().items() if key.endswith("_commands")]
    )
    assert not re.search(r"\b(mkfs|mke2fs|wipefs|dd|parted|s?fdisk|pvcreate|mdadm|blkdiscard)\b", commands)


def test_ray_up_installs_the_project_and_a_sweep_outlives_its_connection(monkeypatch):
    monkeypatch.chdir(ROOT)
    with open_sandbox("/usr/sbin/sshd", "ssh", "rsync", "tmux") as sandbox:
        home = start_sshd(sandbox)
        config = load_cluster_config()
        del config["available_node_types"], config["head_node_type"], config["max_workers"]
        config["provider"] = {"type": "local", "head_ip": "127.0.0.1", "worker_ips": []}
        config["auth"] = {
            "ssh_user": getpass.getuser(),
            "ssh_private_key": str(sandbox.directory / "key"),
        }
        # Without a network, uv cannot download the pinned interpreter, so use the current one.
        config["setup_commands"] = [
            command.replace(read_pinned_python(), platform.python_version())
            for command in config["setup_commands"]
        ]
        (file := sandbox.directory / "cluster.yaml").write_text(yaml.safe_dump(config))
        del sandbox.environment["RAY_AUTH_MODE"], sandbox.environment["RAY_AUTH_TOKEN"]

        sandbox.run_command(BIN_DIRECTORY / "ray", "up", "-y", "--disable-usage-stats", file)
        assert any(home.glob("popseg-venv/lib/*/site-packages/orchestrator/config/recipes/smoke.yaml"))
        unauthenticated_script = "import ray; ray.init('127.0.0.1:6379')"
        assert "uthentication" in sandbox.run_command(
            sys.executable,
            "-c",
            unauthenticated_script,
            expected_status=1,
            RAY_AUTH_MODE="disabled",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )

        sweep = "popseg sweep --recipe smoke --methods pop --folds 0 --address auto --out run"
        sandbox.run_command(
            BIN_DIRECTORY / "ray", "exec", file, "--tmux", f"{sweep} >log 2>&1; echo $? >status"
        )
        assert not (home / "status").exists()
        wait_until(lambda: (home / "status").exists() and (home / "status").read_text(), 600)
        assert (home / "status").read_text() == "0\n", (home / "log").read_text()
        sandbox.run_command(BIN_DIRECTORY / "ray", "rsync-down", file, "run/", sandbox.directory / "fetched")
        assert (
            pd.read_parquet(sandbox.directory / "fetched/summary.parquet")["complete"].tolist() == [True] * 3
        )
        assert (sandbox.directory / "fetched/tables/table1.md").exists()
        sandbox.run_command(BIN_DIRECTORY / "ray", "down", "-y", file)


def start_sshd(sandbox):
    """Starts sshd and returns its home directory, whose virtual environment reuses this one's packages."""
    directory, home = sandbox.directory, sandbox.directory / "h"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "popseg-venv"], check=True)
    (next(home.glob("popseg-venv/lib/*/site-packages")) / "host-packages.pth").write_text(
        site.getsitepackages()[0]
    )
    (ray := home / "popseg-venv/bin/ray").write_text(
        f"#!{ray.parent}/python\nfrom ray.scripts.scripts import main\nmain()\n"
    )
    ray.chmod(0o755)
    (home / ".bashrc").touch()
    (home / "popseg-uv/bin").mkdir(parents=True)
    (home / "popseg-uv/bin/pip").symlink_to(BIN_DIRECTORY / "pip")  # The set-up then skips apt.
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"], check=True)
    other_accounts = [
        line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")
    ]
    (directory / "passwd").write_text("\n".join([f"root:x:0:0::{home}:/bin/bash", *other_accounts, ""]))
    sandbox.run_command(
        "sh",
        "-c",
        f"mount --bind {directory}/passwd /etc/passwd && mount -t tmpfs none /run && mkdir /run/sshd",
    )
    offline_environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "PIP_NO_INDEX": 1,
        "PIP_NO_BUILD_ISOLATION": 0,
        "RAY_TMPDIR": directory,
        "TMUX_TMPDIR": directory,
    }
    environment = " ".join(
        f"{name}={value}" for name, value in (RAY_LOOPBACK_ENVIRONMENT | offline_environment).items()
    )
    (directory / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {directory}/key\nAuthorizedKeysFile {directory}/key.pub\n"
        f"StrictModes no\nPasswordAuthentication no\nSetEnv {environment}\n"
    )
    sandbox.start_server(
        "/usr/sbin/sshd",
        "-De",
        "-f",
        directory / "sshd_config",
        log_name="sshd.log",
        ready_message="listening",
    )
    return home
