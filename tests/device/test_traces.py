"""Checks the simulated GPU's traces for host synchronisations and operations that vary between steps."""

from collections import defaultdict

import pytest
import torch

from orchestrator.evaluation import evaluate
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import SCORE_BAR
from orchestrator.training.step import TrainingStep
from popseg_models.methods.table import METHODS
from tests.device.support import FROZEN_SETTINGS, run_on_gpu
from tests.simulated_cuda.runtime import record_trace
from tests.simulated_cuda.tensors import Trace, thread_state

ALL_METHODS = f"methods={','.join(METHODS)}"
PSPNET = ["encoder.backbone=resnet10t", "encoder.decoder=pyramid", "views.fit=pad", "views.size=33"]
CASES = {
    "every method": [ALL_METHODS, "base.label_stride=3", "base.warmup_steps=3"],
    "pspnet": ["methods=pop-rt,ft,capl,bam,pfenet", *PSPNET, "base.optimizer=sgd"],
    "segformer": ["methods=op-rt", "encoder.backbone=mit-b0", "encoder.decoder=segformer"],
    "frozen": ["methods=pop,ft,pop-mine", *FROZEN_SETTINGS, "update.optimizer=adamw", "precision=bf16"],
}


@pytest.fixture(scope="module", params=CASES)
def traces(request, tmp_path_factory):
    """Returns the step traces of each training job, and the batch traces of each evaluation shard."""
    steps, batches = defaultdict(list), defaultdict(list)
    run_training_step = TrainingStep.run_training_step

    def trace_step(step):
        with record_trace() as trace:
            run_training_step(step)
        steps[step].append(trace)

    def trace_between_batches(bar, shard_key, completed, total):
        if bar == SCORE_BAR:
            batches[shard_key] += [thread_state.trace] if thread_state.trace else []
            thread_state.trace = Trace() if completed < total else None

    settings = [
        "resources.execution=eager",
        "base.steps=4",
        "meta.steps=4",
        "update.steps=4",
        "data.val_images=6",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingStep, "run_training_step", trace_step)
        patch.setattr(evaluate, "_GPU_BATCH_SIZE", 3)
        output_directory = tmp_path_factory.mktemp("run")
        run_on_gpu(output_directory, *settings, *CASES[request.param], report=trace_between_batches)
    return list(steps.values()), list(batches.values())


def test_steps_after_the_first_repeat_operations_without_synchronizing(traces):
    assert traces[0]
    for _, second, *later in traces[0]:
        assert len(later) == 2
        assert any("_fused_" in operation for operation in second.operations)
        for trace in (second, *later):
            assert trace.synchronizations == []
            assert trace.operations == second.operations


def test_evaluation_batches_after_the_first_do_not_synchronize(traces):
    assert traces[1]
    for (trace,) in traces[1]:
        assert any("scatter_add_" in operation for operation in trace.operations)
        assert trace.synchronizations == []


def test_frozen_backbone_encodes_uncached_episode_views_in_one_batch(tmp_path):
    with record_trace() as trace:
        run_on_gpu(tmp_path, "methods=pfenet", "resources.execution=eager", "views.size=40")
    first_layer = [
        op for op in trace.operations if op.startswith("aten.convolution.") and "[16, 3, 3, 3]" in op
    ]
    assert sum("[8, 3, 40, 40]" in operation for operation in first_layer) == 6


def test_simulation_detects_synchronizations_host_values_and_mixed_devices():
    values = Runtime.start(torch.device("cuda:0"), 1, None).move_to_device(torch.ones(3))
    with record_trace() as trace:
        values.sum().item(), values.tolist(), values.cpu(), values[values > 0], values.nonzero()
        torch.tensor([1.0], device="cuda:0")
    assert len(trace.synchronizations) == 6
    with record_trace() as trace:
        values * 0.1, values * 0.2, values * torch.tensor(0.1), values * torch.tensor(0.2), values * 0.1
    assert len(set(trace.operations)) == 4
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([values, torch.ones(3)])
