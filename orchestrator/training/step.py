"""The training step. All values that vary between steps are in device tensors of fixed shape."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.config import settings
from orchestrator.planning.jobs import BaseJob, UpdateJob
from orchestrator.training.batches import BatchLoader
from orchestrator.training.optimizers import compute_lr_factor
from popseg_models.ops.distributed import get_rank_and_world_size
from popseg_models.ops.losses import ContrastParameters, Objective, Target, TripletParameters


def build_objective(job: BaseJob | UpdateJob) -> Objective:
    training, contrast, triplet = job.training, job.contrast, job.triplet
    assert training is not None
    return Objective(
        orthogonality=training.orthogonality,
        contrast=ContrastParameters(**contrast.model_dump()) if contrast else None,
        triplet=TripletParameters(triplet.weight, triplet.margin, triplet.count) if triplet else None,
        relabel=isinstance(job, UpdateJob) and job.rehearsal and getattr(training, "relabel", False),
        average_over=training.average_over,
    )


def compute_losses(
    model: nn.Module, inputs: Sequence[Tensor], target: Target, objective: Objective
) -> dict[str, Tensor]:
    """Returns the loss terms. This is the compiled part of the step, shared by all trials of a method."""
    return model(inputs, target, objective)


class TrainingStep:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: BatchLoader,
        training: settings.TrainingSettings,
        objective: Objective,
        steps: range,
    ) -> None:
        """`steps` is the range from the first step not yet completed to the end of the schedule."""
        self.runtime, device = loader.runtime, loader.runtime.device
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.compute_losses: Callable[..., dict[str, Tensor]] = compute_losses
        self.term_names: list[str] = []
        self.loss_history = torch.zeros(steps.stop, 0)
        """The loss terms [steps, terms]. The first step allocates them on the device."""
        self._model = model
        if get_rank_and_world_size()[1] > 1:
            self._model = DistributedDataParallel(model, broadcast_buffers=False)
        self._optimizer, self._loader, self._max_gradient_norm = optimizer, loader, training.clip
        self._objective = objective.move_to_device(device)
        self._step_index = torch.tensor([steps.start], device=device)

        lr_factors = [compute_lr_factor(index, steps.stop, training) for index in range(steps.stop)]
        peak_lrs = [group["peak_lr"] for group in optimizer.param_groups]
        schedule = torch.outer(
            *(torch.tensor(values, dtype=torch.float64) for values in (lr_factors, peak_lrs))
        )
        # The fused optimisers read a float32 rate on CUDA, and compute with a float64 one on a CPU.
        self._lr_schedule = schedule.to(device, torch.float32 if self.runtime.on_gpu else torch.float64)
        self._lrs = self._lr_schedule[:1].clone()
        for group, lr in zip(optimizer.param_groups, self._lrs[0], strict=True):
            group["lr"] = lr
            if "capturable" in group:
                group["capturable"] = self.runtime.on_gpu

    def seed_generators(self, index: int) -> None:
        """Makes the random numbers of step `index` independent of earlier steps and of other trials."""
        self.runtime.seed_generators(self._loader.seed * 1_000_003 + index)

    def compute_gradients(self) -> Tensor:
        """Replaces the gradients by those of the current batch, and returns its loss terms."""
        self._optimizer.zero_grad()
        inputs, target = self._loader.gather_batch(self._step_index)
        with self.runtime.autocast(self._loader.precision):
            terms = self.compute_losses(self._model, inputs, target, self._objective)
        self.term_names = list(terms)
        losses = torch.stack(list(terms.values()))
        losses.sum().backward()
        return losses.detach()

    def run_training_step(self) -> None:
        """Runs one step without host reads or synchronization, so that a CUDA graph can capture it."""
        losses = self.compute_gradients()
        if self._max_gradient_norm:
            nn.utils.clip_grad_norm_(self.parameters, self._max_gradient_norm)
        self._lrs.copy_(self._lr_schedule.index_select(0, self._step_index))
        self._optimizer.step()
        self._optimizer.zero_grad()
        if not self.loss_history.shape[1]:
            self.loss_history = losses.new_zeros(len(self.loss_history), len(losses))
        self.loss_history.index_copy_(0, self._step_index, losses[None])
        self._step_index += 1

    def _list_state(self) -> list[Tensor]:
        """Returns every tensor that a step modifies, the parameters first."""
        moments = [value for state in self._optimizer.state.values() for value in state.values()]
        tensors = [*self.parameters, *self._model.buffers(), *moments, self._step_index, self.loss_history]
        return [tensor.detach() for tensor in tensors if tensor is not None]

    def copy_state(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self._list_state()]

    def restore_state(self, state: Sequence[Tensor]) -> None:
        for tensor, saved in zip(self._list_state(), state, strict=True):
            tensor.copy_(saved)
