"""Unoptimized implementations of the papers' equations: the test reference and the benchmark baseline.

The functions use popseg's modules only for their weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = 255


def classify(g: Any, x: Tensor) -> Tensor:
    """Applies classifier `g` to `x` [B, K, C, h, w] as 1x1 convolutions, and returns [B, K, h, w]."""
    hidden = x.flatten(0, 1)
    for layer in (g.first, g.second):
        hidden = F.conv2d(hidden, layer.weight[..., None, None]).relu_()
    return F.conv2d(hidden, g.last.weight[..., None, None]).view(*x.shape[:2], *x.shape[3:])


def project_features(f: Tensor, prototypes: Tensor) -> Tensor:
    """Returns (f . u_i) u_i of POP's Eq. 2 for every class and pixel, as [B, K, C, h, w]."""
    with torch.autocast(f.device.type, enabled=False):
        u = F.normalize(prototypes, dim=1)
        return ((u @ f.float().flatten(2))[:, :, None] * u[..., None]).unflatten(3, f.shape[2:])


def compute_pop_logits(head: Any, f: Tensor) -> Tensor:
    """Returns the logits of Eq. 2, with Eq. 5 or 7 for the background."""
    newest = head.phases[-1]
    projections = [project_features(f, phase.prototypes) for phase in head.phases]
    if newest.background is None:
        background = (f - sum(part.sum(1) for part in projections))[:, None]
    else:
        background = project_features(f, newest.background)
    classes = [classify(phase.classifier, part) for phase, part in zip(head.phases, projections, strict=True)]
    return torch.cat([classify(newest.classifier, background), *classes], dim=1).float()


def compute_orthogonality_loss(head: Any) -> Tensor:
    """Returns the loss of Eq. 3 over the pairs that include a prototype of the newest phase."""
    newest = head.phases[-1]
    new = [newest.prototypes] if newest.background is None else [newest.background, newest.prototypes]
    u = F.normalize(torch.cat([*new, *(phase.prototypes for phase in head.phases[:-1])]), dim=1)
    cosines = u[: sum(map(len, new))] @ u.T
    return cosines[torch.ones_like(cosines, dtype=torch.bool).triu(diagonal=1)].abs().mean()


def upsample_logits(logits: Tensor, size: Sequence[int], align_corners: bool = True) -> Tensor:
    return F.interpolate(logits, tuple(size), mode="bilinear", align_corners=align_corners)


def compute_cross_entropy(logits: Tensor, labels: Tensor, align_corners: bool = True) -> Tensor:
    return F.cross_entropy(
        upsample_logits(logits, labels.shape[1:], align_corners), labels, ignore_index=IGNORE
    )


def relabel_background(
    logits: Tensor, labels: Tensor, first_novel_channel: int, align_corners: bool = True
) -> Tensor:
    """Relabels background pixels with the argmax over background and novel classes (Section 3.4)."""
    channels = torch.tensor([0, *range(first_novel_channel, logits.shape[1])], device=logits.device)
    best = upsample_logits(logits[:, channels], labels.shape[1:], align_corners).argmax(1)
    return torch.where(labels == 0, channels[best], labels)


def run_pyramid_decoder(decoder: Any, x: Tensor) -> Tensor:
    """Runs the PSPNet decoder: pooling, projection, upsampling, concatenation and convolution."""
    priors = [
        upsample_logits(block(F.adaptive_avg_pool2d(x, bins)), x.shape[2:], align_corners=False)
        for bins, block in zip((1, 2, 3, 6), decoder.bins, strict=True)
    ]
    return decoder.projection(decoder.norm(decoder.fuse(torch.cat([*priors, x], dim=1))).relu_())
