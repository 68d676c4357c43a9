"""Base and Meta learners (Lang et al., CVPR 2022), with one pass for each novel class."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.head import EncoderOutput, HeadInputSpec
from popseg_models.methods.linear.head import LinearHead
from popseg_models.ops import matching
from popseg_models.ops.losses import Objective, Target, compute_one_way_cross_entropy
from popseg_models.ops.matching import (
    Aspp,
    MatchingHead,
    ResidualBlock,
    SupportFeatures,
    build_binary_classifier,
    build_conv_relu,
)
from popseg_models.ops.upsampling import Grid
from popseg_models.pooling import disable_autocast

_NOVEL_THRESHOLD = 0.9


def compute_gram_matrices(maps: Tensor) -> Tensor:
    """Returns the cosines [B, C, C] between the channels of `maps`."""
    normalized = F.normalize(maps.flatten(2), dim=2)
    return (normalized @ normalized.mT).float()


def compute_scene_differences(query_grams: Tensor, support_grams: Tensor) -> Tensor:
    """Returns psi [B, shots] from `query_grams` [B, C, C] and `support_grams` [B or 1, shots, C, C]."""
    return (
        torch.stack(
            [(query_grams - shot_grams).norm(dim=(1, 2)) for shot_grams in support_grams.unbind(1)], 1
        )
        / query_grams.shape[1]
    )


class BamHead(MatchingHead):
    """Ensembles a meta learner with the frozen base learner `input_spec.parent`.

    `gain` scales the prior and the logits up, and the embeddings down. The weights could learn that factor,
    but not within a short schedule. At inference, `deference` times `gain` times the base learner's
    foreground probability is subtracted from each novel class's margin.
    """

    def __init__(
        self, input_spec: HeadInputSpec, *, hidden: int | None, dropout: float, gain: float, deference: float
    ) -> None:
        super().__init__(input_spec)
        assert isinstance(input_spec.parent, LinearHead)
        self.learner = input_spec.parent.requires_grad_(False)
        channels = matching.count_middle_channels(input_spec.channels)
        width, shot_count = hidden or input_spec.default_hidden, input_spec.shots
        self.query_layer = build_conv_relu(channels, width, dropout=dropout)
        self.support_layer = build_conv_relu(channels, width, dropout=dropout)
        self.shot_scorer = nn.Sequential(nn.Linear(shot_count, 2), nn.ReLU(), nn.Linear(2, shot_count))
        self.meta = nn.Sequential(
            build_conv_relu(2 * width + 1, width),
            Aspp(width, dropout=0),
            ResidualBlock(width),
            build_binary_classifier(width, dropout),
        )
        self.gain, self.deference = gain, deference
        self.adjustment = nn.Parameter(torch.tensor([1.0, 0.0]))
        self.merging = nn.Parameter(torch.tensor([1.0, 0.0]))

    def embed_queries(self, queries: EncoderOutput) -> Tensor:
        return self.query_layer(matching.concatenate_middle_stages(queries))

    def encode_supports(self, supports: EncoderOutput, masks: Tensor) -> SupportFeatures:
        vectors = matching.compute_support_vectors(self.support_layer, supports, masks)
        return SupportFeatures(
            vectors,
            matching.compute_masked_features(supports, masks),
            compute_gram_matrices(supports.maps[0]),
        )

    def _run_meta_learner(
        self, queries: EncoderOutput, embedded: Tensor, support_features: SupportFeatures
    ) -> tuple[Tensor, Tensor]:
        """Returns the meta learner's logits, and each query's weighted scene difference psi [B]."""
        query_grams = queries.get_or_compute("gram_matrices", lambda: compute_gram_matrices(queries.maps[0]))
        differences = compute_scene_differences(query_grams, support_features.gram_matrices)
        differences, order = differences.sort(dim=1)
        sorted_weights = self.shot_scorer(differences).float().softmax(1)
        weights = sorted_weights.gather(1, order.argsort(dim=1))
        vectors = (weights[..., None] * support_features.vectors).sum(1)
        shot_priors = matching.compute_prior_maps(queries, support_features.cells)
        prior = (weights[..., None, None] * shot_priors).sum(1, keepdim=True)
        inputs = matching.concatenate_vectors(embedded / self.gain, vectors / self.gain, self.gain * prior)
        return self.meta(inputs), (sorted_weights * differences).sum(1)

    def ensemble_predictions(
        self, meta_logits: Tensor, differences: Tensor, base_foreground: Tensor
    ) -> Tensor:
        """Returns logits `gain` (c m'_0 + d r, m'_1), where m' = a m + b psi and r is `base_foreground`."""
        (a, b), (c, d) = self.adjustment, self.merging
        with disable_autocast(meta_logits):
            adjusted = a * meta_logits.float().softmax(1) + b * differences[:, None, None, None]
            background, foreground = adjusted.unbind(1)
            return self.gain * torch.stack([c * background + d * base_foreground, foreground], dim=1)

    def _compute_base_probabilities(self, queries: EncoderOutput) -> Tensor:
        return queries.get_or_compute(
            "base_probabilities", lambda: self.learner.compute_class_scores(queries.features).softmax(1)
        )

    def compare_with_supports(
        self, queries: EncoderOutput, embedded: Tensor, support_features: SupportFeatures
    ) -> Tensor:
        return self.ensemble_predictions(
            *self._run_meta_learner(queries, embedded, support_features),
            1 - self._compute_base_probabilities(queries)[:, 0],
        )

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        queries, support_features = self.split_episode(encoded, target.labels, target.classes)
        meta_logits, differences = self._run_meta_learner(
            queries, self.embed_queries(queries), support_features
        )
        probabilities = self._compute_base_probabilities(queries)
        # The episode's class simulates a novel class, so it is excluded from the base learner's foreground.
        query_indices = torch.arange(len(probabilities), device=probabilities.device)
        base_foreground = 1 - probabilities[:, 0] - probabilities[query_indices, target.classes]
        return {
            "cross_entropy": compute_one_way_cross_entropy(
                self.ensemble_predictions(meta_logits, differences, base_foreground), target, objective
            ),
            "meta": compute_one_way_cross_entropy(meta_logits, target, objective),
        }

    def predict(self, encoded: EncoderOutput, grids: Sequence[Grid], class_ids: Tensor) -> list[Tensor]:
        """Predicts the most probable novel class above `_NOVEL_THRESHOLD`, or else the base class."""
        base_masks = self.learner.predict(encoded, grids, class_ids)
        if (margins := self.compute_one_way_margins(encoded)) is None:
            return base_masks
        base_foreground = 1 - self._compute_base_probabilities(encoded)[:, :1]
        margins = margins - self.deference * self.gain * base_foreground
        threshold = math.log(_NOVEL_THRESHOLD / (1 - _NOVEL_THRESHOLD))
        novel_logits = F.pad(margins, (0, 0, 0, 0, 1, 0), value=threshold)
        channel_indices = torch.arange(novel_logits.shape[1], device=class_ids.device)
        novel_masks = (
            grid.argmax(logits, channel_indices) for grid, logits in zip(grids, novel_logits, strict=True)
        )
        return [
            torch.where(novel_mask > 0, class_ids[self.base_classes - 1 + novel_mask], base_mask)
            for novel_mask, base_mask in zip(novel_masks, base_masks, strict=True)
        ]

    def class_vectors(self) -> Tensor:
        return F.pad(self.learner.class_vectors(), (0, 0, 0, len(self.class_supports)))


build = BamHead
