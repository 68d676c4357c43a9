"""Checks that a head loaded from its file gives the same predictions as the updated head."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import InputError
from popseg_models.head import EncoderOutput, Head
from popseg_models.ops.upsampling import Grid
from popseg_models.segmenter import Segmenter

_MODULE_INTERNALS = set(vars(nn.Module()))


@torch.no_grad()
def check_stored_state(
    updated: Segmenter, loaded: Segmenter, encode_support: Callable[[], EncoderOutput]
) -> None:
    """Raises `InputError` if the heads differ in an attribute, and in their output for `encode_support()`."""
    loaded_attributes = dict(_list_attributes(loaded.head))
    unsaved_names = [
        name
        for name, value in _list_attributes(updated.head)
        if not _is_equal(value, loaded_attributes.get(name))
    ]
    if not unsaved_names:
        return
    expected = _compute_output(updated.head, encode_support())
    try:
        is_same = torch.allclose(_compute_output(loaded.head, encode_support()), expected, atol=1e-5)
    except AttributeError, IndexError, KeyError, RuntimeError, TypeError:  # It reads unsaved state.
        is_same = False
    if not is_same:
        raise InputError(
            f"its update changed {', '.join(unsaved_names)} of {type(updated.head).__name__}, "
            "which is not stored, so the loaded head would predict differently. "
            "Keep it in a buffer, with register_buffer"
        )


def _list_attributes(head: Head) -> Iterator[tuple[str, Any]]:
    yield from head.named_parameters()
    yield from head.named_buffers()
    for path, module in head.named_modules():
        for name in vars(module).keys() - _MODULE_INTERNALS - {"input_spec"}:
            yield f"{path}.{name}".lstrip("."), vars(module)[name]


def _is_equal(first: Any, second: Any) -> bool:
    """Compares recursively. Returns False for objects without value equality, such as fitted estimators."""
    match first:
        case Tensor():
            return isinstance(second, Tensor) and first.cpu().equal(second.cpu())
        case np.ndarray():
            return np.array_equal(first, second)
        case list() | tuple():
            has_same_structure = type(first) is type(second) and len(first) == len(second)
            return has_same_structure and all(map(_is_equal, first, second, strict=True))
        case dict():
            return isinstance(second, dict) and _is_equal(list(first.items()), list(second.items()))
    return type(first) is type(second) and first == second


def _compute_output(head: Head, encoded: EncoderOutput) -> Tensor:
    if type(head.eval()).predict is Head.predict:
        return head.compute_logits(encoded)
    grid = Grid((encoded.features.shape[2], encoded.features.shape[3]), align_corners=False)
    return head.predict(encoded, [grid], torch.arange(256, device=encoded.features.device))[0].float()
