"""Confusion matrices of many heads, accumulated on the device."""

import numpy as np
import torch
from torch import Tensor

_MAX_COUNTERS = 1 << 24
_MAX_COPIES = 256


class ConfusionMatrices:
    """Counts pixels by head, true class and predicted class.

    Most pixels increment the same cell, and a GPU serializes atomic additions to one address. So on a GPU
    each cell has several copies, which are assigned to consecutive pixels round-robin.
    """

    def __init__(self, head_count: int, class_count: int, device: torch.device) -> None:
        self._class_count = class_count
        cell_count = (class_count + 1) * class_count  # Ignored pixels are counted in an extra row.
        max_copy_count = max(_MAX_COUNTERS // (head_count * cell_count), 1)
        self._copy_count = 1 if device.type == "cpu" else min(max_copy_count, _MAX_COPIES)
        self._counts = torch.zeros(
            head_count, cell_count * self._copy_count, dtype=torch.int64, device=device
        )

    def compute_row_offsets(self, truth: Tensor) -> Tensor:
        """Returns the index of the first counter in the matrix row of each pixel of `truth`, flattened."""
        row_offsets = truth.flatten().int().clamp_(max=self._class_count) * (
            self._class_count * self._copy_count
        )
        if truth.is_cpu:
            return row_offsets
        return row_offsets + torch.arange(len(row_offsets), device=row_offsets.device) % self._copy_count

    def add_predictions(
        self, heads: slice, row_offsets: Tensor, predictions: Tensor, weights: Tensor
    ) -> None:
        """Adds one image's predicted class ids `predictions` [heads, ...], weighted by `weights` [heads]."""
        counts, cells = self._counts[heads], row_offsets.add(predictions.flatten(1), alpha=self._copy_count)
        if not cells.is_cpu:  # On a GPU, `bincount` synchronizes to compute its output length.
            counts.scatter_add_(1, cells, weights[:, None].expand_as(cells))
            return
        for head_counts, head_cells, weight in zip(counts, cells, weights, strict=True):
            head_counts += weight * torch.bincount(head_cells, minlength=len(head_counts))

    def read_counts(self) -> np.ndarray:
        """Returns the counts [heads, true class, predicted class]."""
        shape = len(self._counts), self._class_count + 1, self._class_count, self._copy_count
        return self._counts.view(shape).sum(3)[:, :-1].cpu().numpy()
