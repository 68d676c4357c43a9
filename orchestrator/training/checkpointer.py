"""Records a training job's loss curve, TensorBoard events and checkpoint."""

import io
import logging
import math
import pickle
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from orchestrator import termination
from orchestrator.errors import DivergedError
from orchestrator.planning.jobs import Job
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.files import write_atomically
from popseg_models.ops.distributed import get_rank_and_world_size

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

_DIVERGENCE_RATIO = 100


class LossHistory:
    """Records losses and detects divergence, for training that is too short to need checkpoints."""

    def __init__(self, name: str) -> None:
        self.name, self.execution = name, "eager"
        self.curve: list[dict[str, float]] = []

    def record_losses(self, step: int, terms: dict[str, float], lr: float) -> None:
        loss = sum(terms.values())
        first_loss = self.curve[0]["loss"] if self.curve else loss
        if not math.isfinite(loss) or loss > _DIVERGENCE_RATIO * max(first_loss, 1):
            raise DivergedError(
                f"diverged by step {step}, with a loss of {loss:.3g}. Lower the learning rate"
            )
        self.curve.append({"step": step, "loss": loss, **terms})

    def load_checkpoint(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        return 0

    def save_checkpoint_if_due(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        pass

    @property
    def is_checkpoint_requested(self) -> bool:
        return False

    def close(self) -> None:
        pass


class Checkpointer(LossHistory):
    """Adds checkpoints and TensorBoard events. Every worker has an instance, but only rank 0 writes."""

    def __init__(self, job: Job, name: str, workspace: Workspace) -> None:
        super().__init__(name)
        self.is_writer = get_rank_and_world_size()[0] == 0
        self._checkpoint_file = workspace.run_directory.get_job_file(job, "checkpoint.pt")
        self._step_file = workspace.run_directory.get_job_file(job, "checkpoint.step")
        self._run_directory = workspace.run_directory
        self._events_path = f"tensorboard/{job.kind}/{name}-{job.key[:8]}"
        self._summary_writer: SummaryWriter | None = None
        self._interval_seconds = workspace.resources.checkpoint_seconds
        self._start_time = self._last_save_time = time.monotonic()
        self._exit_stack, self._has_served_request = ExitStack(), False

    @property
    def is_checkpoint_requested(self) -> bool:
        """Whether the process is about to terminate, and this job has not saved a checkpoint since."""
        return self.is_writer and termination.STATE.is_checkpoint_requested and not self._has_served_request

    @property
    def seconds(self) -> float:
        """The elapsed training time, including the time before a resumed checkpoint."""
        return time.monotonic() - self._start_time

    def summarize_training(self) -> dict[str, Any]:
        """Returns the fields that the job's manifest records."""
        return {"seconds": self.seconds, "curve": self.curve, "execution": self.execution}

    def load_checkpoint(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Restores `model` and `optimizer` from the checkpoint, if any, and returns the completed step count.

        That count alone determines the following batches and random numbers.
        """
        self._start_time = self._last_save_time = time.monotonic()
        state = self._read_checkpoint()
        step = state["step"] if state else 0
        if state:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            self.curve = state["curve"]
            self._start_time -= state["seconds"]
        if self.is_writer:
            self._exit_stack.enter_context(termination.delay_termination(lambda: self._has_served_request))
            from tensorboardX import SummaryWriter  # Slow to import, and an update without steps needs none.

            events_directory = str(self._run_directory.local_path / self._events_path)
            self._summary_writer = SummaryWriter(events_directory, purge_step=step + 1, flush_secs=10)
        return step

    def _read_checkpoint(self) -> dict[str, Any] | None:
        if self._checkpoint_file.exists():
            try:
                return torch.load(
                    io.BytesIO(self._checkpoint_file.read_bytes()), map_location="cpu", weights_only=True
                )
            except OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError:
                logging.getLogger(__name__).warning(
                    "%s is damaged; training restarts from step 0.", self._checkpoint_file
                )
        return None

    def record_losses(self, step: int, terms: dict[str, float], lr: float) -> None:
        super().record_losses(step, terms, lr)
        if self._summary_writer:
            for name, value in {"loss": sum(terms.values()), **terms, "learning_rate": lr}.items():
                self._summary_writer.add_scalar(name, value, step)

    def save_checkpoint_if_due(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        is_requested = self.is_checkpoint_requested
        if is_requested or (
            self.is_writer and time.monotonic() - self._last_save_time >= self._interval_seconds
        ):
            state = {"step": step, "seconds": self.seconds, "curve": self.curve}
            buffer = io.BytesIO()
            torch.save(state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, buffer)
            write_atomically(self._checkpoint_file, buffer.getvalue())
            write_atomically(self._step_file, str(step).encode(), durable=False)
            self._run_directory.publish_directory(self._events_path)
            self._last_save_time = time.monotonic()
            self._has_served_request |= is_requested

    def close(self) -> None:
        self._exit_stack.close()
        if self._summary_writer:
            self._summary_writer.close()
            self._run_directory.publish_directory(self._events_path)
