"""The cross-entropy of upsampled logits. At label resolution it costs more than the head."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from popseg_models.ops.upsampling import Grid

IGNORE = 255

_BAND_LOGITS = 300_000  # The approximate capacity of a CPU core's cache.


def sum_cross_entropy(logits: Tensor, labels: Tensor, grid: Grid) -> Tensor:
    """Returns the loss of `logits` [B, K, h, w], summed over the labelled pixels of `labels` [B, H, W]."""
    if logits.is_cpu and logits.shape[1] * labels[0].numel() > _BAND_LOGITS:
        with torch.autocast("cpu", enabled=False):
            return sum_cross_entropy_in_bands(logits.float(), labels, grid)
    return F.cross_entropy(grid.upsample(logits), labels.long(), ignore_index=IGNORE, reduction="sum")


def sum_cross_entropy_in_bands(
    logits: Tensor, labels: Tensor, grid: Grid, band_logits: int = _BAND_LOGITS
) -> Tensor:
    """Computes the loss and its gradient in bands of about `band_logits` logits, which fit the CPU cache."""
    return _BandedCrossEntropy.apply(logits, labels, *grid.build_matrices(logits), band_logits)


class _BandedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, row_matrix: Tensor, column_matrix: Tensor, band_logits: int
    ) -> Tensor:
        total, gradient = logits.new_zeros(()), torch.zeros_like(logits)
        for index, image_labels in enumerate(labels):
            labelled = (image_labels != IGNORE).numpy()
            if labelled.any():
                rows, columns = (slice(np.flatnonzero(labelled.any(axis))[-1] + 1) for axis in (1, 0))
                loss, gradient[index] = _compute_image_loss_and_gradient(
                    logits[index],
                    image_labels[rows, columns],
                    row_matrix[rows],
                    column_matrix[columns],
                    band_logits,
                )
                total += loss
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad_outputs[0], None, None, None, None


def _compute_image_loss_and_gradient(
    logits: Tensor, labels: Tensor, row_matrix: Tensor, column_matrix: Tensor, band_logits: int
) -> tuple[Tensor, Tensor]:
    class_count, width = len(logits), len(column_matrix)
    # Logits are converted to base 2, because `exp2` takes half the time of `exp`.
    column_upsampled = (logits.transpose(0, 1).contiguous() @ (column_matrix.T / math.log(2))).flatten(
        1
    )  # [h, K W]
    gradient = torch.zeros_like(column_upsampled)
    weights = (labels != IGNORE).float()[:, None]
    targets = labels.long().clamp_(max=class_count - 1)[:, None]
    sums, target_logits = torch.empty_like(weights), torch.empty_like(weights)
    is_sampled = (row_matrix > 0).numpy()
    band_height = max(band_logits // (class_count * width), 1)
    for top in range(0, len(row_matrix), band_height):
        band = slice(top, top + band_height)
        first, last = np.flatnonzero(is_sampled[band].any(0))[[0, -1]]
        band_matrix = row_matrix[band, first : last + 1]
        z = (band_matrix @ column_upsampled[first : last + 1]).view(-1, class_count, width)
        z -= z.amax(1, keepdim=True)
        torch.gather(z, 1, targets[band], out=target_logits[band])
        torch.sum(z.exp2_(), 1, keepdim=True, out=sums[band])
        z.mul_(weights[band] / sums[band]).scatter_add_(1, targets[band], -weights[band])  # p - y
        gradient[first : last + 1].addmm_(band_matrix.T, z.flatten(1))
    loss = math.log(2) * (weights * (sums.log2() - target_logits)).sum()
    return loss, (gradient.view(-1, class_count, width) @ column_matrix).transpose(0, 1)
