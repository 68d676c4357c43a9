"""Prior Guided Feature Enrichment Network (Tian et al., TPAMI 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.head import EncoderOutput, HeadInputSpec
from popseg_models.ops import matching
from popseg_models.ops.losses import Objective, Target, compute_one_way_cross_entropy
from popseg_models.ops.matching import (
    GeneralizedMatchingHead,
    ResidualBlock,
    SupportFeatures,
    build_binary_classifier,
    build_conv_relu,
)

_SCALE_COUNT = 4  # Each scale halves the resolution: 60, 30, 15 and 8 cells at the paper's input size.


class PfeNetHead(GeneralizedMatchingHead):
    """`gain` scales the prior. The weights could learn that factor, but not within a short schedule."""

    def __init__(self, input_spec: HeadInputSpec, *, hidden: int | None, dropout: float, gain: float) -> None:
        channels, width = (
            matching.count_middle_channels(input_spec.channels),
            hidden or input_spec.default_hidden,
        )
        super().__init__(input_spec, width, build_conv_relu(channels, width, dropout=dropout))
        self.gain = gain
        self.query_layer = build_conv_relu(channels, width, dropout=dropout)
        self.merges = nn.ModuleList(build_conv_relu(2 * width + 1, width) for _ in range(_SCALE_COUNT))
        self.from_finer = nn.ModuleList(build_conv_relu(2 * width, width) for _ in range(_SCALE_COUNT - 1))
        self.refinements = nn.ModuleList(ResidualBlock(width) for _ in range(_SCALE_COUNT))
        self.auxiliaries = nn.ModuleList(build_binary_classifier(width, dropout) for _ in range(_SCALE_COUNT))
        self.classifier = nn.Sequential(
            build_conv_relu(_SCALE_COUNT * width, width),
            ResidualBlock(width),
            build_binary_classifier(width, dropout),
        )

    def embed_queries(self, queries: EncoderOutput) -> Tensor:
        return self.query_layer(matching.concatenate_middle_stages(queries))

    def encode_supports(self, supports: EncoderOutput, masks: Tensor) -> SupportFeatures:
        vectors = matching.compute_support_vectors(self.support_layer, supports, masks)
        return SupportFeatures(
            vectors, matching.compute_masked_features(supports, masks), matching.build_placeholder(len(masks))
        )

    def _enrich_features(
        self, queries: EncoderOutput, embedded: Tensor, support_features: SupportFeatures
    ) -> list[Tensor]:
        """Returns the feature enrichment module's output at each scale, from fine to coarse."""
        prior = self.gain * matching.compute_prior_maps(queries, support_features.cells).mean(1, keepdim=True)
        pyramid: list[Tensor] = []
        for scale_index in range(_SCALE_COUNT):
            h, w = (math.ceil(size / 2**scale_index) for size in embedded.shape[2:])
            pooled = F.adaptive_avg_pool2d(embedded, (h, w))
            x = self.merges[scale_index](
                matching.concatenate_vectors(
                    pooled, support_features.vectors.mean(1), _resize_like(prior, pooled)
                )
            )
            if pyramid:
                x = x + self.from_finer[scale_index - 1](torch.cat([x, _resize_like(pyramid[-1], x)], dim=1))
            pyramid.append(self.refinements[scale_index](x))
        return pyramid

    def _classify_pyramid(self, pyramid: list[Tensor]) -> Tensor:
        return self.classifier(torch.cat([_resize_like(x, pyramid[0]) for x in pyramid], dim=1))

    def compare_with_supports(
        self, queries: EncoderOutput, embedded: Tensor, support_features: SupportFeatures
    ) -> Tensor:
        return self._classify_pyramid(self._enrich_features(queries, embedded, support_features))

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        queries, support_features = self.split_episode(encoded, target.labels, target.classes)
        pyramid = self._enrich_features(queries, self.embed_queries(queries), support_features)
        auxiliary_losses = [
            compute_one_way_cross_entropy(classifier(x), target, objective)
            for classifier, x in zip(self.auxiliaries, pyramid, strict=True)
        ]
        return {
            "cross_entropy": compute_one_way_cross_entropy(
                self._classify_pyramid(pyramid), target, objective
            ),
            "auxiliary": torch.stack(auxiliary_losses).mean(),
        }


def _resize_like(maps: Tensor, template: Tensor) -> Tensor:
    return F.interpolate(maps, template.shape[2:], mode="bilinear", align_corners=True)


build = PfeNetHead
