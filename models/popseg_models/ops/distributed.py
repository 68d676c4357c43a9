"""Operations that make data-parallel results independent of the world size.

Worker r of n holds images r, r + n, ... of each batch.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_workers(values: Tensor) -> Tensor:
    """Returns the differentiable sum of `values` over all workers.

    The gradient is scaled by the world size, because data-parallel training averages gradients.
    """
    _, world_size = get_rank_and_world_size()
    if world_size == 1:
        return values
    total = values.detach().clone()
    dist.all_reduce(total)
    return total + world_size * (values - values.detach())


class BatchDropout(nn.Module):
    """Drops whole images (stochastic depth) or channels, with one random mask for the global batch."""

    def __init__(self, probability: float, *, channels: bool) -> None:
        super().__init__()
        self.probability = probability
        self.channels = channels
        self.batch_size = 0
        """The global batch size. It is required only if the world size is greater than 1."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.probability:
            return values
        rank, world_size = get_rank_and_world_size()
        shape = [self.batch_size or len(values)] + [1] * (values.ndim - 1)
        if self.channels:
            shape[1] = values.shape[1]
        keep_mask = torch.rand(shape, device=values.device)[rank::world_size] >= self.probability
        return values * (keep_mask / (1 - self.probability)).to(values.dtype)
