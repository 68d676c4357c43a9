"""POP-Mine's feature embedding, and its pool of cells sampled from the base training images."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.ops.cross_entropy import IGNORE
from popseg_models.pooling import disable_autocast

_MAX_SIDE = 64  # The affinity matrix is quadratic in the number of cells.
_MAX_WIDTH = 768
_MAX_FIT_CELLS = 40_000
_MAX_POOL_CELLS = 100_000
_BACKGROUND_THRESHOLD = 0.8  # A cell is background if more than this fraction of it has label 0.


class Embedding(nn.Module):
    """Maps backbone features to centred unit vectors, averaged over similar cells of the same image.

    PCA is applied only above `_MAX_WIDTH` channels, because it discards directions that are rare in the
    base images.
    """

    mean: Tensor
    axes: Tensor | None

    def __init__(self, channels: int, temperature: float) -> None:
        super().__init__()
        self.temperature, self.width = temperature, min(channels, _MAX_WIDTH)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("axes", torch.zeros(channels, self.width) if channels > self.width else None)

    def fit_projection(self, images: Iterable[tuple[Tensor, Tensor]], image_count: int) -> None:
        """Estimates `mean` and `axes` from `images`, which yields `image_count` feature maps with labels."""
        generator, samples = torch.Generator().manual_seed(0), []
        for maps, labels in images:
            maps = limit_map_size(maps)
            cells = maps[0].flatten(1).T[compute_class_fractions(labels == IGNORE, maps, 1)[0, :, 0] > 0.5]
            samples.append(cells[sample_indices(len(cells), _MAX_FIT_CELLS // image_count, generator)])
        cells = torch.cat(samples)
        self.mean.copy_(cells.mean(0))
        if self.axes is not None:
            cells -= self.mean
            self.axes.copy_(torch.linalg.eigh((cells.T @ cells).double()).eigenvectors[:, -self.width :])

    def compute_digest(self) -> bytes:
        return hashlib.sha256(b"".join(values.cpu().numpy().tobytes() for values in self.buffers())).digest()

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns cells [B, N, D] and affinities [B, N, N]. `maps` must come from `limit_map_size`."""
        with disable_autocast(maps):
            cells = maps.flatten(2).mT - self.mean
            cells = F.normalize(cells if self.axes is None else cells @ self.axes, dim=2)
            affinities = (cells @ (cells.mT / self.temperature)).softmax(2)
            return F.normalize(affinities @ cells, dim=2), affinities

    def embed_labelled_cells(
        self, images: Iterable[tuple[Tensor, Tensor]], class_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each image's cells [N, D] that are over half labelled, and their class fractions [N, K]."""
        for maps, labels in images:
            maps = limit_map_size(maps)
            class_fractions = compute_class_fractions(labels, maps, class_count)[0]
            is_labelled = class_fractions.sum(1) > 0.5
            yield self(maps)[0][0, is_labelled], F.normalize(class_fractions[is_labelled], p=1, dim=1)


def limit_map_size(maps: Tensor) -> Tensor:
    """Returns `maps` in fp32, downsampled to at most `_MAX_SIDE` cells per side."""
    size = tuple(min(side, _MAX_SIDE) for side in maps.shape[2:])
    return maps.float() if size == maps.shape[2:] else F.interpolate(maps.float(), size, mode="area")


def compute_class_fractions(labels: Tensor, maps: Tensor, class_count: int) -> Tensor:
    """Returns the class fractions [B, N, class_count] of the cells of `maps`, from 5 × 5 labels each."""
    (h, w), samples_per_side = maps.shape[2:], 5
    pixels = F.interpolate(
        labels[:, None].float(), (h * samples_per_side, w * samples_per_side), mode="nearest-exact"
    )
    pixels = F.pixel_unshuffle(pixels, samples_per_side).flatten(2).mT.long().clamp(max=class_count)
    fractions = maps.new_zeros(len(labels), h * w, class_count + 1)
    return fractions.scatter_add_(2, pixels, fractions.new_tensor(samples_per_side**-2).expand(pixels.shape))[
        ..., :class_count
    ]


def sample_indices(
    population_size: int, sample_count: int, generator: torch.Generator | None = None
) -> Tensor:
    return torch.randperm(population_size, generator=generator)[:sample_count]


class FeaturePool(NamedTuple):
    """Embedded cells of the base training images, in random order."""

    background: Tensor
    """The cells [N, D] labelled as background, which include unlabelled novel objects."""
    labelled: Tensor
    """The other cells [M, D]."""
    class_fractions: Tensor
    """The fraction [M, base_count] of each base class in each cell of `labelled`."""
    background_fraction: float
    """N / (N + M)."""


def sample_pool(images: Iterable[tuple[Tensor, Tensor]], image_count: int) -> FeaturePool:
    """Samples a pool from `images`, the `image_count` items of `Embedding.embed_labelled_cells`."""
    generator, samples = torch.Generator().manual_seed(0), []
    for cells, class_fractions in images:
        indices = sample_indices(len(cells), _MAX_POOL_CELLS // image_count, generator)
        samples.append((cells[indices], class_fractions[indices]))
    cells, class_fractions = map(torch.cat, zip(*samples, strict=True))
    order = sample_indices(len(cells), len(cells), generator).to(cells.device)
    is_background = class_fractions[order, 0] > _BACKGROUND_THRESHOLD
    background, labelled = order[is_background], order[~is_background]
    return FeaturePool(
        cells[background], cells[labelled], class_fractions[labelled], len(background) / len(order)
    )
