"""Tests the defining formulas of CAPL against analytically derived values."""

import math

import numpy as np
import torch
from torch import nn, tensor
from torch.testing import assert_close

from popseg_models.methods.capl import head as capl
from tests.methods.support import (
    build_example,
    build_feature_row,
    build_input_spec,
)


def test_capl_query_enrichment_is_weighted_by_cosine_similarity():
    # Both cells are at cos 0.6 to the first prototype, so q = (3, 0) and w = 1. The second gives w = 0.
    f = build_feature_row((3, 4), (3, -4))
    assert_close(capl.enrich_with_query(f, tensor([[2.0, 0], [-2, 0]])), tensor([[[3.0, 0], [-2, 0]]]))
    # One cell: q = (3, 4), w = 0.6, D = 0.6 (3, 4) + 0.4 (2, 0).
    assert_close(
        capl.enrich_with_query(build_feature_row((3, 4)), tensor([[2.0, 0]])), tensor([[[2.6, 2.4]]])
    )
    # Cosines of 1 and 0.8 weight the cells e^10 : e^8.
    first_weight = 1 / (1 + math.exp(-2))
    q = np.array([first_weight + 4 * (1 - first_weight), 3 * (1 - first_weight)])
    w = q[0] / np.linalg.norm(q)
    expected = w * q + (1 - w) * np.array([1, 0])
    np.testing.assert_allclose(
        capl.enrich_with_query(build_feature_row((1, 0), (4, 3)), tensor([[1.0, 0]]))[0, 0], expected, 1e-5
    )


@torch.no_grad()
def test_capl_registers_novel_means_and_gates_the_base_context():
    head = capl.CaplHead(build_input_spec(), dropout=0, auxiliary=0)
    head.embed, head.prototypes.data = nn.Identity(), tensor([[2.0, 0], [0, -5], [9, 9]])
    head.gate[2].weight.zero_()
    head.gate[2].bias.fill_(math.log(3))  # g = 0.75
    head.add_classes(1)
    head.register(
        [
            [
                build_example([(0, 2), (6, 0), (6, 0)], [0, 2, 2]),
                build_example([(0, 4), (-3, 12), (7, 7)], [0, 2, 255]),
            ]
        ]
    )
    # The background is 0.75 (1, 0) + 0.25 (0, 1). Class 1 is in no support. The novel mean is (3, 4).
    assert_close(head.class_vectors(), tensor([[3 / 10**0.5, 1 / 10**0.5], [0, -1], [0.6, 0.8]]))


def test_capl_draws_half_of_the_present_classes_as_fake_novel():
    is_present = tensor([True, False, True, True, True, True])
    drawn = torch.stack([capl.draw_fake_novel_classes(is_present) for _ in range(60)])
    assert drawn.sum(1).unique().tolist() == [2]
    assert drawn.any(0).tolist() == is_present.tolist()
