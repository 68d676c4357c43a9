"""Logistic regression on unit vectors, with soft labels and weighted groups of samples."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_FEATURE_SCALE, _BIAS_SCALE = 10, 3  # Preconditioning factors, which do not change the optimum.


class SampleGroup(NamedTuple):
    """Training samples that divide `weight` equally among themselves."""

    cells: Tensor
    """The feature vectors [N, D]."""
    class_fractions: Tensor
    """The soft labels [N, K]."""
    weight: float


def fit_logistic_regression(rows: Tensor, groups: list[SampleGroup], decay: float, iterations: int) -> None:
    """Optimizes `rows` [K, D + 1], with the bias last, in place by at most `iterations` steps of L-BFGS.

    The objective is the weighted mean cross-entropy over `groups`, plus `decay` |weights|² / 2.
    """
    groups = [group for group in groups if len(group.cells)]
    x = F.pad(torch.cat([group.cells for group in groups]) * _FEATURE_SCALE, (0, 1), value=_BIAS_SCALE)
    targets = torch.cat(
        [group.class_fractions * (group.weight / len(group.cells)) for group in groups]
    ).T.contiguous()
    targets /= targets.sum()
    sample_weights, scales = targets.sum(0), x.new_tensor([*[_FEATURE_SCALE] * (x.shape[1] - 1), _BIAS_SCALE])
    penalty, w = F.pad(decay * scales[:-1] ** 2, (0, 1)), rows / scales

    def compute_loss() -> Tensor:
        log_p = (w @ x.T).log_softmax(0)
        w.grad = log_p.exp().mul_(sample_weights).sub_(targets) @ x + penalty * w
        return (penalty * w**2).sum() / 2 - (log_p * targets).sum()

    torch.optim.LBFGS([w], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe").step(
        compute_loss
    )
    rows.copy_(w * scales)
