"""Tests the defining formulas of CANet against analytically derived values."""

import math

import pytest
import torch
from torch import tensor

from popseg_models.methods.canet import head as canet
from popseg_models.ops import matching
from tests.methods.support import (
    build_feature_row,
    build_input_spec,
    check_generalized_matching_logits,
)


def test_canet_feeds_each_prediction_to_the_next_of_five_iterations():
    head, previous_probabilities = canet.CaNetHead(build_input_spec(), hidden=None, dropout=0), []

    def record_refinement(comparison, previous):
        previous_probabilities.append(None if previous is None else previous[0, 1].item())
        return tensor([0, math.log(len(previous_probabilities))]).view(1, 2, 1, 1)

    head.refine_prediction = record_refinement
    head.compare_with_supports(
        None, build_feature_row((1, 1)), matching.SupportFeatures(torch.ones(1, 1, 2), None, None)
    )
    assert previous_probabilities == [None, *map(pytest.approx, (1 / 2, 2 / 3, 3 / 4, 4 / 5))]


def test_canet_logits_are_margins_with_zero_background():
    check_generalized_matching_logits(canet.CaNetHead)
