"""Assigns a pixel to a novel class if its feature has a high cosine to the mean of that class's supports."""

import torch
import torch.nn.functional as F

from popseg_models.head import Head, Supports
from popseg_models.pooling import cosines, pooled_sums

_MIN_COSINE = 0.9


class NearestMean(Head):
    means: torch.Tensor

    def __init__(self, base: Head, novel_count: int, shot_count: int) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.base_count, width = base.class_vectors().shape
        self.register_buffer("means", base.class_vectors().new_zeros(novel_count, width))

    def register(self, supports: Supports) -> None:
        for index, examples in enumerate(supports):
            pairs = [(encoded.features, target.labels) for encoded, target in examples]
            sums, _ = pooled_sums(pairs, self.base_count + len(self.means))
            self.means[index] = F.normalize(sums[self.base_count + index], dim=0)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        base = self.base(features)
        return torch.cat(
            [base - base.amax(1, keepdim=True), cosines(features, self.means) - _MIN_COSINE], dim=1
        )

    def class_vectors(self) -> torch.Tensor:
        return torch.cat([self.base.class_vectors(), self.means])


adapt = NearestMean
