"""Forward passes that inspect a network without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


def get_device(network: nn.Module) -> torch.device:
    return next(chain(network.parameters(), network.buffers()), torch.empty(0)).device


def build_probe_input(network: nn.Module, size: tuple[int, int]) -> Tensor:
    """Returns zeros [1, 3, *size] on the device of `network`, in the memory format of real inputs."""
    return torch.zeros(1, 3, *size, device=get_device(network)).contiguous(memory_format=torch.channels_last)


@contextmanager
def enter_probe_mode(network: nn.Module) -> Iterator[None]:
    """Puts `network` in evaluation mode, and restores its modes, its buffers and the random state on exit."""
    device = get_device(network)
    modes = [(module, module.training) for module in network.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            network.eval()
            yield
    finally:
        network.train()  # Clears the attention biases that some models cache in evaluation mode.
        for module, training in modes:
            module.training = training
        with torch.no_grad():
            for module, name, buffer, saved_values in buffers:
                setattr(module, name, buffer.copy_(saved_values))


def freeze_unused_parameters(network: nn.Module, output: Tensor) -> None:
    """Freezes the parameters that `output` does not depend on, which data-parallel training would reject."""
    if output.grad_fn is None:
        return
    used_ids, visited_nodes, pending_nodes = set(), set(), [output.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node not in visited_nodes:
            visited_nodes.add(node)
            used_ids.add(id(getattr(node, "variable", None)))
            pending_nodes += [parent for parent, _ in node.next_functions if parent is not None]
    for parameter in network.parameters():
        if id(parameter) not in used_ids:
            parameter.requires_grad_(False)
