"""POP-Mine: a novel update that mines additional examples from the background of base training images."""

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popseg_models.head import BaseImages, EncoderOutput, Head, Supports
from popseg_models.methods.pop_mine.logistic import SampleGroup, fit_logistic_regression
from popseg_models.methods.pop_mine.mining import (
    Embedding,
    FeaturePool,
    limit_map_size,
    sample_indices,
    sample_pool,
)
from popseg_models.methods.pop_mine.sharpening import compute_colour_affinities, sharpen_logits
from popseg_models.methods.pop_mine.spec import MineOptions
from popseg_models.pooling import disable_autocast

_MINING_ROUNDS = 3
_MAX_PROTOTYPE_STEP = 0.4  # The maximum interpolation weight from a prototype to its mined cells.
_MAX_MINED_WEIGHT = 0.5  # The maximum fraction of a class's weight that its mined cells get.
_MAX_NEGATIVE_LOG_ODDS = -3  # Background cells with higher novel log odds are not used as negatives.
_HALF_RELIABILITY_CELLS = 20  # The number of mined cells that has a reliability of 0.5.
_MAX_POOL_SAMPLES, _MAX_SUPPORT_SAMPLES, _MAX_CLASS_SAMPLES = 4000, 2000, 500
_SUPPORT_WEIGHT = 0.25  # The weight of the supports' non-novel cells. The pool has weight 1.
_LBFGS_ITERATIONS = 30
_ABSENT_CLASS_LOGIT = -100.0
_MAX_EMBEDDING_FIT_IMAGES = 200


class PopMineHead(Head):
    rows: Tensor
    """The weights [K, D + 1] of a logistic regression over all classes, with the bias last."""
    has_background: Tensor

    def __init__(self, base: Head, novel_count: int, shot_count: int, **options: Any) -> None:
        super().__init__()
        self.base, self.shot_count = base.requires_grad_(False), shot_count
        self.options = MineOptions(**options)
        self.base_count = len(vectors := base.class_vectors())
        self.embedding = Embedding(base.input_spec.channels[-1], self.options.temperature)
        self.register_buffer("rows", torch.zeros(self.base_count + novel_count, self.embedding.width + 1))
        self.register_buffer("has_background", torch.tensor(True))
        self.to(vectors.device)
        self._pool: FeaturePool | None = None

    def survey(self, images: BaseImages) -> None:
        image_count = min(self.options.images, images.count)

        def build_pool() -> tuple[Embedding, FeaturePool]:
            images.cache.clear()  # Pools are large, so only the most recent one stays in memory.
            with disable_autocast(self.rows):
                fit_image_count = min(image_count, _MAX_EMBEDDING_FIT_IMAGES)
                self.embedding.fit_projection(images.load_images(fit_image_count), fit_image_count)
                cells = self.embedding.embed_labelled_cells(images.load_images(image_count), self.base_count)
                return self.embedding, sample_pool(cells, image_count)

        cache_key = (PopMineHead, image_count, self.embedding.temperature)
        self.embedding, self._pool = images.get_or_compute(cache_key, build_pool)
        self.has_background.fill_(images.has_background)

    def register(self, supports: Supports) -> None:
        pool, self._pool = self._pool, None
        assert pool is not None, "survey must run before register"
        support_images = (
            (encoded.maps[-1], target.labels) for examples in supports for encoded, target in examples
        )
        embedded_supports = list(self.embedding.embed_labelled_cells(support_images, len(self.rows)))
        with disable_autocast(self.rows):
            cells, class_fractions = map(torch.cat, zip(*embedded_supports, strict=True))
            # Normalize by object area, so that supports have equal weight unless the object is tiny.
            novel_fractions = (fractions[:, self.base_count :] for _, fractions in embedded_supports)
            weights = torch.cat([fractions / (fractions.sum(0) + 10) for fractions in novel_fractions])
            mined = self._mine_with_prototypes(pool, cells, class_fractions, weights)
            is_ambiguous = mined.any(1)
            for refit_index in range(1 + self.options.refits):
                if refit_index:
                    log_odds = self._compute_log_odds(pool.background)
                    mined = self._select_maxima(log_odds, self.options.confidence)
                    is_ambiguous = (log_odds.amax(1) > _MAX_NEGATIVE_LOG_ODDS) | mined.any(1)
                groups = [
                    *self._sample_negatives(pool, is_ambiguous, cells, class_fractions),
                    *self._sample_positives(pool, mined, cells, class_fractions, weights),
                ]
                iterations = _LBFGS_ITERATIONS // (2 if refit_index else 1)
                fit_logistic_regression(self.rows, groups, self.options.decay, iterations)

    def _mine_with_prototypes(
        self, pool: FeaturePool, cells: Tensor, class_fractions: Tensor, weights: Tensor
    ) -> Tensor:
        """Returns a mask [N, novel_count] of the background cells near each iteratively refined prototype."""
        support_background = F.normalize(class_fractions[:, 0] @ cells, dim=0)
        support_means = F.normalize(weights.T @ cells)
        initial_prototypes = F.normalize(support_means - self.options.context * support_background)
        base_prototypes = F.normalize(pool.class_fractions[:, 1:].T @ pool.labelled)
        negative_cosines = pool.background @ torch.cat([base_prototypes, support_background[None]]).T
        threshold = negative_cosines.amax(1, keepdim=True).clamp(min=self.options.threshold)
        prototypes = initial_prototypes
        for _ in range(_MINING_ROUNDS):
            mined = self._select_maxima(pool.background @ prototypes.T, threshold)
            mined_means = F.normalize(mined.float().T @ pool.background)
            step = _MAX_PROTOTYPE_STEP * _compute_reliability(mined.sum(0))
            prototypes = F.normalize(initial_prototypes.lerp(mined_means, step[:, None]))
        return mined

    def _sample_negatives(
        self, pool: FeaturePool, is_ambiguous: Tensor, cells: Tensor, class_fractions: Tensor
    ) -> list[SampleGroup]:
        """Returns the negatives: background cells, base class cells and non-novel support cells.

        The background cells in `is_ambiguous` are excluded.
        """
        background = pool.background[(~is_ambiguous).nonzero()[:_MAX_POOL_SAMPLES, 0]]
        labelled_indices = sample_indices(len(pool.labelled), _MAX_POOL_SAMPLES)
        base_fractions = F.pad(pool.class_fractions[labelled_indices], (0, len(self.rows) - self.base_count))
        support_indices = (class_fractions[:, self.base_count :].sum(1) < 0.1).nonzero()[:, 0]
        support_indices = support_indices[sample_indices(len(support_indices), _MAX_SUPPORT_SAMPLES)]
        return [
            SampleGroup(background, self._build_one_hot(0, len(background)), pool.background_fraction),
            SampleGroup(pool.labelled[labelled_indices], base_fractions, 1 - pool.background_fraction),
            SampleGroup(cells[support_indices], class_fractions[support_indices], _SUPPORT_WEIGHT),
        ]

    def _sample_positives(
        self, pool: FeaturePool, mined: Tensor, cells: Tensor, class_fractions: Tensor, weights: Tensor
    ) -> list[SampleGroup]:
        """Returns two groups of positives per novel class: its support cells and its `mined` cells."""
        groups, prior = [], self.options.prior
        for novel_index, sampling_weights in enumerate(weights.T):
            if sampling_weights.any():  # A thin object may cover no cell.
                indices = torch.multinomial(sampling_weights, _MAX_CLASS_SAMPLES, replacement=True)
                mined_cells = pool.background[mined[:, novel_index].nonzero()[:_MAX_CLASS_SAMPLES, 0]]
                mined_labels = self._build_one_hot(self.base_count + novel_index, len(mined_cells))
                mined_weight = _MAX_MINED_WEIGHT * float(_compute_reliability(mined[:, novel_index].sum()))
                groups += [
                    SampleGroup(cells[indices], class_fractions[indices], prior * (1 - mined_weight)),
                    SampleGroup(mined_cells, mined_labels, prior * mined_weight),
                ]
        return groups

    def _select_maxima(self, scores: Tensor, threshold: Tensor | float) -> Tensor:
        """Returns a mask [N, novel_count] of the row maxima of `scores` that exceed `threshold`.

        If the dataset has no background class, every cell is novel and `threshold` is ignored.
        """
        return (scores == scores.amax(1, keepdim=True)) & ((scores > threshold) | ~self.has_background)

    def _build_one_hot(self, channel: int, sample_count: int) -> Tensor:
        return torch.eye(len(self.rows), device=self.rows.device)[channel].expand(sample_count, -1)

    def _compute_log_odds(self, cells: Tensor) -> Tensor:
        """Returns the log odds [..., novel_count] of each novel class against all base classes."""
        logits = F.linear(cells, self.rows[:, :-1], self.rows[:, -1])
        return logits[..., self.base_count :] - logits[..., : self.base_count].logsumexp(-1, keepdim=True)

    def compute_logits(self, encoded: EncoderOutput) -> Tensor:
        """Appends the novel log odds to the base log probabilities, preserving the base class ranking."""
        base_logits = self.base.compute_logits(encoded).log_softmax(1)
        size, align_corners = base_logits.shape[2:], self.base.input_spec.align_corners
        with disable_autocast(base_logits):
            margin = self.options.margin / math.sqrt(self.shot_count)
            log_odds = self._compute_diffused_log_odds(encoded) + margin
            log_odds = F.interpolate(log_odds, size, mode="bilinear", align_corners=align_corners)
            background = base_logits[:, :1].where(self.has_background, _ABSENT_CLASS_LOGIT)
            logits = torch.cat([background, base_logits[:, 1:], log_odds], dim=1)
            if not self.options.sharpening:
                return logits

            def compute_affinities() -> Tensor:
                assert encoded.pixels is not None, "sharpening requires encoded.pixels"
                return compute_colour_affinities(encoded.pixels()[:, :3], size)

            affinities = encoded.get_or_compute("colour_affinities", compute_affinities)
            return sharpen_logits(logits, affinities, self.options.sharpening, align_corners)

    def _compute_diffused_log_odds(self, encoded: EncoderOutput) -> Tensor:
        """Returns log odds [B, novel_count, h, w], diffused among similar cells of each image."""

        def embed_queries() -> tuple[Tensor, Tensor, torch.Size]:
            maps = limit_map_size(encoded.maps[-1])
            cells, affinities = self.embedding(maps)
            return cells, affinities, maps.shape[2:]

        cells, affinities, shape = encoded.get_or_compute(self._embedding_key, embed_queries)
        log_odds = self._compute_log_odds(cells).mT
        for _ in range(self.options.diffusion):
            log_odds = log_odds @ affinities.mT
        return log_odds.unflatten(2, shape)

    @cached_property
    def _embedding_key(self) -> tuple[float, bytes]:
        """A cache key that is equal for heads with identical embeddings."""
        return self.embedding.temperature, self.embedding.compute_digest()

    def class_vectors(self) -> Tensor:
        return F.normalize(self.rows[:, :-1])


def _compute_reliability(cell_count: Tensor) -> Tensor:
    return cell_count / (cell_count + _HALF_RELIABILITY_CELLS)


adapt = PopMineHead
