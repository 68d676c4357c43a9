"""Compares CUDA graph steps with eager steps and with the CPU, and tests every fallback."""

import itertools

import numpy as np
import pytest
import torch

from orchestrator.runtime.workspace import BASE_BAR, UPDATE_BAR
from popseg_models.methods.pop.head import PopHead
from popseg_models.methods.table import METHODS
from tests.device.support import (
    FROZEN_SETTINGS,
    GRAPH_SETTINGS,
    assert_same_training,
    read_confusions,
    read_losses,
    read_manifests,
    run_on_gpu,
)
from tests.support import run_stages

EAGER = "resources.execution=eager"


@pytest.mark.parametrize("encoder", [[], FROZEN_SETTINGS, ["encoder.frozen=true", "update.base_views=null"]],
                         ids=["trained", "frozen", "fresh"])  # fmt: skip
def test_captured_training_and_batched_evaluation_match_the_cpu(tmp_path, monkeypatch, encoder):
    settings = [
        "methods=pop-rt,ft",
        "head.dropout=0",
        "update.snapshots=1",
        "update.average_over=all",
        *encoder,
    ]
    settings += ["base.lr=0.0001", "update.lr=0.0001", "base.seed=1"]  # The model predicts several classes.
    on_gpu = run_on_gpu(tmp_path / "gpu", *settings)
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    on_cpu = run_stages(tmp_path / "cpu", *GRAPH_SETTINGS, *settings)
    assert set(read_manifests(on_gpu, "execution")) == {"graph"}
    np.testing.assert_allclose(read_losses(on_gpu), read_losses(on_cpu), rtol=1e-3)
    actual, expected = read_confusions(on_gpu), read_confusions(on_cpu)
    assert np.count_nonzero(expected.sum((0, 1))) > 2
    np.testing.assert_array_equal(actual.sum(2), expected.sum(2))
    assert np.abs(actual - expected).sum() <= 0.005 * expected.sum()


def test_every_method_is_captured_and_matches_eager_training(tmp_path):
    methods = f"methods={','.join(METHODS)}"
    captured, eager = run_on_gpu(tmp_path / "graph", methods), run_on_gpu(tmp_path / "eager", methods, EAGER)
    assert set(read_manifests(captured, "execution")) == {"graph"}
    assert set(read_manifests(eager, "execution")) == {"eager"}
    assert captured.results.trials["total_miou"].notna().sum() == len(METHODS)
    assert_same_training(captured, eager)


def test_captured_jobs_resume_from_their_checkpoints(tmp_path):
    settings = ["methods=ft", "resources.checkpoint_seconds=0", "base.steps=10", "update.steps=10"]
    for interrupted_bar in (BASE_BAR, UPDATE_BAR):

        def interrupt(bar, job_key, completed, total, interrupted_bar=interrupted_bar):
            if (bar, completed) == (interrupted_bar, 6):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run_on_gpu(tmp_path / "resumed", *settings, report=interrupt)
    steps = []
    resumed = run_on_gpu(tmp_path / "resumed", *settings, report=lambda *progress: steps.append(progress[2]))
    assert steps[0] == 6
    assert read_manifests(resumed, "execution") == ["graph", "graph"]
    assert_same_training(resumed, run_on_gpu(tmp_path / "uninterrupted", *settings))


def read_loss_on_the_host(loss, call_index):
    return loss * (loss.item() > 0)


def scale_loss_by_a_host_value(loss, call_index):
    return loss * (1 + call_index)


def scale_gradient_by_a_host_value(loss, call_index):
    return loss.detach() + (loss - loss.detach()) * (-1) ** call_index


@pytest.mark.parametrize(
    ("alter_loss", "message"),
    [
        (read_loss_on_the_host, "capturing its step as a CUDA graph failed"),
        (scale_loss_by_a_host_value, "the loss terms are"),
        (scale_gradient_by_a_host_value, "the parameters are"),
    ],
)
def test_uncapturable_step_falls_back_to_eager_with_a_warning(
    tmp_path, monkeypatch, caplog, alter_loss, message
):
    compute_losses = PopHead.losses

    def run_altered(name, *settings):
        calls = itertools.count()

        def compute_altered_losses(*arguments):
            # Capturing is a call too, and must not shift the later steps' indices.
            call_index = 3 if torch.cuda.is_current_stream_capturing() else next(calls)
            terms = compute_losses(*arguments)
            return {key: alter_loss(loss, call_index) for key, loss in terms.items()}

        monkeypatch.setattr(PopHead, "losses", compute_altered_losses)
        return run_on_gpu(tmp_path / name, *settings)

    run = run_altered("default")
    assert read_manifests(run, "execution") == ["eager", "eager"]
    assert sum("runs eagerly" in line and message in line for line in caplog.messages) == 2
    assert_same_training(run, run_altered("eager", EAGER))
    # Later jobs of the process still draw random numbers and are captured.
    assert set(read_manifests(run_on_gpu(tmp_path / "later", "methods=ft"), "execution")) == {"graph"}


def fail_to_compile(function, **options):
    def raise_error(*arguments):
        function(*arguments)
        raise RuntimeError("Failed to find C compiler")

    return raise_error


def compile_incorrectly(function, **options):
    return lambda *arguments: {name: 2 * loss for name, loss in function(*arguments).items()}


@pytest.mark.parametrize(
    ("compiler", "message"), [(fail_to_compile, "C compiler"), (compile_incorrectly, "the loss terms are")]
)
def test_compiler_failure_falls_back_to_the_uncompiled_graph(
    tmp_path, monkeypatch, caplog, compiler, message
):
    monkeypatch.setattr(torch, "compile", compiler)
    settings = ["encoder.decoder=segformer"]  # Its batch norm must not count the compiler's trial batches.
    run = run_on_gpu(tmp_path / "compiled", *settings, "resources.execution=compiled")
    assert read_manifests(run, "execution") == ["graph", "graph"]
    assert sum("is not compiled" in line and message in line for line in caplog.messages) == 2
    assert_same_training(run, run_on_gpu(tmp_path / "graph", *settings))


def test_only_long_jobs_are_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda *inputs: function(*inputs))
    monkeypatch.setattr("orchestrator.training.cuda_graph.MIN_COMPILED_STEPS", 7)
    assert read_manifests(run_on_gpu(tmp_path, "update.steps=7"), "execution") == ["graph", "compiled"]
