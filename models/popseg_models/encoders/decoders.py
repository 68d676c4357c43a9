"""Decoders, which convert a backbone's maps to one feature map [B, C, h, w]."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.ops.upsampling import build_interpolation_matrix
from popseg_models.ops.winograd import Convolver

PYRAMID_BINS = (1, 2, 3, 6)


def _build_conv_block(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    )


class LinearDecoder(nn.Module):
    def __init__(self, channels: Sequence[int], width: int, rectified: bool = False) -> None:
        super().__init__()
        self.projection = nn.Linear(channels[-1], width)
        self.activation = nn.ReLU() if rectified else nn.Identity()

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return self.activation(self.projection(maps[-1].permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


class PyramidDecoder(nn.Module):
    """PSPNet's pyramid pooling. POP's release adds a 1x1 convolution, which `rectified` omits.

    `fuse` is a 3x3 convolution over the upsampled bins and the backbone's map. The bins' half of its input
    holds only 50 distinct vectors, and both upsampling and convolution are linear. So each of the nine taps
    is applied to those vectors, and one matrix product upsamples and sums the results.
    """

    def __init__(self, channels: Sequence[int], width: int, rectified: bool = False) -> None:
        super().__init__()
        self.bins = nn.ModuleList(_build_conv_block(channels[-1], width) for _ in PYRAMID_BINS)
        self.fuse = nn.Conv2d(len(PYRAMID_BINS) * width + channels[-1], width, 3, padding=1, bias=False)
        self.convolve = Convolver()
        self.norm = nn.BatchNorm2d(width)
        self.projection = nn.Identity() if rectified else nn.Conv2d(width, width, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = maps[-1]
        batch_size, channels, h, w = x.shape
        width = self.fuse.out_channels
        *bin_weights, map_weight = self.fuse.weight.split([width] * len(PYRAMID_BINS) + [channels], dim=1)
        taps = []
        for size, block, weight in zip(PYRAMID_BINS, self.bins, bin_weights, strict=True):
            pooled = block(F.adaptive_avg_pool2d(x, size))
            tap_outputs = F.linear(pooled.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).flatten(0, 2))
            taps.append(tap_outputs.unflatten(3, (width, 3, 3)).permute(0, 4, 1, 5, 2, 3).flatten(1, 4))
        context = _build_tap_interpolation_matrix(h, w, x.device).expand(batch_size, -1, -1) @ torch.cat(
            taps, dim=1
        )
        fused = self.convolve(x, map_weight) + context.view(batch_size, h, w, width).permute(0, 3, 1, 2)
        return self.projection(self.norm(fused).relu_())


@lru_cache(maxsize=8)
def _build_tap_interpolation_matrix(h: int, w: int, device: torch.device) -> Tensor:
    """Returns the interpolation weight [h w, 9 x 50] of each tap and bin at each cell of an h x w map."""

    def build_shifted_matrices(size: int, bin_count: int) -> Tensor:
        padded = F.pad(build_interpolation_matrix(size, bin_count, False, device), (0, 0, 1, 1))
        return torch.cat([padded[tap : tap + size] for tap in range(3)], dim=1)

    return torch.cat(
        [
            torch.kron(build_shifted_matrices(h, count), build_shifted_matrices(w, count))
            for count in PYRAMID_BINS
        ],
        dim=1,
    )


class SegformerDecoder(nn.Module):
    """SegFormer's decoder as mmsegmentation builds it, with batch norm after every projection."""

    def __init__(self, channels: Sequence[int], width: int, rectified: bool = True) -> None:
        super().__init__()
        self.stages = nn.ModuleList(_build_conv_block(count, width) for count in channels)
        self.fuse = _build_conv_block(len(channels) * width, width)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        maps = maps[-len(self.stages) :]
        size = maps[0].shape[-2:]
        resized = [
            F.interpolate(stage(x), size, mode="bilinear") for stage, x in zip(self.stages, maps, strict=True)
        ]
        return self.fuse(torch.cat(resized, dim=1))


class NoDecoder(nn.Module):
    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return maps[-1]


DECODERS: dict[str, Callable[[Sequence[int], int, bool], nn.Module]] = {
    "none": lambda *arguments: NoDecoder(),
    "linear": LinearDecoder,
    "pyramid": PyramidDecoder,
    "segformer": SegformerDecoder,
}
