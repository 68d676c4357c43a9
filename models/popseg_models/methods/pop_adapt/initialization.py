"""The initial directions of the new prototypes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popseg_models.methods.pop.head import PopHead
from popseg_models.ops.cross_entropy import IGNORE
from popseg_models.pooling import compute_means, downsample_labels, pooled_sums

_RIDGE = 0.003  # As a fraction of the residual features' mean square.

type LabelledFeatures = Sequence[tuple[Tensor, Tensor]]
"""Decoder features [h, w, C] and labels [H, W] of each image, on the host."""


@torch.no_grad()
def initialize_prototypes(
    head: PopHead, supports: LabelledFeatures, replay: LabelledFeatures, *, has_background: bool
) -> None:
    """Points each new prototype along its class's mean feature, less the mean of all positions.

    POP's classifier has no bias, so f . u must be positive on a class, or the class may never be predicted.
    Without a background, base training leaves a large mean in the residual, which can reverse that sign.
    Such a model takes the ridge regression of each class's indicator on the residual instead.
    """
    prototypes = head.class_vectors()
    old_count = len(prototypes) - len(head.get_parameter(f"phases.{len(head.phases) - 1}.prototypes"))
    batches = [(features[None].permute(0, 3, 1, 2), labels[None]) for features, labels in supports]
    sums, areas = pooled_sums(batches, len(prototypes))
    means = compute_means(sums, areas)[old_count:]
    if has_background:
        directions = means - compute_means(sums.sum(0), areas.sum(0))
    else:
        old_prototypes, identity = prototypes[:old_count].cpu(), torch.eye(means.shape[1])
        to_residual = identity - torch.linalg.pinv(old_prototypes) @ old_prototypes
        moment = to_residual @ _compute_second_moment([*supports, *replay]) @ to_residual
        moment += _RIDGE * moment.diagonal().mean() * identity
        directions = torch.linalg.solve(moment, to_residual @ means.T).T
    head.initialize_prototypes(directions.to(prototypes.device))


def _compute_second_moment(images: LabelledFeatures) -> Tensor:
    """Returns [C, C]: the mean of f f^T over the positions that are not ignored."""
    total, position_count = torch.zeros(()), 0
    for features, labels in images:
        labelled = features[downsample_labels(labels[None], features.permute(2, 0, 1))[0] != IGNORE].float()
        total, position_count = total + labelled.T @ labelled, position_count + len(labelled)
    return total / max(position_count, 1)
