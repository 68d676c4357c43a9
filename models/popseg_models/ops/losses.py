"""The terms of the methods' objectives."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from popseg_models.ops.cross_entropy import IGNORE, sum_cross_entropy
from popseg_models.ops.distributed import sum_over_workers
from popseg_models.ops.upsampling import Grid
from popseg_models.pooling import downsample_labels, pooled_sums


class Target(NamedTuple):
    """The labels of a batch, as indices of logit channels."""

    labels: Tensor
    """The labels [B, H, W] of the whole canvas."""
    grid: Grid
    """The pixels that the cross-entropy reads."""
    classes: Tensor = torch.empty(0)
    """The target channel of each episode. The batch holds the queries first, then the supports by shot."""

    @property
    def grid_labels(self) -> Tensor:
        labels = self.labels[:, self.grid.rows][:, :, self.grid.columns]
        return (
            labels if self.grid.outside_mask is None else labels.masked_fill(self.grid.outside_mask, IGNORE)
        )

    @property
    def one_way_labels(self) -> Tensor:
        return binarize_labels(
            self.grid_labels, self.classes.repeat(len(self.labels) // len(self.classes))[:, None, None]
        )


def binarize_labels(labels: Tensor, channel: Tensor | int) -> Tensor:
    """Returns 1 where `labels` equals `channel`, `IGNORE` where it is ignored, and 0 elsewhere."""
    return labels.where(labels == IGNORE, labels == channel)


@dataclass(frozen=True)
class ContrastParameters:
    """Settings of the class-mean regulariser."""

    weight: float | Tensor
    tau: float | Tensor
    normalize: bool = True
    anchor: Literal["means", "prototypes"] = "means"
    reduction: Literal["mean", "sum"] = "mean"


@dataclass(frozen=True)
class TripletParameters:
    weight: float | Tensor
    margin: float
    count: int
    """The maximum number of triplets per class."""


@dataclass(frozen=True)
class Objective:
    orthogonality: float | Tensor = 0.0
    contrast: ContrastParameters | None = None
    triplet: TripletParameters | None = None
    relabel: bool = False
    """Whether the second half of each batch holds base images, whose background the head relabels."""
    average_over: Literal["labelled", "all"] = "labelled"

    @property
    def has_orthogonality(self) -> bool:
        """Whether the weight is nonzero. It is never a zero tensor, to avoid a device synchronisation."""
        return isinstance(self.orthogonality, Tensor) or self.orthogonality != 0

    def move_to_device(self, device: torch.device) -> Objective:
        """Returns a copy with λ and τ as tensors, so that one compiled step serves all of their values."""

        def convert_to_tensor(value: float | Tensor) -> Tensor:
            return torch.as_tensor(value, dtype=torch.float32, device=device)

        contrast, triplet = self.contrast, self.triplet
        return replace(
            self,
            orthogonality=convert_to_tensor(self.orthogonality) if self.has_orthogonality else 0.0,
            contrast=contrast
            and replace(
                contrast, weight=convert_to_tensor(contrast.weight), tau=convert_to_tensor(contrast.tau)
            ),
            triplet=triplet and replace(triplet, weight=convert_to_tensor(triplet.weight)),
        )


def compute_cross_entropy(logits: Tensor, labels: Tensor, grid: Grid, objective: Objective) -> Tensor:
    """Returns the mean loss of `logits` [B, K, h, w] over the pixels of `grid` on all workers."""
    total = sum_cross_entropy(logits, labels, grid)
    is_counted = labels != IGNORE if objective.average_over == "labelled" else torch.ones_like(labels)
    if objective.average_over == "all" and grid.outside_mask is not None:
        is_counted = is_counted.masked_fill(grid.outside_mask, 0)
    total, pixel_count = sum_over_workers(torch.stack([total, is_counted.count_nonzero()]))
    return total / pixel_count.detach().clamp(min=1)


def compute_one_way_cross_entropy(logits: Tensor, target: Target, objective: Objective) -> Tensor:
    """Returns the mean loss of the episodes' queries, from their `logits` [episodes, 2, h, w]."""
    return compute_cross_entropy(logits, target.one_way_labels[: len(logits)], target.grid, objective)


def compute_triplet_loss(
    features: Tensor, labels: Tensor, class_count: int, parameters: TripletParameters
) -> Tensor:
    """Returns the mean of max(0, |a - p| - |a - n| + margin) over random triplets of cells.

    The cells a and p belong to one class, and n to another.
    """
    sorted_labels, cell_indices = downsample_labels(labels, features).flatten().sort(stable=True)
    # Each class is a contiguous range of `cell_indices`, and the ignored cells come last.
    bounds = torch.searchsorted(sorted_labels, torch.arange(class_count + 1, device=labels.device))[:, None]
    start, cell_count, other_count = bounds[:-1], bounds.diff(dim=0), bounds[-1] - bounds.diff(dim=0)
    random_values = torch.rand(3, class_count, parameters.count, device=labels.device)
    anchor, negative = (random_values[0] * cell_count).long(), (random_values[1] * other_count).long()
    positive = (anchor + 1 + (random_values[2] * (cell_count - 1)).long()) % cell_count.clamp(min=1)
    sorted_indices = torch.stack(
        [start + anchor, start + positive, negative + cell_count * (negative >= start)]
    )
    sampled_cells = cell_indices[sorted_indices.clamp(max=len(cell_indices) - 1).flatten()]
    a, p, n = features.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, sampled_cells).float().chunk(3)
    losses = F.triplet_margin_loss(a, p, n, parameters.margin, reduction="none").view(class_count, -1)
    is_counted = (
        (torch.arange(parameters.count, device=labels.device) < cell_count)
        & (cell_count > 1)
        & (other_count > 0)
    )
    return (losses * is_counted).sum() / is_counted.sum().clamp(min=1)


def compute_orthogonality_loss(new: Tensor, old: Tensor) -> Tensor:
    """Returns POP's Eq. 3: the mean absolute cosine of unit prototype pairs that include a new one."""
    cosines = new @ torch.cat([new, old]).T
    pair_count = len(new) * (len(new) - 1) // 2 + len(new) * len(old)
    return cosines.triu(diagonal=1).abs().sum() / max(pair_count, 1)


def compute_class_mean_contrast(
    features: Tensor, labels: Tensor, prototypes: Tensor, contrast: ContrastParameters, first_class: int = 0
) -> Tensor:
    """Returns Eq. 2 and 3 of the fixed-prototype paper, reading Eq. 3 (constant as printed) as InfoNCE.

    For each class i in the batch: -log softmax_j(v_i . s_j / tau) at j = i, where v_i is the class's mean
    feature over all workers and s_j is the prototype of class `first_class` + j.
    """
    with torch.autocast(features.device.type, enabled=False):
        sums = pooled_sums([(features, labels)], first_class + len(prototypes))
        totals = sum_over_workers(torch.cat(sums, dim=1)[first_class:])
        counts = totals[:, -1].detach()
        present = counts > 0
        v, s = totals[:, :-1] / counts.clamp(min=1)[:, None], prototypes
        if contrast.normalize:
            v, s = F.normalize(v, dim=1), F.normalize(s, dim=1)
        similarity = v @ s.T / contrast.tau
        if contrast.anchor == "prototypes":  # Each s_i against the means of the classes present.
            similarity = similarity.T.masked_fill(~present, torch.finfo(similarity.dtype).min)
        loss = torch.where(present, -similarity.log_softmax(dim=1).diagonal(), 0).sum()
        return loss / present.sum().clamp(min=1) if contrast.reduction == "mean" else loss
