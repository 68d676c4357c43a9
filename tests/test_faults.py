"""Killed processes, lost nodes, full disks, corrupted files and outages."""

import contextlib
import os
import random
import threading
import time
import uuid

import boto3
import pandas as pd
import psutil
import pytest
from moto.server import ThreadedMotoServer

from orchestrator.cluster.runner import Runner
from orchestrator.errors import InputError, StorageError
from orchestrator.report import write_report
from orchestrator.runtime.workspace import BASE_BAR, UPDATE_BAR
from orchestrator.storage.files import write_atomically
from tests.sandbox import ADDRESS, MOCK_AWS_ENVIRONMENT, kill_process_tree, open_sandbox, wait_until
from tests.support import SWEEP, build_set_options, prepare_run, read_model_files, run_stages

pytestmark = pytest.mark.multiprocess

KILL_COUNT = int(os.environ.get("POPSEG_KILLS", 4))
WORKER_TITLES = {"base": "ray::RayTrainWorker", "updates": "ray::ImplicitFunc"}


def test_successful_sweep_logs_no_traceback(tmp_path):
    options = build_set_options("recipe=smoke", "methods=pop", "folds=0", "shots=1", "seeds=0")
    with open_sandbox() as sandbox:
        output = sandbox.run_command(*SWEEP, *options, "--out", tmp_path)
    assert "Traceback" not in output + (tmp_path / "logs/ray.log").read_text()


def test_random_kills_change_no_table(tmp_path):
    steps = 800 + 50 * KILL_COUNT  # So that each phase outlasts its kills.
    settings = ["recipe=smoke", "methods=pop,ft", "folds=0,1", "shots=1", "seeds=0", f"base.steps={steps}"]
    settings += [f"update.steps={steps}", "resources.checkpoint_seconds=0.2"]
    rng, run_directory = random.Random(0), tmp_path / "faulted"
    # Every kind of kill target in random order, with half of the kills in each phase.
    targets = [target for _ in range(KILL_COUNT // 4) for target in rng.sample(["node", "driver"], 2)]
    planned_kills = [
        (phase, target)
        for phase, phase_targets in zip(WORKER_TITLES, (targets[::2], targets[1::2]), strict=True)
        for target in rng.sample([*phase_targets, *["worker"] * (KILL_COUNT // 4)], KILL_COUNT // 2)
    ]

    def read_checkpoint_steps(phase):
        with contextlib.suppress(FileNotFoundError):
            return {(file, file.read_text()) for file in run_directory.glob(f"{phase}/*/checkpoint.step")}
        return set()

    with open_sandbox() as sandbox:
        sandbox.start_node("head")
        nodes = [sandbox.start_node(name) for name in ("first", "second")]
        command = [*SWEEP, *build_set_options(*settings), "--address", ADDRESS, "--out", run_directory]
        driver, manifest_mtimes = sandbox.start_process(*command, log_name="sweep.log"), {}
        for index, (phase, target) in enumerate(planned_kills):
            previous_state = read_checkpoint_steps(phase)
            wait_until(lambda: read_checkpoint_steps(phase) - previous_state or driver.poll() is not None)  # noqa: B023
            time.sleep(rng.uniform(0, 0.4))
            assert driver.poll() is None, sandbox.read_log("sweep.log")
            if target == "driver":
                kill_process_tree(driver)
                driver = sandbox.start_process(*command, log_name="sweep.log")
            elif target == "node":
                kill_process_tree(nodes.pop(rng.randrange(2)))
                nodes.append(sandbox.start_node(f"new{index}"))
            else:
                rng.choice(wait_until(lambda: find_worker_processes(nodes, WORKER_TITLES[phase]))).kill()  # noqa: B023
            manifest_mtimes = {
                file: file.stat().st_mtime_ns for file in run_directory.glob("*/*/manifest.json")
            } | manifest_mtimes
        assert driver.wait(900) == 0, sandbox.read_log("sweep.log")

    assert {file: file.stat().st_mtime_ns for file in manifest_mtimes} == manifest_mtimes  # No job ran twice.
    write_report(run_stages(tmp_path / "reference", *settings).workspace.run_directory)
    assert read_model_files(run_directory) == read_model_files(tmp_path / "reference")
    for table in (tmp_path / "reference/tables").glob("*.csv"):
        if table.name != "times.csv":  # It has wall-clock times.
            assert (run_directory / "tables" / table.name).read_text() == table.read_text()
    assert pd.read_parquet(run_directory / "trials.parquet")["key"].nunique() == 4


def find_worker_processes(nodes, title):
    processes = []
    for process in (child for node in nodes for child in psutil.Process(node.pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += [process] * " ".join(process.cmdline()).startswith(title)
    return processes


def test_disk_full_and_out_of_memory_are_reported_and_other_jobs_are_kept(tmp_path):
    command = [
        *SWEEP,
        *build_set_options("recipe=smoke", "folds=0", "shots=1", "seeds=0"),
        "--out",
        tmp_path / "run",
    ]
    with open_sandbox() as sandbox:
        sandbox.run_command("mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path)
        # This model takes 0.7 MB.
        wide_model_options = build_set_options("per_method.ft.encoder.width=4096", "resources.cpus=1")
        output = sandbox.run_command(*command, "--methods", "pop,ft", *wide_model_options, expected_status=1)
        assert "No space left on device" in output
        assert "Traceback" not in output
        stat_command = ["sh", "-c", f"cd {tmp_path}/run && stat -c '%n %y' base/*/manifest.json"]
        previous_state = sandbox.run_command(*stat_command)

        sandbox.run_command("mount", "-o", "remount,size=100m", tmp_path)
        # These views need 10 GB of features.
        large_view_options = build_set_options("per_method.ft.views.size=1536", "resources.cpus=1")
        memory_limit_command = ["prlimit", f"--data={4 << 30}"]
        output = sandbox.run_command(
            *memory_limit_command,
            *command,
            "--methods",
            "ft,pop",
            *wide_model_options,
            *large_view_options,
            expected_status=1,
        )
        assert "Failed: base training ft-fold0: it ran out of memory" in output
        assert "incomplete" not in next(line for line in output.splitlines() if "POP" in line)
        assert set(previous_state.splitlines()) <= set(sandbox.run_command(*stat_command).splitlines())
        wait_until(
            lambda: (
                not {"raylet", "gcs_server", "python"} & set(sandbox.run_command("ps", "-eo", "comm").split())
            ),
            20,
        )


def build_interrupt_callback(bar, step):
    def report_progress(name, part, done, total):
        if (name, done) == (bar, step):
            raise KeyboardInterrupt

    return report_progress


def test_truncated_checkpoint_is_retrained_and_truncated_model_is_reported(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_stages(
            tmp_path / "run", "resources.checkpoint_seconds=0", report=build_interrupt_callback(BASE_BAR, 5)
        )
    (checkpoint,) = tmp_path.rglob("checkpoint.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    run_stages(tmp_path / "run")
    run_stages(tmp_path / "reference")
    assert read_model_files(tmp_path / "run") == read_model_files(tmp_path / "reference")

    (model,) = tmp_path.glob("run/base/*/model.safetensors")
    model.write_bytes(model.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{model.parent} is damaged"):
        run_stages(tmp_path / "run", "seeds=1")


def test_short_outage_is_retried_and_long_outage_raises_storage_error(tmp_path, monkeypatch):
    servers = [ThreadedMotoServer("127.0.0.1", 0, verbose=False)]
    servers[0].start()
    port, bucket = servers[0].get_host_and_port()[1], uuid.uuid4().hex
    for name, value in (MOCK_AWS_ENVIRONMENT | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
        monkeypatch.setenv(name, value)
    boto3.client("s3").create_bucket(Bucket=bucket)

    def restart_server():
        servers.append(ThreadedMotoServer("127.0.0.1", port, verbose=False))  # With the same objects.
        servers[-1].start()

    def build_outage_callback(bar, seconds):
        def report_progress(name, part, done, total):
            if (name, done) == (bar, 2):
                servers[-1].stop()
                if seconds:
                    threading.Timer(seconds, restart_server).start()

        return report_progress

    run_directory = f"s3://{bucket}/run"
    try:
        run_stages(run_directory, report=build_outage_callback(BASE_BAR, 2))
        assert len(servers) == 2
        monkeypatch.setenv("POPSEG_STORAGE_SECONDS", "1")
        with pytest.raises(StorageError, match=f"Cannot use {run_directory}"):
            run_stages(run_directory, "seeds=0,1", report=build_outage_callback(UPDATE_BAR, None))
        restart_server()
        bars = []
        resumed_trials = run_stages(
            run_directory, "seeds=0,1", report=lambda bar, *counts: bars.append(bar)
        ).results.trials
    finally:
        servers[-1].stop()
    assert (bars.count(BASE_BAR), bars.count(UPDATE_BAR)) == (0, 4)
    assert resumed_trials["total_miou"].equals(run_stages(tmp_path, "seeds=0,1").results.trials["total_miou"])


def test_job_fails_after_repeated_worker_loss_without_progress(tmp_path):
    plan, workspace = prepare_run(tmp_path, "seeds=0,1")
    runner, run_directory = Runner(workspace, None, None, {}), workspace.run_directory
    stalled_job, progressing_job = plan.updates
    retried_jobs = []
    for step in range(5):
        write_atomically(run_directory.get_job_file(progressing_job, "checkpoint.step"), str(step).encode())
        retried_jobs.append(runner.select_retryable_jobs(plan.updates, "killed"))
    assert retried_jobs == [[stalled_job, progressing_job]] * 2 + [[progressing_job]] * 3
    assert (run_directory.read_failure(stalled_job), run_directory.read_failure(progressing_job)) == (
        "killed",
        None,
    )
