"""Several Ray nodes with separate cache directories, and a run directory in S3."""

import sys
import time

import pandas as pd
import pytest
import torch
from safetensors.torch import load, save_file

from orchestrator.cluster.dispatch import DispatchActor
from popseg_models.encoders.backbones import build_backbone
from tests.sandbox import ADDRESS, BIN_DIRECTORY, kill_process_tree, open_sandbox, wait_until
from tests.support import SWEEP, build_set_options, read_model_files, run_stages

pytestmark = pytest.mark.multiprocess

SETTINGS = ["recipe=smoke", "methods=pop,ft", "folds=0,1", "shots=1", "seeds=0,1"]
SETTINGS += ["base.optimizer=sgd", "base.lr=0.05", "base.orthogonality=0", "update.steps=100"]
RUN_LOCATION = "s3://results/a run"


def start_s3_server(sandbox, port):
    sandbox.start_server(
        BIN_DIRECTORY / "moto_server",
        "-H",
        "127.0.0.1",
        "-p",
        port,
        log_name=f"s3-{port}.log",
        ready_message="Running on",
    )
    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    script = "import boto3; boto3.client('s3').create_bucket(Bucket='results')"
    sandbox.run_command(sys.executable, "-c", script, **endpoint)
    return endpoint


@pytest.fixture(scope="module")
def cluster():
    with open_sandbox() as sandbox:
        sandbox.environment |= start_s3_server(sandbox, 5000) | {
            "POPSEG_CACHE": str(sandbox.directory / "driver")
        }
        for name in ("head", "first", "second"):
            sandbox.start_node(name)
        yield sandbox


def test_two_nodes_with_s3_reproduce_local_results(cluster, tmp_path):
    save_file(build_backbone("tiny", None).network.state_dict(), tmp_path / "tiny.safetensors")
    settings = [*SETTINGS, f"encoder.weights={tmp_path / 'tiny.safetensors'}"]
    command = [
        *SWEEP,
        *build_set_options(*settings, "resources.workers=2"),
        "--address",
        ADDRESS,
        "--out",
        RUN_LOCATION,
    ]
    sweep = cluster.start_process(*command, log_name="sweep.log")
    wait_until(lambda: "To do on 2 CPU" in cluster.read_log("sweep.log") or sweep.poll() is not None)
    assert "Another sweep is running" in cluster.run_command(*command, expected_status=2)
    assert sweep.wait(600) == 0, cluster.read_log("sweep.log")

    for node in ("first", "second"):
        for pattern in ("data/shapes/.ready", "indexes/*.npy", "banks/*/views/*", "weights/*"):
            assert any((cluster.directory / node).glob(pattern)), (node, pattern)
    assert not (cluster.directory / "driver/banks").exists()

    cluster.run_command(BIN_DIRECTORY / "popseg", "report", RUN_LOCATION, "--copy-to", tmp_path / "fetched")
    local_trials = run_stages(tmp_path / "local", *settings).results.trials
    fetched_trials = pd.read_parquet(tmp_path / "fetched/trials.parquet")
    assert fetched_trials["key"].tolist() == local_trials["key"].tolist()
    assert fetched_trials["total_miou"].tolist() == pytest.approx(
        local_trials["total_miou"].tolist(), abs=0.02
    )
    cluster_models, local_models = (
        read_model_files(tmp_path / "fetched"),
        read_model_files(tmp_path / "local"),
    )
    assert cluster_models.keys() == local_models.keys()
    for name in (name for name in cluster_models if name.startswith("base")):
        torch.testing.assert_close(load(cluster_models[name]), load(local_models[name]), rtol=1e-4, atol=1e-5)
    assert any((tmp_path / "fetched").glob("tensorboard/base/*/events*"))
    assert (tmp_path / "fetched/logs/ray.log").exists()
    assert "To do" not in cluster.run_command(*command)


def test_infeasible_resources_and_inaccessible_storage_fail_at_startup(cluster):
    command = [*SWEEP, *build_set_options(*SETTINGS), "--address", ADDRESS, "--out"]
    assert "there can be only 0" in cluster.run_command(
        *command, RUN_LOCATION, "--set", "resources.gpus=1", expected_status=2
    )
    assert "Cannot use s3://absent" in cluster.run_command(*command, "s3://absent/run", expected_status=1)
    misconfigured_node = cluster.start_node("third", **start_s3_server(cluster, 5001))
    try:
        assert "cannot access s3://results/other" in cluster.run_command(
            *command, "s3://results/other", expected_status=2
        )
    finally:
        kill_process_tree(misconfigured_node)


def test_a_sweep_waits_for_nodes_that_the_autoscaler_can_start(tmp_path):
    with open_sandbox() as sandbox:
        sandbox.start_node("head")
        settings = build_set_options(
            "recipe=smoke", "methods=ft", "shots=1", "folds=0", "seeds=0", "update.steps=2"
        )
        command = [*SWEEP, *settings, "--address", ADDRESS, "--out", tmp_path]
        assert "no worker node, and cannot launch one" in sandbox.run_command(*command, expected_status=2)
        (sandbox.directory / "ray_bootstrap_config.yaml").write_text(
            "{max_workers: 1, available_node_types: {small: {max_workers: 5, resources: {CPU: 1}}}}"
        )
        assert "there can be only 1" in sandbox.run_command(
            *command, "--set", "resources.cpus=2", expected_status=2
        )
        sweep = sandbox.start_process(*command, log_name="sweep.log")
        wait_until(
            lambda: "Waiting for the autoscaler" in sandbox.read_log("sweep.log") or sweep.poll() is not None
        )
        time.sleep(10)
        assert sweep.poll() is None, sandbox.read_log("sweep.log")
        sandbox.start_node("late")  # As the autoscaler would.
        assert sweep.wait(600) == 0, sandbox.read_log("sweep.log")
    assert len(pd.read_parquet(tmp_path / "trials.parquet")) == 1


def test_dispatcher_prefers_batches_whose_feature_cache_is_on_the_node():
    cache_keys = ["a", "a", "a", "b", "b", "c"]
    dispatcher = DispatchActor(cache_keys)
    requests = [("x", ["c"]), ("y", []), ("x", []), ("y", []), ("x", []), ("x", [])]
    batch_indices = [
        dispatcher.claim_batch(trial_index, *request) for trial_index, request in enumerate(requests)
    ]
    assert [cache_keys[batch_index] for batch_index in batch_indices] == ["c", "a", "b", "a", "b", "a"]
    assert sorted(batch_indices) == list(range(6))
    assert dispatcher.claim_batch(1, "z", ["c"]) == batch_indices[1]
