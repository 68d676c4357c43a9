"""Tests the defining formulas of PANet against analytically derived values."""

import math

import pytest
import torch
from torch import tensor

from popseg_models.head import EncoderOutput
from popseg_models.methods.panet import head as panet
from popseg_models.ops.losses import Objective
from popseg_models.ops.upsampling import Grid
from tests.methods.support import (
    build_feature_row,
    build_input_spec,
    build_target,
)


def test_panet_computes_query_and_alignment_losses():
    query, support = build_feature_row((0, 1), (0.8, 0.6)), build_feature_row((0, 3), (2, 0))
    terms = panet.PaNetHead(build_input_spec()).losses(
        EncoderOutput(torch.cat([query, support])), build_target([7, 1], [0, 1], classes=[1]), Objective()
    )

    def compute_cross_entropy(margin):
        return math.log1p(math.exp(-20 * margin))

    assert terms["cross_entropy"].item() == pytest.approx(
        (compute_cross_entropy(1) + compute_cross_entropy(0.8 - 0.6)) / 2, rel=1e-4
    )
    assert terms["alignment"].item() == pytest.approx(
        (compute_cross_entropy(1 - 0.6) + compute_cross_entropy(0.8)) / 2, rel=1e-2
    )


def test_panet_skips_alignment_without_foreground_and_pools_upsampled_features():
    encoded = EncoderOutput(torch.cat([build_feature_row((0, 1), (0, 1)), build_feature_row((0, 3), (2, 0))]))
    target = build_target([0, 1], [0, 1], classes=[1])
    assert panet.PaNetHead(build_input_spec()).losses(encoded, target, Objective())["alignment"] == 0
    # Two cells upsampled to three pixels are 0, 2 and 4.
    means = panet.compute_prototype_pair(
        build_feature_row((0,), (4,)), tensor([[[0, 1, 1]]]), Grid((1, 3), True)
    )
    assert means.flatten().tolist() == [0, 3]
