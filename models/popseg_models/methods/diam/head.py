"""Distilled Information Maximization (Hajimiri et al., CVPR 2023): a classifier fitted to each query."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from popseg_models.head import EncoderOutput, Head, Supports
from popseg_models.methods.linear.head import LinearHead
from popseg_models.ops.cross_entropy import IGNORE
from popseg_models.ops.upsampling import Grid
from popseg_models.pooling import compute_means, disable_autocast, downsample_labels, pooled_sums

_SUPPORT_WEIGHT = 100
_PRIOR_UPDATE_STEP = 10
_EPSILON = 1e-10
_MAX_SUPPORT_LOGITS = {"cpu": 1e6, "cuda": 2e8}  # Summed over the queries of one chunk.


def compute_support_loss(p: Tensor, allowed_classes: Tensor, weights: Tensor) -> Tensor:
    """Returns CE_s [Q] from probabilities `p` [Q, K, N], for Q queries and N support cells.

    A cell's likelihood is the summed probability of the classes that `allowed_classes` [K, N] marks.
    """
    return -((p * allowed_classes).sum(1) + _EPSILON).log() @ weights


def compute_query_loss(
    p: Tensor, base_p: Tensor, prior: Tensor, weights: Tensor, distillation: float
) -> Tensor:
    """Returns H_q + KL(mean p || pi) + lambda KD, of shape [Q].

    pi is `prior`, and lambda is `distillation`. `weights` [Q, 1, N] sums to 1 over each query's cells.
    """

    def compute_divergence(p: Tensor, q: Tensor) -> Tensor:
        return p * ((p + _EPSILON).log() - (q + _EPSILON).log())

    base_count = base_p.shape[1]
    merged_p = torch.cat([p[:, :1] + p[:, base_count:].sum(1, keepdim=True), p[:, 1:base_count]], dim=1)
    entropy = -(weights * p * (p + _EPSILON).log()).sum((1, 2))
    distillation_loss = (weights * compute_divergence(merged_p, base_p)).sum((1, 2))
    return entropy + compute_divergence((weights * p).sum(2), prior).sum(1) + distillation * distillation_loss


class DiamHead(Head):
    """Fits a linear classifier to each query by `steps` steps of gradient descent at rate `lr`.

    `distillation` weights the KD term, and `length` is the initial norm of the novel classes' rows.
    """

    keeps_supports = True

    def __init__(
        self,
        base: LinearHead,
        novel_count: int,
        shot_count: int,
        *,
        steps: int,
        lr: float,
        distillation: float,
        length: float,
    ) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.novel_count, self.steps, self.lr, self.distillation = novel_count, steps, lr, distillation
        self.length = length
        self.background_weight = 0.01 if shot_count == 1 else 0.15

    def register(self, supports: Supports) -> None:
        base_count = len(self.base.weight)
        novel_means, cells, labels = [], [], []
        for channel, examples in enumerate(supports, start=base_count):
            pairs = [(encoded.features, target.labels) for encoded, target in examples]
            novel_means.append(compute_means(*pooled_sums(pairs, base_count + self.novel_count))[channel])
            for features, pixel_labels in pairs:
                cell_labels = downsample_labels(pixel_labels, features).flatten()
                cells.append(_append_bias_channel(features)[0][:, cell_labels != IGNORE])
                labels.append(cell_labels[cell_labels != IGNORE])
        base_rows = torch.cat([self.base.weight, self.base.bias[:, None]], dim=1)
        self.initial_rows = torch.cat(
            [base_rows, F.pad(self.length * F.normalize(torch.stack(novel_means), dim=1), (0, 1))]
        )
        self.support_cells, support_labels = torch.cat(cells, dim=1), torch.cat(labels)
        channels = torch.arange(len(self.initial_rows), device=support_labels.device)[:, None]
        is_base = support_labels < base_count
        self.allowed_classes = torch.where(is_base, channels < base_count, channels == support_labels).float()
        self.support_weights = torch.where(is_base, self.background_weight, 1) / len(support_labels)

    def compute_probabilities(self, features: Tensor, valid_mask: Tensor) -> Tensor:
        """Returns probabilities [Q, K, h, w] after fitting to the cells in `valid_mask` [Q, h, w].

        The loss is a sum over queries, so each query is optimized independently.
        """
        f, weights = _append_bias_channel(features), valid_mask.flatten(1)[:, None].float()
        weights /= weights.sum(2, keepdim=True)
        base_p = self.base.compute_class_scores(features).flatten(2).softmax(1)
        rows = self.initial_rows.repeat(len(f), 1, 1)
        for step in range(self.steps):
            with torch.enable_grad():
                p = (rows.requires_grad_() @ f).softmax(1)
                if step in (0, _PRIOR_UPDATE_STEP):
                    prior = (weights * p.detach()).sum(2)
                support_p = (rows.flatten(0, 1) @ self.support_cells).unflatten(0, rows.shape[:2]).softmax(1)
                support_loss = compute_support_loss(support_p, self.allowed_classes, self.support_weights)
                query_loss = compute_query_loss(p, base_p, prior, weights, self.distillation)
                loss = _SUPPORT_WEIGHT * support_loss + query_loss
                (gradient,) = torch.autograd.grad(loss.sum(), rows)
            rows = rows.detach() - self.lr * gradient
        return (rows @ f).softmax(1).unflatten(2, features.shape[2:])

    def predict(self, encoded: EncoderOutput, grids: Sequence[Grid], class_ids: Tensor) -> list[Tensor]:
        """Fits to all cells but padding. The authors also exclude void pixels, which requires labels."""
        valid_mask = torch.stack([grid.find_sampled_cells(encoded.features) for grid in grids])
        chunk_size = max(int(_MAX_SUPPORT_LOGITS[valid_mask.device.type]) // self.allowed_classes.numel(), 1)
        with disable_autocast(valid_mask):
            chunks = zip(encoded.features.split(chunk_size), valid_mask.split(chunk_size), strict=True)
            probabilities = torch.cat([self.compute_probabilities(*chunk) for chunk in chunks])
            return [grid.argmax(p, class_ids) for grid, p in zip(grids, probabilities, strict=True)]

    def class_vectors(self) -> Tensor:
        return F.normalize(self.initial_rows[:, :-1], dim=1)


def _append_bias_channel(features: Tensor) -> Tensor:
    """Returns `features` as [B, C + 1, h w], with a last channel of ones that multiplies the bias."""
    return F.pad(features.float().flatten(2), (0, 0, 0, 1), value=1)


adapt = DiamHead
