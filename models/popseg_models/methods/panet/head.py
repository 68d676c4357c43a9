"""Prototype Alignment Network (Wang et al., ICCV 2019), with prototypes for all classes at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popseg_models.head import EncoderOutput, Example, Head, HeadInputSpec, Supports
from popseg_models.ops import losses
from popseg_models.ops.cross_entropy import IGNORE
from popseg_models.ops.losses import Objective, Target
from popseg_models.ops.upsampling import Grid
from popseg_models.pooling import ClassMeans, compute_masked_mean, cosines

_LOGIT_SCALE = 20


def compute_prototype_pair(features: Tensor, binary_labels: Tensor, grid: Grid) -> Tensor:
    """Returns the means [B, 2, C] of the upsampled `features` where `binary_labels` is 0 and 1."""
    return compute_masked_mean(
        features, grid.project_onto_cells(torch.stack([binary_labels == 0, binary_labels == 1], 1), features)
    )


class PaNetHead(Head):
    needs_class_means = True
    novel: Tensor
    """The background and foreground prototypes [novel_count, 2, C] of each novel class's supports."""

    def __init__(self, input_spec: HeadInputSpec) -> None:
        super().__init__()
        self.means = ClassMeans(input_spec.base_classes, input_spec.width)
        self.register_buffer("novel", torch.zeros(0, 2, input_spec.width))

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        query_count, binary_labels, grid = len(target.classes), target.one_way_labels, target.grid
        queries, supports = encoded.features[:query_count], encoded.features[query_count:]
        prototypes = (
            compute_prototype_pair(supports, binary_labels[query_count:], grid)
            .unflatten(0, (-1, query_count))
            .mean(0)
        )
        logits = _LOGIT_SCALE * cosines(queries, prototypes)

        # Alignment: prototypes pooled under the query's predicted mask must segment the supports.
        shot_count, is_foreground = len(supports) // query_count, logits[:, 1] > logits[:, 0]
        query_prototypes = compute_masked_mean(
            queries, torch.stack([~is_foreground, is_foreground], dim=1)
        ).repeat(shot_count, 1, 1)
        alignment_labels = binary_labels[query_count:].where(
            is_foreground.flatten(1).any(1).repeat(shot_count)[:, None, None], IGNORE
        )
        return {
            "cross_entropy": losses.compute_cross_entropy(
                logits, binary_labels[:query_count], grid, objective
            ),
            "alignment": losses.compute_cross_entropy(
                _LOGIT_SCALE * cosines(supports, query_prototypes), alignment_labels, grid, objective
            ),
        }

    def accumulate_class_means(self, example: Example) -> None:
        self.means.accumulate_features(example.encoded.features, example.target.labels)

    def add_classes(self, novel_count: int) -> None:
        self.novel = self.novel.new_zeros(novel_count, *self.novel.shape[1:])

    def register(self, supports: Supports) -> None:
        for novel_index, examples in enumerate(supports):
            channel = len(self.means.sums) + novel_index
            shot_prototypes = [
                compute_prototype_pair(
                    encoded.features, losses.binarize_labels(target.labels, channel), target.grid
                )
                for encoded, target in examples
            ]
            self.novel[novel_index] = torch.cat(shot_prototypes).mean(0)

    def class_vectors(self) -> Tensor:
        return F.normalize(torch.cat([self.means(), self.novel[:, 1]]), dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return _LOGIT_SCALE * cosines(features, self.class_vectors())

    def compute_one_way_margins(self, encoded: EncoderOutput) -> Tensor | None:
        if not len(self.novel):
            return None
        return cosines(encoded.features, self.novel[:, 1]) - cosines(encoded.features, self.novel[:, 0])


build = PaNetHead
