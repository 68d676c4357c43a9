"""Tests trials that share a GPU, and views that exceed the GPU memory and feature cache limits."""

import contextlib
import itertools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.errors import DivergedError
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import UPDATE_BAR
from orchestrator.training import update
from orchestrator.training.view_store import ViewStore
from popseg_models.methods.pop.head import PopHead
from tests.device.support import FROZEN_SETTINGS, GRAPH_SETTINGS, read_weights, run_on_gpu
from tests.support import prepare_run

GRID = ["seeds=0,1", "shots=1,2", "update.steps=12", "update.support_views=2", "update.pool_images=6"]


def rerun_updates(output_directory, *settings):
    """Reruns the updates on the same base model. Returns their weights and the job key of each step."""
    for kind in ("updates", "scores"):
        shutil.rmtree(output_directory / kind, ignore_errors=True)
    reports = []
    run = run_on_gpu(output_directory, *settings, report=lambda *progress: reports.append(progress))
    weights = {job.key: read_weights(run, job) for job in run.plan.updates}
    return weights, [job_key for bar, job_key, *_ in reports if bar == UPDATE_BAR]


def count_switches(job_keys):
    return sum(first != second for first, second in itertools.pairwise(job_keys))


@pytest.mark.parametrize("method", ["pop", "ft"])
def test_trial_weights_do_not_depend_on_concurrent_trials(tmp_path, method):
    settings = [*GRID, f"methods={method}", "update.steps=70"]  # More than one block of the index table.
    sequential, order = rerun_updates(tmp_path, *settings, "resources.trials_per_gpu=1")
    assert count_switches(order) == 3
    concurrent, order = rerun_updates(tmp_path, *settings, "resources.trials_per_gpu=3")
    assert count_switches(order) > 150
    torch.testing.assert_close(concurrent, sequential, rtol=0, atol=0)


@pytest.mark.parametrize("encoder", [[], FROZEN_SETTINGS], ids=["trained", "frozen"])
def test_memory_and_cache_limits_do_not_change_weights(tmp_path, monkeypatch, encoder):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    resident_counts, initialize_store = [], ViewStore.__init__

    def record_resident_count(store, *arguments, **options):
        initialize_store(store, *arguments, **options)
        resident_counts.append(len(store.resident_slots))

    monkeypatch.setattr(ViewStore, "__init__", record_resident_count)
    expected, _ = rerun_updates(tmp_path / "run", *GRID, *encoder)
    assert resident_counts[-1] > 40
    for capacity_bytes, bank_gb in [(0, 64), (60_000, 0.00004)]:
        resident_counts.clear()
        shutil.rmtree(tmp_path / "cache/banks")
        monkeypatch.setattr(update, "get_gpu_capacity_bytes", lambda runtime, limit=capacity_bytes: limit)
        actual, _ = rerun_updates(tmp_path / "run", *GRID, *encoder, f"resources.bank_gb={bank_gb}")
        assert set(resident_counts) == {capacity_bytes // (8 * 8 * 32 * (4 if encoder else 2) + 32 * 32)}
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert 0 < sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.safetensors")) <= 40_000


def test_free_gpu_memory_limits_trial_concurrency(tmp_path, monkeypatch):
    running, concurrency = set(), []

    def track_trials(bar, job_key, completed, total):
        if bar == UPDATE_BAR:
            running.add(job_key) if completed < total else running.discard(job_key)
            concurrency.append(len(running))

    monkeypatch.setattr(Runtime, "measure_free_memory", lambda runtime: int(3.5e9 - 1e9 * len(running)))
    run = run_on_gpu(tmp_path, *GRID, report=track_trials)
    assert max(concurrency) == 2
    assert run.results.trials["total_miou"].notna().sum() == 4


def test_diverging_trial_does_not_affect_other_trials(tmp_path):
    expected, _ = rerun_updates(tmp_path, "lambda=1")
    shutil.rmtree(tmp_path / "updates")
    plan, workspace = prepare_run(
        tmp_path, *GRAPH_SETTINGS, "lambda=1e39,1"
    )  # The first is infinite in fp32.
    runtime = Runtime.start(torch.device("cuda:0"), 1, lambda *progress: None)
    with update.open_updater(plan.updates[0], workspace, runtime) as updater:
        updater.run_jobs(plan.updates, plan.names, lambda job: contextlib.suppress(DivergedError))
    (finished,) = [job for job in plan.updates if workspace.run_directory.is_done(job)]
    actual = {finished.key: load_file(workspace.run_directory.get_job_file(finished, "model.safetensors"))}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_nonfinite_logits_do_not_affect_other_evaluations(tmp_path, monkeypatch):
    compute_logits, head_indices = PopHead.compute_logits, {}

    def corrupt_second_head(head, encoded):
        head_index = head_indices.setdefault(head, len(head_indices))
        return compute_logits(head, encoded) * (torch.inf if head_index == 1 else 1)

    monkeypatch.setattr(PopHead, "compute_logits", corrupt_second_head)
    run = run_on_gpu(tmp_path, "seeds=0,1,2", guard=lambda job: contextlib.suppress(FloatingPointError))
    assert [run.workspace.run_directory.is_done(job) for job in run.plan.scores].count(False) == 1
    assert not run.workspace.run_directory.is_done(run.plan.scores[1])
