"""Masked average pooling and cosine similarity to prototypes, computed in fp32."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_AREA = 1e-5  # The mean under an empty mask is zero.


def disable_autocast(values: Tensor) -> torch.autocast:
    return torch.autocast(values.device.type, enabled=False)


def downsample_labels(labels: Tensor, features: Tensor) -> Tensor:
    """Returns `labels` [B, H, W] sampled at the nearest pixel to each cell of `features`."""
    return F.interpolate(labels[:, None].float(), features.shape[-2:], mode="nearest-exact")[:, 0].long()


def build_class_masks(labels: Tensor, features: Tensor, class_count: int) -> Tensor:
    """Returns one-hot masks [B, class_count, h, w] of the label nearest to each cell of `features`."""
    channels = torch.arange(class_count, device=labels.device)[:, None, None]
    return (downsample_labels(labels, features)[:, None] == channels).float()


def compute_masked_sums(features: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns sums [B, K, C] and areas [B, K, 1] of `features` [B, C, h, w] under `masks` [B, K, h, w]."""
    with disable_autocast(features):
        weights = masks.float().flatten(2)
        return weights @ features.float().flatten(2).mT, weights.sum(2, keepdim=True)


def compute_means(sums: Tensor, areas: Tensor) -> Tensor:
    return sums / areas.clamp(min=_MIN_AREA)


def compute_masked_mean(features: Tensor, masks: Tensor) -> Tensor:
    return compute_means(*compute_masked_sums(features, masks))


def pooled_sums(pairs: Sequence[tuple[Tensor, Tensor]], class_count: int) -> tuple[Tensor, Tensor]:
    """Returns sums [class_count, C] and areas [class_count, 1] over all (features, labels) in `pairs`."""
    sums, areas = zip(
        *(
            compute_masked_sums(features, build_class_masks(labels, features, class_count))
            for features, labels in pairs
        ),
        strict=True,
    )
    return torch.cat(sums).sum(0), torch.cat(areas).sum(0)


def cosines(features: Tensor, prototypes: Tensor) -> Tensor:
    """Returns cosine similarities [B, K, h, w] to `prototypes`, shared [K, C] or per image [B, K, C]."""
    with disable_autocast(features):
        unit_features = F.normalize(features.float(), dim=1).flatten(2)
        return (F.normalize(prototypes.float(), dim=-1) @ unit_features).unflatten(2, features.shape[2:])


class ClassMeans(nn.Module):
    """The running mean feature of each class, over all cells passed to `add`."""

    sums: Tensor
    areas: Tensor

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(class_count, width))
        self.register_buffer("areas", torch.zeros(class_count, 1))

    def accumulate_features(self, features: Tensor, labels: Tensor) -> None:
        sums, areas = pooled_sums([(features, labels)], len(self.sums))
        self.sums += sums
        self.areas += areas

    def forward(self) -> Tensor:
        return compute_means(self.sums, self.areas)
