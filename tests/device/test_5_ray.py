"""Tests the commands that start Ray on a GPU."""

import json
import re
import sys

import pandas as pd

from tests.device.support import IS_SIMULATED
from tests.support import build_set_options, run_command

SETTINGS = build_set_options(
    "base.steps=6", "update.steps=6", "update.label_stride=3", "data.val_images=3", "resources.gpus=1"
)


def read_executions(output_directory, pattern):
    return [json.loads(file.read_bytes())["execution"] for file in output_directory.glob(pattern)]


def test_sweep_replays_graphs_and_reuses_ray_workers(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv(
        "POPSEG_SIMULATED_CUDA_PROCESSES", str(pid_directory := tmp_path_factory.mktemp("processes"))
    )
    grid = ["--recipe", "smoke", "--methods", "pop,ft", "--folds", 0, "--shots", 1, "--seeds", "0,1"]
    result = run_command(*grid, *SETTINGS, "--set", "head.dropout=0.2", "--out", tmp_path)
    assert result.returncode == 0, result.stderr + (tmp_path / "logs/ray.log").read_text()
    assert re.search(r"and 1 GPU", result.stderr)
    assert read_executions(tmp_path, "base/*/manifest.json") == ["graph"] * 2
    assert read_executions(tmp_path, "updates/*/manifest.json") == ["graph"] * 4
    assert pd.read_parquet(tmp_path / "trials.parquet")["total_miou"].notna().sum() == 4
    if IS_SIMULATED:  # The driver, and one process for each stage, although there are two shards.
        assert len(list(pid_directory.iterdir())) == 4


def test_search_replays_graphs_in_ray_workers(tmp_path):
    (file := tmp_path / "search.yaml").write_text(
        "{recipe: smoke, methods: pop, folds: 0, shots: 1, seeds: 0,"
        " search: {trials: 2, space: {update.lr: [0.01, 0.02]}}}"
    )
    verb = [sys.executable, "-c", "from orchestrator.commands import main; main()", "search"]
    result = run_command(file, *SETTINGS, "--out", tmp_path / "run", verb=verb)
    assert result.returncode == 0, result.stderr
    assert set(read_executions(tmp_path / "run", "held-out/updates/*/manifest.json")) == {"graph"}
