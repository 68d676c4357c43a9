"""Connects to a running Ray cluster and determines its current and launchable resources."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import yaml

from orchestrator.config.machine import Machine
from orchestrator.errors import InputError, StorageError
from orchestrator.storage.files import Location, write_atomically
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.termination import block_termination_signals

NodeResources = dict[str, float]
"""Maps the name of each Ray resource of a node to its quantity."""

_ACCELERATORS_WITHOUT_BF16 = [f"accelerator_type:{gpu_model}" for gpu_model in ("T4", "V100", "P100")]
_PROBE_TIMEOUT_SECONDS = 90


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Machine]:
    try:
        with block_termination_signals():
            ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"Cannot join a Ray cluster at {address} ({reason}). Check --address.") from error
    try:
        running_nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        # `ray up` stores its configuration on the head node, and Ray has no API that lists the node types.
        config_file = Path("~/ray_bootstrap_config.yaml").expanduser()
        launchable_nodes = (
            list_launchable_nodes(yaml.safe_load(config_file.read_bytes())) if config_file.exists() else []
        )
        if not any(node.get("CPU") for node in running_nodes + launchable_nodes):
            raise InputError(
                f"The cluster at {address} has no worker node, and cannot launch one. Start one."
            )
        yield summarize_nodes(running_nodes, launchable_nodes)
    finally:
        ray.shutdown()


def list_launchable_nodes(config: dict[str, Any]) -> list[NodeResources]:
    """Returns the resources that `config` declares for the head and every worker node it may launch."""
    node_types = config.get("available_node_types", {})
    workers = [
        node_type.get("resources", {})
        for node_type in node_types.values()
        for _ in range(node_type.get("max_workers", 0))
    ]
    head = node_types.get(config.get("head_node_type"), {}).get("resources", {})
    return [head, *sorted(workers, key=lambda node: -node.get("GPU", 0))[: config.get("max_workers")]]


def summarize_nodes(
    running_nodes: Sequence[NodeResources], launchable_nodes: Sequence[NodeResources]
) -> Machine:
    def count_gpus_and_cpus(nodes: Sequence[NodeResources]) -> tuple[float, float]:
        return sum(node.get("GPU", 0) for node in nodes), sum(node.get("CPU", 0) for node in nodes)

    nodes = max(running_nodes, launchable_nodes, key=count_gpus_and_cpus)
    gpu_count = int(count_gpus_and_cpus(nodes)[0])
    worker_nodes = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not gpu_count)]
    return Machine(
        int(count_gpus_and_cpus(worker_nodes)[1]),
        gpu_count,
        fast_bf16=gpu_count > 0
        and not any(resource in node for node in worker_nodes for resource in _ACCELERATORS_WITHOUT_BF16),
        min_node_cpus=int(min(node["CPU"] for node in worker_nodes)),
        node_gpus=int(min(node.get("GPU", 0) for node in worker_nodes)),
        is_autoscaling=nodes is not running_nodes,
    )


def check_shared_storage(run_directory: RunDirectory) -> None:
    """Raises `InputError` unless every running worker node can read a new file in `run_directory`."""
    probe_file, token = run_directory.path / ".popseg-probe", uuid.uuid4().bytes
    write_atomically(probe_file, token)
    address_by_ref = {}
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            task = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]})(_find_read_error)
            address_by_ref[task.remote(probe_file, token)] = node["NodeManagerAddress"]
    ready_refs, _ = ray.wait(
        list(address_by_ref), num_returns=len(address_by_ref), timeout=_PROBE_TIMEOUT_SECONDS
    )
    for result_ref in ready_refs:
        node_address = address_by_ref[result_ref]
        try:
            read_error = ray.get(result_ref)
        except ray.exceptions.RayTaskError as error:
            raise InputError(
                f"The node at {node_address} cannot run popseg ({error.cause!r}). Install it there."
            ) from error
        except ray.exceptions.RayError:  # The node has died, so it needs no access.
            continue
        if read_error:
            raise InputError(
                f"The node at {node_address} cannot access {run_directory.path} ({read_error}). "
                "Set --out to a directory that every node mounts at that path, or to s3://BUCKET/PREFIX."
            )
    probe_file.unlink(missing_ok=True)


def _find_read_error(probe_file: Location, token: bytes) -> str | None:
    """Returns the reason why `probe_file` cannot be read or differs from `token`, or None."""
    try:
        return None if probe_file.read_bytes() == token else "it has a different directory at that path"
    except (OSError, StorageError) as error:
        return "it does not exist there" if isinstance(error, FileNotFoundError) else str(error)
