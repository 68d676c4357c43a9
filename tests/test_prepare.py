"""`popseg prepare`, and the sweeps that follow it without network access."""

import re
import socket
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
import safetensors.torch
import timm

from orchestrator.workflows import sweep as sweep_workflow
from popseg_datasets import catalog, index
from tests.archive_server import serve_voc, start_archive_server
from tests.support import run_verb, write_voc

SMOKE_OPTIONS = "--dataset", "voc", "--recipe", "smoke", "--methods", "pop", "--folds", "0"
SMOKE_OPTIONS += "--shots", "1", "--seeds", "0"
BACKBONE = "test_resnet.r160_in1k"


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    with start_archive_server(tmp_path / "site") as server:
        monkeypatch.setitem(catalog.BUILTIN_DATASETS, "voc", serve_voc(server, tmp_path / "files"))
        yield server


def write_hub_file(repository, filename):
    """Replaces `hf_hub_download`: writes random weights in the layout of the hub's cache."""
    directory = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    file = directory / "snapshots" / ("0" * 40) / filename
    file.parent.mkdir(parents=True)
    (directory / "refs").mkdir()
    (directory / "refs/main").write_text(file.parent.name)
    safetensors.torch.save_file(timm.create_model(BACKBONE).state_dict(), file)
    return str(file)


def read_change_times(directory):
    return {path: path.stat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


def run_offline_sweep(monkeypatch, *options):
    """Runs a sweep that fails if it resolves a host name, opens a connection or indexes an image."""

    def fail_test(*arguments, **keywords):
        pytest.fail(f"Unexpected call with {arguments}")

    for owner, name in [(socket, "getaddrinfo"), (socket.socket, "connect"), (index, "_inspect_sample")]:
        monkeypatch.setattr(owner, name, fail_test)
    run_verb("sweep", *options, "--in-process", "--out", "run")
    assert pd.read_parquet("run/trials.parquet")["total_miou"].notna().tolist() == [True]


def test_prepared_sweep_needs_neither_the_server_nor_the_hub(server, tmp_path, monkeypatch):
    options = *SMOKE_OPTIONS, "--set", f"encoder.backbone={BACKBONE}", "--set", "encoder.weights=pretrained"
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", write_hub_file)
        output = run_verb("prepare", *options)
    assert f"40 training and 8 validation images, in {tmp_path}/cache/data/voc\n" in output
    assert f"Weights: {BACKBONE}, in {next(tmp_path.glob('hub/**/model.safetensors'))}\n" in output
    assert (len(server.requests), (tmp_path / "runs").exists()) == (2, False)
    server.shutdown()
    server.server_close()
    run_offline_sweep(monkeypatch, *options)


def test_prepared_sweep_does_not_modify_a_read_only_data_root(server, tmp_path, monkeypatch):
    run_verb("prepare", *SMOKE_OPTIONS)
    server.shutdown()
    server.server_close()
    data_root = (tmp_path / "cache/data/voc").move(tmp_path / "data")
    for path in read_change_times(data_root):
        path.chmod(0o555)
    expected = read_change_times(data_root)  # File modes do not restrict root.
    assert f"in {data_root}\n" in run_verb("prepare", *SMOKE_OPTIONS, "--data-root", data_root)
    run_offline_sweep(monkeypatch, *SMOKE_OPTIONS, "--data-root", data_root)
    assert read_change_times(data_root) == expected


def test_prepare_ignores_the_resources_and_run_directory_of_the_sweep(tmp_path, monkeypatch):
    monkeypatch.delenv("NODE_DISK", raising=False)
    (tmp_path / "file").touch()
    run_verb(
        "prepare",
        *(*SMOKE_OPTIONS, "--data-root", write_voc(tmp_path / "data")),
        *("--address", "127.0.0.1:1", "--out", tmp_path / "file", "--set", "resources.gpus=8"),
        *("--set", "resources.cpus=4096", "--set", "resources.feature_cache=$NODE_DISK"),
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "data", "file"]
    assert len(list(tmp_path.glob("cache/indexes/*.npy"))) == 2


def test_dry_run_lists_the_urls_and_archives_replace_their_download(server, tmp_path):
    urls = re.findall(r"To download: (\S+)", run_verb("prepare", *SMOKE_OPTIONS, "--dry-run"))
    assert urls == [archive.url for archive in catalog.BUILTIN_DATASETS["voc"].archives]
    assert not (tmp_path / "cache").exists()
    assert "40 training" in run_verb("prepare", *SMOKE_OPTIONS, "--archives", "site")
    assert "No archive to download" in run_verb("prepare", *SMOKE_OPTIONS, "--dry-run")
    assert not server.requests


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--archives", "missing"], "missing is not a directory"),
        (["--archives", "files"], "contains none of VOCtrainval_11-May-2012.tar, benchmark.tgz"),
        (["--archives", "site", "--data-root", "files"], "Leave out one of them"),
        (["--archives", "site", "--dataset", "shapes"], "Shapes has no archives"),
        (["--data-root", "."], "Change POPSEG_CACHE"),
        (["--folds", "9"], "fold"),
        (["--set", "encoder.backbone=unknown"], "encoder.backbone"),
    ],
)
def test_invalid_input_is_refused_before_any_download(server, options, expected_message):
    assert expected_message in run_verb("prepare", *SMOKE_OPTIONS, *options, status=2)
    assert not server.requests


def test_plan_for_requires_dry_run_and_is_passed_to_the_preview(monkeypatch):
    assert "Add --dry-run" in run_verb("sweep", "--plan-for", "8xH100", status=2)
    monkeypatch.setattr(
        sweep_workflow, "preview_sweep", lambda experiment, reporter, plan_for: (plan_for, [])
    )
    assert run_verb("sweep", "--plan-for", "8xH100", "--dry-run") == "8xH100\n"
