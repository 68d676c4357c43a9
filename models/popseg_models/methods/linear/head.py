"""A 1x1 classifier: learnable, or the fixed orthogonal prototypes of Chen et al."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.head import EncoderOutput, Head, HeadInputSpec, draw_orthonormal_rows
from popseg_models.ops import losses
from popseg_models.ops.distributed import BatchDropout
from popseg_models.ops.losses import Objective, Target

_INITIAL_STD = 0.01


class LinearHead(Head):
    """A linear classifier. With `fixed`, its rows are frozen, orthogonal, of norm `length` and unbiased."""

    def __init__(self, width: int, classes: int, *, fixed: bool, length: float, dropout: float) -> None:
        super().__init__()
        rows = (
            length * draw_orthonormal_rows(classes, width)
            if fixed
            else _INITIAL_STD * torch.randn(classes, width)
        )
        self.weight = nn.Parameter(rows, requires_grad=not fixed)
        self.bias = nn.Parameter(torch.zeros(classes), requires_grad=not fixed)
        self.dropout = BatchDropout(dropout, channels=True)

    def add_classes(self, novel_count: int) -> None:
        """Appends `novel_count` random rows for fine-tuning. The base rows remain trainable."""
        novel_rows = _INITIAL_STD * torch.randn(novel_count, self.weight.shape[1])
        self.weight = nn.Parameter(torch.cat([self.weight.detach(), novel_rows.to(self.weight.device)]))
        self.bias = nn.Parameter(F.pad(self.bias.detach(), (0, novel_count)))

    def class_vectors(self) -> Tensor:
        return F.normalize(self.weight, dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_class_scores(self.dropout(features))

    def compute_class_scores(self, features: Tensor) -> Tensor:
        """Returns logits [B, K, h, w] without dropout, even in training mode."""
        f = features.permute(0, 2, 3, 1)
        with torch.autocast(f.device.type, enabled=False):
            return F.linear(f.float(), self.weight, self.bias).permute(0, 3, 1, 2).contiguous()

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        """Returns the terms of Eq. 4 of the fixed-prototype paper, or of the fine-tuning baseline's loss."""
        features = encoded.features
        loss = losses.compute_cross_entropy(self(features), target.grid_labels, target.grid, objective)
        terms = {"cross_entropy": loss}
        if contrast := objective.contrast:
            term = losses.compute_class_mean_contrast(features, target.labels, self.weight, contrast)
            terms["contrast"] = contrast.weight * term
        if triplet := objective.triplet:
            terms["triplet"] = triplet.weight * losses.compute_triplet_loss(
                features, target.labels, len(self.weight), triplet
            )
        return terms


def build(input_spec: HeadInputSpec, *, fixed: bool, length: float, dropout: float) -> LinearHead:
    return LinearHead(input_spec.width, input_spec.base_classes, fixed=fixed, length=length, dropout=dropout)
