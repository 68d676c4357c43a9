"""Class-Agnostic Segmentation Network (Zhang et al., CVPR 2019)."""

import torch
from torch import Tensor, nn

from popseg_models.head import EncoderOutput, HeadInputSpec
from popseg_models.ops import matching
from popseg_models.ops.losses import Objective, Target, compute_one_way_cross_entropy
from popseg_models.ops.matching import Aspp, GeneralizedMatchingHead, SupportFeatures, build_conv_relu

_ITERATION_COUNT = 5
_MASK_DROPOUT = 0.7  # The probability of zeroing the previous prediction in training.


class CaNetHead(GeneralizedMatchingHead):
    def __init__(self, input_spec: HeadInputSpec, *, hidden: int | None, dropout: float) -> None:
        width = hidden or input_spec.default_hidden
        super().__init__(
            input_spec,
            width,
            build_conv_relu(matching.count_middle_channels(input_spec.channels), width, 3, 2, dropout),
        )
        self.merge = build_conv_relu(2 * width, width, 3, 2, dropout)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.ReLU(), build_conv_relu(channels, width, 3), nn.Conv2d(width, width, 3, padding=1)
            )
            for channels in (width + 2, width, width)
        )
        self.classifier = nn.Sequential(Aspp(width, dropout), nn.Conv2d(width, 2, 1))

    def embed_queries(self, queries: EncoderOutput) -> Tensor:
        return self.support_layer(matching.concatenate_middle_stages(queries))

    def encode_supports(self, supports: EncoderOutput, masks: Tensor) -> SupportFeatures:
        placeholder = matching.build_placeholder(len(masks))
        return SupportFeatures(
            matching.compute_support_vectors(self.support_layer, supports, masks), placeholder, placeholder
        )

    def refine_prediction(self, comparison: Tensor, previous: Tensor | None) -> Tensor:
        """Runs one step of the iterative optimization module, and returns logits [B, 2, h, w].

        `previous` holds the probabilities of the previous iteration, or is None in the first iteration.
        """
        previous = torch.zeros_like(comparison[:, :2]) if previous is None else previous.to(comparison.dtype)
        first_block, *other_blocks = self.blocks
        x = comparison + first_block(torch.cat([comparison, previous], dim=1))
        for block in other_blocks:
            x = x + block(x)
        return self.classifier(x)

    def _compute_dense_comparison(self, embedded: Tensor, support_features: SupportFeatures) -> Tensor:
        return self.merge(matching.concatenate_vectors(embedded, support_features.vectors.mean(1)))

    def compare_with_supports(
        self, queries: EncoderOutput, embedded: Tensor, support_features: SupportFeatures
    ) -> Tensor:
        comparison = self._compute_dense_comparison(embedded, support_features)
        logits = self.refine_prediction(comparison, None)
        for _ in range(_ITERATION_COUNT - 1):
            logits = self.refine_prediction(comparison, logits.softmax(1))
        return logits

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        """Refines this model's first-iteration prediction. The authors refine the previous epoch's."""
        queries, support_features = self.split_episode(encoded, target.labels, target.classes)
        comparison = self._compute_dense_comparison(self.embed_queries(queries), support_features)
        # Avoid `no_grad` here: autocast would cache weight copies that do not track gradients.
        previous = self.refine_prediction(comparison.detach(), None).detach().softmax(1)
        keep_mask = torch.rand(len(previous), 1, 1, 1, device=previous.device) >= _MASK_DROPOUT
        return {
            "cross_entropy": compute_one_way_cross_entropy(
                self.refine_prediction(comparison, previous * keep_mask), target, objective
            )
        }


build = CaNetHead
