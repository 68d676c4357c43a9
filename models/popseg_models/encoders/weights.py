"""Reading pretrained weights, and loading them strictly."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn


class BackboneError(Exception):
    """The backbone cannot be built from the given name or weights. The message names the cause."""


def read_weights(file: Path) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file or a PyTorch state dict. Raises `BackboneError` otherwise."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (OSError, EOFError, RuntimeError, TypeError, SafetensorError, pickle.UnpicklingError) as error:
        raise BackboneError(f"{file} is neither a safetensors file nor a plain state dict") from error


def load_state_strictly(network: nn.Module, state: Mapping[str, Tensor], file: Path) -> None:
    """Loads `state`, read from `file`. Raises `BackboneError` on a missing, extra or misshapen tensor."""
    expected = network.state_dict()
    # Files older than PyTorch 0.4.1 lack these counters, which only cumulative averages read.
    state = {name: value for name, value in expected.items() if "num_batches_tracked" in name} | dict(state)
    raise_if_mismatched(
        file,
        missing=[name for name in expected if name not in state],
        unexpected=[name for name in state if name not in expected],
        misshapen=[name for name in expected if name in state and state[name].shape != expected[name].shape],
    )
    network.load_state_dict(state)


def raise_if_mismatched(file: Path, **mismatches: list[str]) -> None:
    """Raises `BackboneError` unless all `mismatches`, which list tensor names by kind, are empty."""
    summaries = [f"{len(names)} {kind} (such as {names[0]})" for kind, names in mismatches.items() if names]
    if summaries:
        raise BackboneError(f"the tensors of {file} do not match the network: {', '.join(summaries)}")
