"""The host side of the training loop: uploads, progress, divergence checks and checkpoints."""

from collections.abc import Callable, Generator
from contextlib import closing

from orchestrator.config.settings import Execution, TrainingSettings
from orchestrator.errors import DivergedError
from orchestrator.training.batches import BatchLoader
from orchestrator.training.checkpointer import LossHistory
from orchestrator.training.cuda_graph import StepRunner
from orchestrator.training.optimizers import build_optimizer, compute_lr_factor
from orchestrator.training.step import TrainingStep
from popseg_models.ops.distributed import BatchDropout, get_rank_and_world_size
from popseg_models.ops.losses import Objective
from popseg_models.segmenter import Segmenter

_CURVE_POINT_COUNT = 100
_MAX_WINDOW_STEPS = 100


def fit_model(
    model: Segmenter,
    loader: BatchLoader,
    step_count: int,
    training: TrainingSettings,
    objective: Objective,
    checkpointer: LossHistory,
    after_step: Callable[[int], None],
    execution: Execution = "auto",
) -> Generator[None]:
    """Trains `model` in place, resuming from the checkpoint of `checkpointer` if there is one.

    Pass this generator to `run_concurrently`. Once its CUDA graph is ready, it yields after launching each
    step, so that other trials can launch theirs.
    """
    optimizer = build_optimizer(model, training)
    for layer in model.modules():
        if isinstance(layer, BatchDropout) and get_rank_and_world_size()[1] > 1:
            layer.batch_size = training.batch_size
    window_steps = min(max(step_count // _CURVE_POINT_COUNT, 1), _MAX_WINDOW_STEPS)

    with closing(checkpointer):
        steps = range(checkpointer.load_checkpoint(model, optimizer), step_count)
        step = TrainingStep(model, optimizer, loader, training, objective, steps)
        runner, window_start = StepRunner(step, execution, step_count, checkpointer.name), steps.start
        with closing(loader.prefetch_batches(steps)) as batches:
            for index, upload_batch in zip(steps, batches, strict=True):
                runner.run_step(index, upload_batch)
                after_step(completed_steps := index + 1)
                if not runner.is_preparing:
                    yield
                is_window_end = completed_steps % window_steps == 0 or completed_steps == step_count
                if is_window_end or checkpointer.is_checkpoint_requested:  # Synchronizes with the device.
                    mean_losses = step.loss_history[window_start:completed_steps].mean(0).tolist()
                    lr = optimizer.param_groups[-1]["peak_lr"] * compute_lr_factor(
                        index, step_count, training
                    )
                    checkpointer.record_losses(
                        completed_steps, dict(zip(step.term_names, mean_losses, strict=True)), lr
                    )
                    checkpointer.save_checkpoint_if_due(completed_steps, model, optimizer)
                    window_start = completed_steps
        checkpointer.execution = runner.execution

    if not all(parameter.isfinite().all() for parameter in step.parameters):
        raise DivergedError("diverged in its last step. Lower the learning rate")
