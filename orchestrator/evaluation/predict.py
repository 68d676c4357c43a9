"""Predicts the mask of a photo, with the preprocessing of evaluation."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orchestrator.config.settings import Precision
from orchestrator.errors import InputError
from orchestrator.runtime.device import Runtime
from popseg_datasets.transforms import ViewTransform, compute_canvas_shape, render_evaluation_view
from popseg_models.head import EncoderOutput, Head
from popseg_models.ops.upsampling import Grid
from popseg_models.segmenter import Segmenter

_MIN_TILE_SIZE = 32
_MAX_BAND_LOGITS = 1 << 22
"""The number of logits that are upsampled at a time for a confidence map."""


@dataclass(frozen=True)
class Predictor:
    model: Segmenter
    """The complete network, frozen and on the device."""
    view_transform: ViewTransform
    values: Sequence[int]
    """The mask value of each channel."""
    precision: Precision
    runtime: Runtime
    hides_background: bool = False

    @property
    def align_corners(self) -> bool:
        assert self.model.backbone is not None
        return self.model.backbone.align_corners

    @torch.no_grad()
    def encode_images(self, pixels: np.ndarray) -> EncoderOutput:
        with self.runtime.autocast(self.precision):
            return self.model.encode_images(
                [self.runtime.move_to_device(torch.from_numpy(pixels))[None].permute(0, 3, 1, 2)]
            )

    def encode_photo(self, photo: np.ndarray) -> tuple[EncoderOutput, Grid]:
        """Returns the encoder output for the RGB `photo` [H, W, 3], and the grid of its original pixels."""
        height, width, _ = photo.shape
        encoded = self.encode_images(
            render_evaluation_view(photo, np.zeros((height, width), np.uint8), self.view_transform)[0]
        )
        canvas_shape = compute_canvas_shape((height, width), self.view_transform)
        return encoded, Grid(canvas_shape, self.align_corners, slice(height), slice(width))

    @torch.no_grad()
    def predict_mask(self, photo: np.ndarray) -> np.ndarray:
        """Returns the mask [H, W] of the RGB `photo` [H, W, 3]."""
        encoded, grid = self.encode_photo(photo)
        with self.runtime.autocast(self.precision):
            values = torch.tensor(self.values, dtype=torch.uint8, device=self.runtime.device)
            if self.hides_background:
                return grid.argmax(self.model.head.compute_logits(encoded)[0, 1:], values[1:]).cpu().numpy()
            return self.model.head.predict(encoded, [grid], values)[0].cpu().numpy()

    def predict_tiled_mask(self, photo: np.ndarray, tile: int) -> np.ndarray:
        """Returns the mask of `photo`, segmenting overlapping squares of `tile` pixels separately."""
        return _predict_tiles(photo, tile, lambda crop: [self.predict_mask(crop)])[0]

    def check_confidence_support(self) -> None:
        """Raises `InputError` unless the mask is the argmax of the head's logits."""
        head_class = type(self.model.head)
        if not self.hides_background and head_class.predict is not Head.predict:
            raise InputError(
                f"This model has no confidence map: {head_class.__name__} overrides `predict`, so its masks "
                "are not the argmax of class probabilities. Omit --confidence."
            )

    @torch.no_grad()
    def predict_with_confidence(self, photo: np.ndarray, tile: int | None = None) -> Sequence[np.ndarray]:
        """Returns the mask [H, W] of `photo`, and its classes' probabilities [H, W] from 0 to 255."""
        self.check_confidence_support()
        if tile is not None:
            return _predict_tiles(photo, tile, self.predict_with_confidence)
        encoded, grid = self.encode_photo(photo)
        with self.runtime.autocast(self.precision):
            values = torch.tensor(self.values, dtype=torch.uint8, device=self.runtime.device)
            channels = slice(int(self.hides_background), None)
            logits = self.model.head.compute_logits(encoded)[0, channels]
            mask = grid.argmax(logits, values[channels]).cpu().numpy()
        return mask, _compute_confidence(logits, grid, mask.shape)


def _compute_confidence(logits: Tensor, grid: Grid, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the maximum softmax probability of `logits` [K, h, w] at the first `shape` pixels of `grid`."""
    confidence = np.empty(shape, np.uint8)
    band_height = max(_MAX_BAND_LOGITS // (len(logits) * shape[1]), 1)
    for top in range(0, shape[0], band_height):
        rows = slice(top, min(top + band_height, shape[0]))
        band = grid._replace(rows=rows).upsample(logits)
        denominators = band.sub_(band.amax(0)).exp_().sum(0)
        confidence[rows] = (255 / denominators).round_().byte().cpu().numpy()
    return confidence


def _predict_tiles(
    photo: np.ndarray, tile: int, predict_maps: Callable[[np.ndarray], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Stitches the maps that `predict_maps` returns for overlapping squares of `tile` pixels of `photo`.

    Each pixel takes its values from the tile with the nearest centre.
    """
    if tile < _MIN_TILE_SIZE:
        raise InputError(
            f"A tile of {tile} pixels is too small. Pass a tile size of at least {_MIN_TILE_SIZE}."
        )
    maps: list[np.ndarray] = []
    for (top, rows), (left, columns) in itertools.product(
        _plan_tiles(len(photo), tile), _plan_tiles(photo.shape[1], tile)
    ):
        tile_maps = predict_maps(photo[top : top + tile, left : left + tile])
        maps = maps or [np.empty(photo.shape[:2], tile_map.dtype) for tile_map in tile_maps]
        for photo_map, tile_map in zip(maps, tile_maps, strict=True):
            photo_map[top:, left:][rows, columns] = tile_map[rows, columns]
    return maps


def _plan_tiles(length: int, tile: int) -> list[tuple[int, slice]]:
    """Returns each tile's start offset, and the slice of the tile that is copied to the mask."""
    last_start = max(length - tile, 0)
    starts = (
        np.linspace(0, last_start, math.ceil(last_start / (0.75 * tile)) + 1).round().astype(int).tolist()
    )
    bounds = [0, *((first + second + tile) // 2 for first, second in itertools.pairwise(starts)), length]
    return [(start, slice(bounds[i] - start, bounds[i + 1] - start)) for i, start in enumerate(starts)]
