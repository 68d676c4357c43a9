"""Tests the defining formulas of BAM against analytically derived values."""

import math

import torch
from torch import tensor
from torch.testing import assert_close

from popseg_models.head import EncoderOutput
from popseg_models.methods.bam import head as bam
from popseg_models.ops.upsampling import Grid
from tests.methods.support import (
    CLASS_IDS,
    build_feature_row,
    build_input_spec,
    build_linear_head,
)


def build_bam_head():
    input_spec = build_input_spec(parent=build_linear_head((1, 0), (0, 1)))
    return bam.BamHead(input_spec, hidden=None, dropout=0, gain=1, deference=0)


def test_bam_adjusts_predictions_by_the_scene_difference():
    orthogonal_grams, parallel_grams = (
        bam.compute_gram_matrices(maps)
        for maps in (build_feature_row((1, 0), (0, 2)), build_feature_row((1, 3), (2, 6)))
    )
    assert_close(
        bam.compute_scene_differences(
            orthogonal_grams, torch.stack([parallel_grams, orthogonal_grams], dim=1)
        ),
        tensor([[2**0.5 / 2, 0]]),
    )

    head = build_bam_head()
    head.adjustment.data, head.merging.data = tensor([2.0, 10]), tensor([3.0, 5])
    # m = (0.25, 0.75), psi = 0.1, m' = (1.5, 2.5), r = 0.2.
    merged = head.ensemble_predictions(build_feature_row((0, math.log(3))), tensor([0.1]), tensor([[[0.2]]]))
    assert_close(merged.flatten(), tensor([3 * 1.5 + 5 * 0.2, 2.5]))


def test_bam_overrides_the_base_learner_only_above_the_novel_threshold():
    head = build_bam_head()
    head.compute_one_way_margins = lambda encoded: build_feature_row(
        (0.89, 0.5), (0.2, 0.89), (0.91, 0.3), (0.92, 0.95)
    ).logit()
    (mask,) = head.predict(
        EncoderOutput(build_feature_row((1, 0), (0, 1), (0, 1), (0, 1))), [Grid((1, 4), True)], CLASS_IDS
    )
    assert mask.tolist() == [[0, 1, 2, 3]]
