"""Bilinear upsampling as two matrix products, optionally restricted to selected rows and columns."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Limits on the logits that are upsampled at a time. They bound memory use for any image size.
_CPU_MAX_LOGITS = 1 << 24
GPU_MAX_LOGITS = 1 << 28


@lru_cache(maxsize=512)
def build_interpolation_matrix(
    size: int, cell_count: int, align_corners: bool, device: torch.device
) -> Tensor:
    """Returns the matrix [size, cell_count] that interpolates linearly from `cell_count` values to `size`."""
    impulses = torch.eye(cell_count, device=device)[None]
    return F.interpolate(impulses, size, mode="linear", align_corners=align_corners)[0].T.contiguous()


class Grid(NamedTuple):
    """A selection of rows and columns of the canvas that a feature map covers."""

    canvas: tuple[int, int]
    align_corners: bool
    rows: slice | Tensor = slice(None)
    columns: slice | Tensor = slice(None)
    outside_mask: Tensor | None = None
    """A mask [H, W] of the lattice points outside the canvas. They are clamped to its last row or column."""
    nonfinite_flag: Tensor | None = None
    """If given, `argmax` sets it [...] for non-finite logits. Raising would synchronise the device."""

    def select_lattice(self, offsets: Tensor, stride: int) -> Grid:
        """Returns every `stride`th row and column from `offsets` [2] on. All offsets give the same shape."""
        height, width = self.canvas
        rows = offsets[0] + torch.arange(0, height, stride, device=offsets.device)
        columns = offsets[1] + torch.arange(0, width, stride, device=offsets.device)
        outside = (rows >= height)[:, None] | (columns >= width)
        return Grid(
            self.canvas, self.align_corners, rows.clamp(max=height - 1), columns.clamp(max=width - 1), outside
        )

    def build_matrices(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the interpolation matrices [H, h] and [W, w] for `maps` [..., h, w]."""
        row_matrix, column_matrix = (
            build_interpolation_matrix(size, cell_count, self.align_corners, maps.device)
            for size, cell_count in zip(self.canvas, maps.shape[-2:], strict=True)
        )
        return row_matrix[self.rows], column_matrix[self.columns]

    def upsample(self, maps: Tensor) -> Tensor:
        """Returns `maps` [..., h, w] interpolated to [..., H, W], in fp32."""
        row_matrix, column_matrix = self.build_matrices(maps)
        with torch.autocast(maps.device.type, enabled=False):
            return row_matrix.expand(*maps.shape[:-2], -1, -1) @ (maps.float() @ column_matrix.T)

    def project_onto_cells(self, pixels: Tensor, maps: Tensor) -> Tensor:
        """Returns the interpolation weight [..., h, w] of each cell of `maps` in `pixels` [..., H, W]."""
        row_matrix, column_matrix = self.build_matrices(maps)
        with torch.autocast(maps.device.type, enabled=False):
            return row_matrix.T @ (pixels.float() @ column_matrix)

    def find_sampled_cells(self, maps: Tensor) -> Tensor:
        """Returns a mask [h, w] of the cells of `maps` that any selected pixel is interpolated from."""
        row_matrix, column_matrix = self.build_matrices(maps)
        return row_matrix.any(0)[:, None] & column_matrix.any(0)

    def argmax(self, logits: Tensor, class_ids: Tensor) -> Tensor:
        """Returns the `class_ids` entry [..., H, W] of each pixel's argmax of `logits` [..., K, h, w]."""
        margins = logits - logits.amax(-3, keepdim=True)
        nonfinite = ~margins.sum((-3, -2, -1)).isfinite()
        if self.nonfinite_flag is None or logits.is_cpu:
            raise_if_nonfinite(nonfinite)
        else:
            self.nonfinite_flag.logical_or_(nonfinite)
        if logits.is_cpu:  # On a GPU, counting the candidates would synchronise with the host.
            candidates = _find_candidates(margins)
            logits, class_ids = logits.index_select(-3, candidates), class_ids[candidates]
        assert isinstance(self.rows, slice)
        rows = range(self.canvas[0])[self.rows]
        max_logits = _CPU_MAX_LOGITS if logits.is_cpu else GPU_MAX_LOGITS
        band_height = max(max_logits // (logits.shape[:-2].numel() * self.canvas[1]), 1)
        bands = []
        for band in (rows[top : top + band_height] for top in range(0, len(rows), band_height)):
            band_grid = self._replace(rows=slice(band.start, band.stop, band.step))
            max_indices = find_first_maximum(band_grid.upsample(logits), dim=-3)
            bands.append(class_ids.index_select(0, max_indices.flatten().int()).view_as(max_indices))
        return torch.cat(bands, dim=-2)


def raise_if_nonfinite(nonfinite: Tensor) -> None:
    if nonfinite.any():
        raise FloatingPointError("the model's logits are not finite")


def _find_candidates(margins: Tensor) -> Tensor:
    """Returns the classes that can be a pixel's argmax. `margins` are logits minus each cell's maximum.

    A pixel's logits are a convex combination of four cells' logits. A class whose maximum over those cells is
    below another class's minimum is never the argmax between them, so most classes need no upsampling.
    Subtracting the maximum changes no argmax, and tightens these bounds.
    """
    corner_max, corner_min = (_reduce_corners(margins, reduce) for reduce in (torch.maximum, torch.minimum))
    is_candidate = corner_max >= corner_min.amax(-3, keepdim=True)
    return is_candidate.movedim(-3, 0).flatten(1).any(1).nonzero()[:, 0]


def _reduce_corners(maps: Tensor, reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduces each 2x2 block of neighbouring cells to one value."""
    for dim in (-2, -1):
        if (length := maps.shape[dim] - 1) > 0:
            maps = reduce(maps.narrow(dim, 0, length), maps.narrow(dim, 1, length))
    return maps


def find_first_maximum(scores: Tensor, dim: int) -> Tensor:
    """`argmax` over an outer dimension of at most 256, as uint8. PyTorch's CPU kernel is not vectorised."""
    if scores.is_cuda:
        return scores.argmax(dim).byte()
    planes = scores.movedim(dim, 0).numpy()
    max_values, max_indices = planes[0].copy(), np.zeros(planes.shape[1:], np.uint8)
    for index in range(1, len(planes)):
        np.maximum(
            max_indices, (planes[index] > max_values).view(np.uint8) * np.uint8(index), out=max_indices
        )
        np.maximum(max_values, planes[index], out=max_values)
    return torch.from_numpy(max_indices)
