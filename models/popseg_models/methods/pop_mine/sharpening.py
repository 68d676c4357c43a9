"""Edge-aware refinement that aligns the boundaries of a coarse prediction with the image's colour edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LATTICE_STRIDE = 3.5
_MAX_SIDE = 256
_DILATION = 3
_OFFSETS = [(step * y, step * x) for step in (1, _DILATION) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
_RELATIVE_BANDWIDTH = 0.1  # The kernel bandwidth, relative to the local mean squared colour distance.
_MIN_BANDWIDTH = 1e-4


def _gather_neighbours(maps: Tensor) -> list[Tensor]:
    """Returns one view of `maps` shifted by each of `_OFFSETS`, with replicate padding."""
    (h, w), padded = maps.shape[2:], F.pad(maps, (_DILATION,) * 4, mode="replicate")
    return [
        padded[..., _DILATION + y : _DILATION + y + h, _DILATION + x : _DILATION + x + w] for y, x in _OFFSETS
    ]


def compute_colour_affinities(pixels: Tensor, min_size: torch.Size) -> Tensor:
    """Returns the weights [neighbour_count, B, 1, h, w] of the neighbours of each lattice point.

    `pixels` is RGB [B, 3, H, W] in 0 to 255. The lattice size (h, w) is at least `min_size`.
    """
    sides = zip(pixels.shape[2:], min_size, strict=True)
    size = [max(min(round(side / _LATTICE_STRIDE), _MAX_SIDE), min_side) for side, min_side in sides]
    colours = F.interpolate(pixels.float().contiguous() / 255, size, mode="bilinear", antialias=True)
    distances = torch.stack(
        [(neighbour - colours).square().sum(1, keepdim=True) for neighbour in _gather_neighbours(colours)]
    )
    return (-distances / (_RELATIVE_BANDWIDTH * distances.mean(0) + _MIN_BANDWIDTH)).softmax(0)


def sharpen_logits(logits: Tensor, affinities: Tensor, steps: int, align_corners: bool) -> Tensor:
    """Returns log probabilities on the lattice of `affinities`.

    Each of the `steps` replaces a point's probabilities with the affinity-weighted mean of its neighbours'.
    """
    size = affinities.shape[-2:]
    p = F.interpolate(logits.contiguous(), size, mode="bilinear", align_corners=align_corners).softmax(1)
    for _ in range(steps):
        neighbours, p = _gather_neighbours(p), torch.full_like(p, 1e-12)
        for weights, neighbour in zip(affinities, neighbours, strict=True):
            p.addcmul_(weights, neighbour)
    return p.log()
