"""Tests the sweep command with real Ray."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from safetensors.torch import load

from orchestrator.storage.run_directory import RunDirectory
from tests.support import SWEEP, build_set_options, read_model_files, run_command, run_stages, write_voc

pytestmark = pytest.mark.multiprocess

GRID_OPTIONS = ["--recipe", "smoke", "--methods", "pop,ft", "--folds", "0,1", "--shots", "1", "--seeds", "0"]
GRID_OPTIONS += ["--set", "resources.gpus=0"]  # Results are bitwise reproducible only on a CPU.
LONG_RUN_OPTIONS = ["--set", "base.steps=200", "--set", "update.steps=200", "--set", "data.val_images=120"]
RESUMABLE_OPTIONS = [*GRID_OPTIONS, *LONG_RUN_OPTIONS, "--set", "resources.checkpoint_seconds=0.1"]


def read_trials(run_directory):
    return pd.read_parquet(run_directory / "trials.parquet").drop(
        columns=["seconds", "base_seconds", "evaluation_seconds"]
    )


def read_manifest_mtimes(run_directory):
    return {file: file.stat().st_mtime_ns for file in run_directory.glob("*/*/manifest.json")}


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("sweep") / "run"
    result = run_command(*RESUMABLE_OPTIONS, "--out", run_directory)
    assert result.returncode == 0, result.stderr
    return run_directory, result


def test_sweep_writes_tables_and_redirects_ray_output_to_the_log(finished_sweep):
    run_directory, result = finished_sweep
    trials, classes, summary = (
        pd.read_parquet(run_directory / f"{name}.parquet") for name in ("trials", "classes", "summary")
    )
    assert trials[["method", "fold"]].to_numpy().tolist() == [["pop", 0], ["pop", 1], ["ft", 0], ["ft", 1]]
    assert trials["lam"].isna().tolist() == [False, False, True, True]
    assert list(trials["support_ids"][0]) == list(trials["support_ids"][2])
    assert len(classes) == 4 * 13
    assert summary["novel_miou"][0] == pytest.approx(trials["novel_miou"][:2].mean())
    assert re.search(rf"Base +Novel +Total\n1-shot +POP +{summary['base_miou'][0]:.2f}", result.stdout)
    assert "these scores mean nothing" in result.stdout
    assert "Base training (steps): 800/800" in result.stderr
    assert not re.search(r"\x1b|INFO|WARNING|pid=", result.stdout + result.stderr)
    assert "INFO" in (run_directory / "logs/ray.log").read_text()


def test_rerun_skips_finished_jobs_and_an_extended_grid_runs_only_new_jobs(finished_sweep, tmp_path):
    run_directory = Path(shutil.copytree(finished_sweep[0], tmp_path / "moved"))
    before, log = read_manifest_mtimes(run_directory), (run_directory / "logs/ray.log").read_bytes()
    rerun = run_command(*RESUMABLE_OPTIONS, "--out", run_directory)
    assert rerun.returncode == 0
    assert rerun.stdout.split("Report:")[0] == finished_sweep[1].stdout.split("Report:")[0]
    assert (read_manifest_mtimes(run_directory), (run_directory / "logs/ray.log").read_bytes()) == (
        before,
        log,
    )

    extended_options = [*RESUMABLE_OPTIONS, "--seeds", "0,1", "--lambda", "10,1", "--out", run_directory]
    preview = run_command(*extended_options, "--dry-run").stdout
    assert "base models: 4 done, 0 to do" in preview
    assert "novel updates: 4 done, 8 to do" in preview
    assert run_command(*extended_options).returncode == 0
    after = read_manifest_mtimes(run_directory)
    assert before.items() <= after.items()
    assert sorted(file.parts[-3] for file in after.keys() - before.keys()) == ["scores"] * 8 + ["updates"] * 8
    expected = read_trials(finished_sweep[0])
    pd.testing.assert_frame_equal(
        read_trials(run_directory).set_index("key").loc[expected["key"]].reset_index(), expected
    )


def test_sigkill_and_sigint_at_every_stage_do_not_change_results(finished_sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    run_directory = tmp_path / "run"
    for pattern, signal_number in [
        ("base/*/checkpoint.pt", signal.SIGKILL),
        ("updates/*/checkpoint.pt", signal.SIGINT),
        ("scores/*/manifest.json", signal.SIGKILL),
    ]:
        sweep = subprocess.Popen(
            [*SWEEP, *RESUMABLE_OPTIONS, "--out", run_directory], stderr=subprocess.PIPE, text=True
        )
        while not any(run_directory.glob(pattern)):
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.02)
        children = psutil.Process(sweep.pid).children(recursive=True)
        sweep.send_signal(signal_number)
        assert sweep.wait(60) == (130 if signal_number == signal.SIGINT else -signal_number)
        assert not (run_directory / "trials.parquet").exists()
        assert not wait_for_processes(children)
        assert "Traceback" not in sweep.stderr.read()
    assert run_command(*RESUMABLE_OPTIONS, "--out", run_directory).returncode == 0
    assert read_model_files(run_directory) == read_model_files(finished_sweep[0])
    pd.testing.assert_frame_equal(
        read_trials(run_directory), read_trials(finished_sweep[0]), check_exact=True
    )


def wait_for_processes(processes):
    """Waits up to 30 seconds for `processes` to exit, and returns those still running."""

    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return running


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_two_workers_match_one_worker_and_use_only_loopback(tmp_path):
    # An odd batch size splits unevenly, and padding gives each image a different labelled pixel count.
    settings = [
        "methods=pop,op-rt",
        "base.batch_size=5",
        "base.optimizer=sgd",
        "base.lr=0.05",
        "base.steps=12",
    ]
    settings += [
        "views.fit=pad",
        "views.size=64",
        "views.scale=[0.5,1]",
        "head.dropout=0.2",
        "base.orthogonality=0",
    ]
    run_stages(tmp_path / "one", *settings, "folds=0", "shots=1")
    two_workers = build_set_options(*settings, "resources.workers=2")
    sweep = subprocess.Popen([*SWEEP, *GRID_OPTIONS, "--folds", "0", *two_workers, "--out", tmp_path / "two"])
    addresses, ranks = set(), set()
    while sweep.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            for process in [driver := psutil.Process(sweep.pid), *driver.children(recursive=True)]:
                ranks |= {process.pid} if "RayTrainWorker" in " ".join(process.cmdline()) else set()
                addresses |= {
                    address.ip
                    for connection in process.net_connections()
                    for address in (connection.laddr, connection.raddr)
                    if address
                }
        time.sleep(0.3)
    assert (sweep.returncode, len(ranks)) == (0, 2)
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    expected, actual = read_model_files(tmp_path / "one"), read_model_files(tmp_path / "two")
    assert expected.keys() == actual.keys()
    for name in (name for name in expected if name.startswith("base")):
        torch.testing.assert_close(load(actual[name]), load(expected[name]), rtol=1e-4, atol=1e-5)


def test_diverged_jobs_fail_the_command_and_leave_their_cells_incomplete(tmp_path):
    diverging_options = ["--set", "per_method.ft.base.lr=1e9", "--set", "per_method.pop-rl.update.lr=1e9"]
    result = run_command(*GRID_OPTIONS, "--methods", "pop,ft,pop-rl", *diverging_options, "--out", tmp_path)
    assert result.returncode == 1
    assert "Failed: base training ft-fold0: diverged" in result.stderr
    assert "Failed: update pop-rl-fold1-shot1-seed0-lambda10: diverged" in result.stderr
    assert re.search(r"FT\* +incomplete \(0/2\)", result.stdout)
    assert read_trials(tmp_path)["method"].tolist() == ["pop", "pop"]
    summary = pd.read_parquet(tmp_path / "summary.parquet")
    assert summary["total_miou"].notna().tolist() == summary["complete"].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "voc", "--data-root", "{}/absent"], "absent is not a directory"),
        (["--dataset", "coco", "--data-root", "{}/data"], "has no annotations"),
        (["--dataset", "voc", "--data-root", "{}/data"], "2008_000001.jpg is not a readable image"),
        (["--dataset", "voc", "--data-root", "{}"], "inside the data root"),
        (["--set", "base.stepz=1"], "Did you mean 'base.steps'"),
        (["--folds", "4"], "has no fold 4"),
        (["--set", "resources.gpus=99"], "resources.gpus is 99"),
        (["--set", "encoder.weights={}/absent.pt"], "Cannot read encoder.weights"),
        (["--set", "encoder.weights={}/file"], "neither a safetensors file"),
        (["--out", "{}/file"], "is a file"),
        (["--out", "ftp://host/run"], "Give a directory, or s3://BUCKET/PREFIX"),
        (["--set", "search.space={{lambda: [1, 2]}}"], "Run `popseg search`"),
        (["{}/absent.yaml"], "absent.yaml (No such file"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(tmp_path, arguments, message):
    (write_voc(tmp_path / "data", 3, 1) / "JPEGImages/2008_000001.jpg").write_text("not an image")
    (tmp_path / "file").write_text("user data")
    result = run_command(
        *GRID_OPTIONS, "--out", tmp_path / "run", *(argument.format(tmp_path) for argument in arguments)
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert line.startswith("Error: ")
    assert message in line
    assert not (tmp_path / "run").exists()


def test_locked_or_incompatible_run_directory_is_rejected(finished_sweep, tmp_path):
    with RunDirectory(finished_sweep[0]).acquire_lock():
        assert (
            "Another sweep is running" in run_command(*RESUMABLE_OPTIONS, "--out", finished_sweep[0]).stderr
        )
    (tmp_path / "report.html").touch()
    assert (
        "is not a run directory, but has a report.html"
        in run_command(*GRID_OPTIONS, "--out", tmp_path).stderr
    )
    (tmp_path / "run.json").write_text('{"format": 2}')
    assert "has format 2" in run_command(*GRID_OPTIONS, "--out", tmp_path).stderr


def test_dry_run_prints_the_plan_and_recommends_lite_on_a_cpu(tmp_path):
    settings = build_set_options("update.epochs=100", "resources.gpus=0")
    result = run_command("--dataset", "coco", *settings, "--dry-run", "--out", tmp_path / "run")
    assert result.returncode == 0
    for expected in (
        "epochs: 100",
        "Trials: 480",
        "base models: 0 done, 24 to do",
        "Disk",
        "days",
        "--recipe lite",
    ):
        assert expected in result.stdout
    assert not (tmp_path / "run").exists()
