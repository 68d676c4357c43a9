"""Tests the formulas that several methods share against analytically derived values."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from popseg_models.head import EncoderOutput
from popseg_models.ops import losses, matching
from popseg_models.ops.losses import TripletParameters
from tests.methods.support import build_feature_row, build_target


def test_get_or_compute_computes_once_per_key_and_slices_start_with_an_empty_cache():
    encoded = EncoderOutput(torch.zeros(2, 1, 1, 1))
    assert encoded.get_or_compute("first", lambda: None) is None
    assert encoded.get_or_compute("first", lambda: pytest.fail("recomputed a cached value")) is None
    assert encoded.get_or_compute("second", lambda: 2) == 2
    assert encoded[:1].get_or_compute("second", lambda: 3) == 3


def test_triplet_loss_samples_anchor_and_positive_from_one_class_and_negative_from_another():
    # Class 0's cells are 3 apart, and both 2.5 from class 1's only cell. The ignored cell is not a negative.
    features = build_feature_row((0, 0), (1.5, 2), (3, 0), (0, 0))
    for seed in range(10):
        torch.manual_seed(seed)
        loss = losses.compute_triplet_loss(
            features, build_target([0, 1, 0, 255]).labels, 3, TripletParameters(1, margin=1, count=50)
        )
        assert loss.item() == pytest.approx(3 - 2.5 + 1, abs=1e-4)
    assert (
        losses.compute_triplet_loss(
            features, build_target([0, 0, 0, 0]).labels, 3, TripletParameters(1, 1, 50)
        )
        == 0
    )


def test_prior_is_the_maximum_cosine_with_masked_support_cells():
    support = build_feature_row((2, 0), (0, 5), (4, 3))
    cells = matching.compute_masked_features(EncoderOutput(support, [support]), tensor([[[[1.0, 0, 1]]]]))
    query = build_feature_row((7, 0), (0, 1), (3, 4))  # Best cosines 1, 0.6 and 0.96.
    assert_close(
        matching.compute_prior_maps(EncoderOutput(query, [query]), cells[:, None]).flatten(),
        tensor([1, 0, 0.9]),
    )


def test_last_stage_is_recomputed_from_the_masked_support():
    middle = build_feature_row((1, 0), (0, 1))
    encoded = EncoderOutput(middle, [middle, middle, middle], last_stage=lambda x: x + x.flip(3))
    assert matching.compute_masked_features(encoded, tensor([[[[1.0, 0]]]])).tolist() == [[[1, 0], [0, 0]]]
