"""A node's own failure moves its jobs to another node."""

import errno
from pathlib import Path

import pandas as pd
import pytest

from orchestrator.cluster.node_health import is_node_fault
from orchestrator.storage.run_directory import RunDirectory
from tests.sandbox import ADDRESS, kill_process_tree, open_sandbox
from tests.support import SWEEP, build_set_options

pytestmark = pytest.mark.multiprocess

EXTERNAL_METHOD = Path(__file__).parents[1] / "examples/nearest_mean.py"
SETTINGS = build_set_options("recipe=smoke", f"methods=pop,ft,{EXTERNAL_METHOD}", "folds=0", "shots=1")


def test_broken_node_fails_no_job_unless_it_is_the_only_one(tmp_path):
    with open_sandbox() as sandbox:
        (sandbox.directory / "broken").write_text("A file, so this node cannot create its cache directory.")
        _, healthy_node, _ = (sandbox.start_node(name) for name in ("head", "healthy", "broken"))
        command = [*SWEEP, *SETTINGS, "--address", ADDRESS, "--out", tmp_path]
        output = sandbox.run_command(*command, "--seeds", "0,1")
        assert output.count("gets no more work: FileExistsError") == 1
        assert len(pd.read_parquet(tmp_path / "trials.parquet")) == 6
        assert not any(tmp_path.rglob("failure.txt"))

        # Here the node first fails in an update, as the base models exist.
        assert "gets no more work" in sandbox.run_command(*command, "--seeds", "2,3")
        assert len(pd.read_parquet(tmp_path / "trials.parquet")) == 6

        kill_process_tree(healthy_node)
        script = "import ray, time; ray.init('auto')\nwhile ray.cluster_resources()['CPU'] > 1: time.sleep(1)"
        sandbox.run_command(SWEEP[0], "-c", script, RAY_ADDRESS=ADDRESS)
        output = sandbox.run_command(*command, "--seeds", "4", expected_status=1)
        assert "Failed: update pop-fold0-shot1-seed4-lambda10: FileExistsError" in output


@pytest.mark.parametrize(
    "error, expected",
    [
        (OSError(errno.EIO, "Input/output error", "/cache/data/1.jpg"), True),
        (OSError(errno.ENOSPC, "No space left on device", "/cache/indexes/a.npy"), True),
        (OSError(errno.ENOSPC, "No space left on device", "/runs/a/base/0/checkpoint.pt"), False),
        (FileNotFoundError(errno.ENOENT, "No such file", "/home/weights.pt"), False),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("CUDA out of memory"), False),
    ],
)
def test_error_during_a_job_is_the_nodes_only_if_its_disk_or_gpu_failed(error, expected):
    assert is_node_fault(error, RunDirectory(Path("/runs/a"))) is expected
