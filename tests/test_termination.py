"""SIGTERM and SIGHUP save checkpoints, and the sweep then resumes to the results of an undisturbed one."""

import os
import signal
import subprocess
import time

import pandas as pd
import pytest

from tests.sandbox import kill_process_tree, wait_until
from tests.support import SWEEP, build_set_options, read_model_files, run_stages

pytestmark = pytest.mark.multiprocess

SETTINGS = ["recipe=smoke", "methods=pop", "folds=0", "shots=1", "seeds=0", "resources.cpus=1"]
SETTINGS += ["base.steps=1000", "update.steps=1500", "update.snapshots=50", "data.val_images=48"]


@pytest.fixture(scope="module")
def undisturbed_directory(tmp_path_factory):
    run_stages(directory := tmp_path_factory.mktemp("undisturbed"), *SETTINGS)
    return directory


def run_until(command, condition, send_signal):
    """Signals `command` once `condition()` holds. Returns its exit status and standard error."""
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        wait_until(lambda: condition() or process.poll() is not None)
        time.sleep(0.5)
        send_signal(process.pid)
        error_output = process.communicate(timeout=300)[1]
        return process.returncode, error_output
    finally:
        kill_process_tree(process)


@pytest.mark.parametrize("options", [[], ["--in-process"]], ids=["ray", "in-process"])
def test_signal_in_each_stage_loses_no_step_and_changes_no_result(tmp_path, undisturbed_directory, options):
    command = [*SWEEP, *build_set_options(*SETTINGS), "--out", tmp_path, *options]
    # Slurm and a closing terminal signal every process, and `kill` only the driver.
    for kind, number, kill in (("base", signal.SIGTERM, os.killpg), ("updates", signal.SIGHUP, os.kill)):
        status, error_output = run_until(
            command,
            lambda kind=kind: any(tmp_path.glob(f"tensorboard/{kind}/*/events*")),
            lambda pid, number=number, kill=kill: kill(pid, number),
        )
        assert status == 128 + number, error_output
        assert f"Stopped by {number.name}" in error_output
        assert "run the same command to resume" in error_output
        (step_file,) = tmp_path.glob(f"{kind}/*/checkpoint.step")  # No periodic checkpoint was due.
        assert int(step_file.read_text()) > 0

    status, error_output = run_until(
        command,
        lambda: any(tmp_path.glob("updates/*/manifest.json")),
        lambda pid: os.kill(pid, signal.SIGTERM),
    )
    assert status == 143, error_output
    assert not any(tmp_path.rglob("failure.txt"))
    subprocess.run(command, check=True, capture_output=True)

    assert read_model_files(tmp_path) == read_model_files(undisturbed_directory)
    run_stages(undisturbed_directory, *SETTINGS).results.classes.pipe(
        pd.testing.assert_frame_equal, pd.read_parquet(tmp_path / "classes.parquet"), check_dtype=False
    )


def test_sweep_under_nohup_ignores_sighup(tmp_path):
    settings = build_set_options(*SETTINGS, "base.steps=400", "update.steps=2", "update.snapshots=0")
    status, error_output = run_until(
        ["nohup", *SWEEP, *settings, "--out", tmp_path, "--in-process"],
        lambda: any(tmp_path.glob("tensorboard/base/*/events*")),
        lambda pid: os.kill(pid, signal.SIGHUP),
    )
    assert status == 0, error_output
