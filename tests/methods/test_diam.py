"""Tests the defining formulas of DIaM against analytically derived values."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.testing import assert_close

from popseg_models.methods.diam import head as diam
from tests.methods.support import (
    build_example,
    build_linear_head,
)


def test_diam_support_and_query_losses_match_the_equations():
    p = tensor([[[0.5, 0.1], [0.25, 0.1], [0.25, 0.8]]])  # Background, base and novel, on two cells.
    allowed_classes = tensor([[1.0, 0], [1, 0], [0, 1]])
    expected = -(0.01 * math.log(0.75) + math.log(0.8)) / 2
    assert diam.compute_support_loss(p, allowed_classes, tensor([0.01, 1]) / 2).item() == pytest.approx(
        expected
    )

    entropy = 1.5 * math.log(2)
    prior_divergence = 0.5 * math.log(0.5 / 0.25) + 0.25 * math.log(0.25 / 0.5)
    base_divergence = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    loss = diam.compute_query_loss(
        p, torch.full((1, 2, 2), 0.5), tensor([[0.25, 0.25, 0.5]]), tensor([[[1.0, 0]]]), 100
    )
    assert loss.item() == pytest.approx(entropy + prior_divergence + 100 * base_divergence, rel=1e-5)


def test_diam_initializes_from_support_means_and_fits_queries_independently():
    torch.manual_seed(0)
    head = diam.DiamHead(
        build_linear_head((1, 0), (0, 1)),
        novel_count=1,
        shot_count=1,
        steps=15,
        lr=0.01,
        distillation=100,
        length=1,
    )
    head.register([[build_example([(3, 4), (1, 0), (0, 1), (8, 8)], [2, 0, 1, 255])]])
    assert_close(head.initial_rows, tensor([[1, 0, 0], [0, 1, 0], [0.6, 0.8, 0]]))
    assert_close(head.support_weights, tensor([1, 0.01, 0.01]) / 3)
    queries, valid_mask = torch.rand(3, 2, 2, 4), torch.ones(3, 2, 4, dtype=torch.bool)
    batched = head.compute_probabilities(queries, valid_mask)
    assert_close(batched[1:2], head.compute_probabilities(queries[1:2], valid_mask[1:2]))
    assert (batched - F.conv2d(queries, head.initial_rows[:, :2, None, None]).softmax(1)).abs().max() > 0.05
