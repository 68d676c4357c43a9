"""Tells a node's failure from a job's, and keeps further work away from that node."""

import errno
import math
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group

from orchestrator.config.machine import Machine
from orchestrator.errors import NodeError, StorageError
from orchestrator.execution.failures import describe_failure
from orchestrator.storage.run_directory import RunDirectory

_DISK_ERRORS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_GPU_ERRORS = (
    "uncorrectable",
    "busy or unavailable",
    "CUDA driver",
    "no CUDA-capable device",
    "CUDA unknown error",
)
_MAX_REPLACED_NODES = 2  # If more new nodes fail, the cause is common to all.


class NodeHealthActor:
    def __init__(self, machine: Machine, required_device_count: int) -> None:
        """`required_device_count` is the number of GPUs, or else cores, that one job needs at once."""
        self._machine, self._required_device_count = machine, required_device_count
        self._messages: dict[str, str] = {}
        self._reservations: list[PlacementGroup] = []
        self._returned_job_count = 0

    def exclude_node(self, node_id: str, reason: str) -> bool:
        """Returns False, and keeps the node, if the jobs could run nowhere else."""
        if node_id not in self._messages:
            nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
            if node_id not in nodes or not self._has_capacity_without(nodes, node_id):
                return False
            address = nodes[node_id]["NodeManagerAddress"]
            self._messages[node_id] = f"The node {node_id[:8]} at {address} gets no more work: {reason}"
            # Ray Tune cannot avoid a node, but no job fits on one whose cores are all reserved. Each core
            # is requested separately, so that it is reserved as soon as it is free.
            self._reservations += [
                placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": node_id}])
                for _ in range(math.floor(nodes[node_id]["Resources"].get("CPU", 0)))
            ]
        self._returned_job_count += 1
        return True

    def _has_capacity_without(self, nodes: Mapping[str, Any], node_id: str) -> bool:
        device = "GPU" if self._machine.gpus else "CPU"
        counts = {key: node["Resources"].get(device, 0) for key, node in nodes.items()}
        excluded_count = sum(counts.get(key, 0) for key in [*self._messages, node_id])
        total_count = sum(counts.values())
        if self._machine.is_autoscaling and len(self._messages) < _MAX_REPLACED_NODES:
            total_count = max(total_count, self._machine.gpus or self._machine.cpus)
        return total_count - excluded_count >= self._required_device_count

    def get_messages(self) -> dict[str, str]:
        """Returns the cause of each exclusion, by node ID."""
        return self._messages

    def count_returned_jobs(self) -> int:
        return self._returned_job_count


def is_node_fault(error: Exception, run_directory: RunDirectory) -> bool:
    """Returns whether `error`, raised during a job, comes from the node's own disk or GPU."""
    if isinstance(error, OSError):
        is_local = error.filename and not str(error.filename).startswith(str(run_directory.path))
        return error.errno in _DISK_ERRORS and bool(is_local)
    return isinstance(error, RuntimeError) and any(pattern in str(error) for pattern in _GPU_ERRORS)


def raise_if_node_is_excluded(health_actor: Any, error: Exception | None = None) -> None:
    """Reports `error` as this node's. Raises `NodeError` if the node is excluded, now or from earlier."""
    node_id = ray.get_runtime_context().get_node_id()
    if health_actor is None or isinstance(error, StorageError | NodeError | ray.exceptions.RayError):
        return
    if error or node_id in ray.get(health_actor.get_messages.remote()):
        reason = describe_failure(error) if error else "it failed earlier"
        if ray.get(health_actor.exclude_node.remote(node_id, reason)):
            raise NodeError(f"its node failed: {reason}") from error
