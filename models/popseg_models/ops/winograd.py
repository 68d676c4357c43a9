"""3x3 convolutions by Winograd's F(5x5, 3x3), which needs two multiplications for every nine.

cuDNN chooses such algorithms by itself, and bf16 is too imprecise for them. PyTorch's CPU kernels have none,
so this serves fp32 on a CPU, where wide 3x3 convolutions are over half of PSPNet's work.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_POINTS = (0, 1, -1, 0.5, -0.5, 2)  # With infinity, one interpolation point per input of a tile's side.
_INPUT_TILE_SIZE = len(_POINTS) + 1
_OUTPUT_TILE_SIZE = _INPUT_TILE_SIZE - 2

_MIN_CHANNELS = 256  # Below these, the transforms cost more than they save.
_MIN_CELLS = 3000


def _build_evaluation_matrix(term_count: int) -> Tensor:
    """Returns the matrix that maps `term_count` polynomial coefficients to the values at `_POINTS`."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(term_count)
    return torch.cat([powers, torch.eye(term_count)[-1:]])


# Lavin and Gray, Fast Algorithms for Convolutional Neural Networks: y = A^T [(G w) * (B^T x)], on both axes.
_AT, _G, _BT = (
    torch.kron(matrix.contiguous(), matrix.contiguous()).float()
    for matrix in (
        _build_evaluation_matrix(_OUTPUT_TILE_SIZE).T,
        _build_evaluation_matrix(3),
        _build_evaluation_matrix(_INPUT_TILE_SIZE).inverse().T,
    )
)


@lru_cache(maxsize=32)
def _build_tile_indices(batch_size: int, h: int, w: int, dilation: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each tile element's input cell, the padding elements, and each cell's output index."""

    def build_axis_indices(size: int) -> Tensor:
        group_count = math.ceil(size / (_OUTPUT_TILE_SIZE * dilation))
        starts = (
            _OUTPUT_TILE_SIZE * dilation * torch.arange(group_count)[:, None] + torch.arange(dilation)
        ).flatten()
        return starts[:, None] + dilation * torch.arange(-1, _INPUT_TILE_SIZE - 1)

    # [image, tile's row, tile's column, element's row, element's column]
    rows, columns = build_axis_indices(h)[:, None, :, None], build_axis_indices(w)[:, None, :]
    cells = (torch.arange(batch_size).view(-1, 1, 1, 1, 1) * h + rows) * w + columns
    cells = cells.where((rows >= 0) & (rows < h) & (columns >= 0) & (columns < w), batch_size * h * w)
    output_indices = cells[..., 1:-1, 1:-1].flatten().argsort()[: batch_size * h * w]
    padding = cells.flatten() == batch_size * h * w
    return cells.flatten().masked_fill(padding, 0), padding.nonzero()[:, 0], output_indices


def transform_weight(weight: Tensor) -> Tensor:
    """Returns `weight` in the Winograd domain, [tile elements, C in, C out]."""
    return (_G @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *weight.shape[:2]).mT


def convolve_winograd(x: Tensor, weight: Tensor, dilation: int, kernels: Tensor | None = None) -> Tensor:
    """Convolves `x` with `weight`. `kernels` is the cached result of `transform_weight(weight)`, if any."""
    batch_size, channels, h, w = x.shape
    input_indices, padding, output_indices = _build_tile_indices(batch_size, h, w, dilation)

    def multiply_tiles(x: Tensor, weight: Tensor) -> Tensor:
        tiles = (
            x.permute(0, 2, 3, 1)
            .reshape(-1, channels)
            .index_select(0, input_indices)
            .index_fill_(0, padding, 0)
        )
        tiles = tiles.view(-1, len(_BT), channels)
        tiles = torch.bmm(_BT.expand(len(tiles), -1, -1), tiles)
        return torch.bmm(tiles.transpose(0, 1), transform_weight(weight) if kernels is None else kernels)

    # The transforms are cheap and their results large, so the backward pass computes them again.
    products = (
        checkpoint(multiply_tiles, x, weight, use_reentrant=False)
        if x.requires_grad
        else multiply_tiles(x, weight)
    )
    products = products.transpose(0, 1)
    y = torch.bmm(_AT.expand(len(products), -1, -1), products).flatten(0, 1).index_select(0, output_indices)
    return y.view(batch_size, h, w, -1).permute(0, 3, 1, 2)


class Convolver(nn.Module):
    """Applies a 3x3 weight at stride 1, with no bias, padded to keep the size, by the faster algorithm."""

    def __init__(self) -> None:
        super().__init__()
        self.frozen = False
        self._kernels: Tensor | None = None

    def forward(self, x: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
        is_faster = min(weight.shape[:2]) >= _MIN_CHANNELS and x[:, 0].numel() >= _MIN_CELLS
        if not is_faster or not x.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting():
            return F.conv2d(x, weight, padding=dilation, dilation=dilation)
        if self.frozen and self._kernels is None:
            self._kernels = transform_weight(weight)
        return convolve_winograd(x, weight, dilation, self._kernels)


class DilatedConv3x3(nn.Module):
    def __init__(self, weight: Tensor, dilation: int) -> None:
        super().__init__()
        self.weight, self.dilation, self.convolve = weight, dilation, Convolver()

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight, self.dilation)


def freeze_for_inference(network: nn.Module) -> nn.Module:
    """Sets evaluation mode and caches the Winograd kernels. The weights must not change afterwards."""
    for layer in network.modules():
        if isinstance(layer, Convolver):
            layer.frozen = True
    return network.eval()
