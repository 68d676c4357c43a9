"""Optimisers and learning-rate schedules, from a phase's settings."""

from collections import defaultdict

import torch
from torch import nn

from orchestrator.config.settings import BaseTrainingSettings, TrainingSettings


def build_optimizer(model: nn.Module, training: TrainingSettings) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for path, layer in model.named_modules():
        in_backbone = path.startswith("backbone")
        lr = (
            training.backbone_lr if in_backbone and isinstance(training, BaseTrainingSettings) else None
        ) or training.lr
        for name, parameter in layer.named_parameters(recurse=False):
            if training.no_decay == "layer-norms":
                has_decay = not isinstance(layer, nn.LayerNorm)
            else:
                has_decay = in_backbone or name != "bias"
            if parameter.requires_grad:
                groups[lr, training.weight_decay * has_decay].append(parameter)
    parameter_groups = [
        {"params": group_parameters, "lr": lr, "peak_lr": lr, "weight_decay": decay}
        for (lr, decay), group_parameters in groups.items()
    ]
    if training.optimizer == "sgd":
        return torch.optim.SGD(parameter_groups, momentum=training.momentum, fused=True)
    return torch.optim.AdamW(parameter_groups, betas=(training.momentum, 0.999), fused=True)


def compute_lr_factor(step: int, step_count: int, training: TrainingSettings) -> float:
    """Returns the learning rate multiplier of `step`: a linear warm-up, then polynomial decay to zero.

    A `training.decay_power` of 0 disables the polynomial decay.
    """
    if step < training.warmup_steps:
        return max(step / training.warmup_steps, 1e-6)
    remaining_fraction = 1 - (step - training.warmup_steps) / (step_count - training.warmup_steps)
    return remaining_fraction**training.decay_power * 0.1 ** (step // (training.decay_every or step_count))
