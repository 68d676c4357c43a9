"""Tests the defining formulas of BCM against analytically derived values."""

import numpy as np
import pytest
import torch

from popseg_models.head import EncoderOutput
from popseg_models.methods.bcm import head as bcm
from popseg_models.ops.upsampling import Grid
from tests.methods.support import CLASS_IDS, build_example, build_feature_row, build_linear_head


@pytest.mark.parametrize("shot_count", [1, 10])
def test_bcm_reclassifies_only_the_base_class_mapped_to_a_novel_class(shot_count):
    torch.manual_seed(0)
    head = bcm.BcmHead(
        build_linear_head((1, 0, 0), (0, 1, 0)), novel_count=1, shot_count=shot_count, power=0.5, strengths=10
    )
    # The base model predicts class 1 on the novel cells. Only the third feature separates the two.
    support = build_example([(0, 4, 9), (0, 4, 0), (4, 0, 0)] * 6, [2, 1, 0] * 6)
    head.register([[support] * shot_count])
    assert head.owners.tolist() == [1]
    query = build_feature_row((0, 4, 9), (0, 4, 0), (5, 4, 99), (4, 0, 0))
    assert head.predict(EncoderOutput(query), [Grid((1, 4), True)], CLASS_IDS)[0].tolist() == [[2, 1, 0, 0]]


def test_bcm_balances_samples_and_doubles_the_binary_decision_function():
    y = np.array([-1] * 9 + [0] * 3 + [4] * 2)
    _, class_counts = np.unique(y[bcm.balance_samples(y, np.arange(len(y)))], return_counts=True)
    assert class_counts.tolist() == [3, 3, 2]
    # With x = -1 and +1 and C = 1, the weight solves w = 2 / (1 + e^w), which is 0.6748.
    (row,) = bcm.fit_classifier_rows(np.array([[-1.0], [1.0]]), np.array([-1, 3]), np.ones(1)).values()
    np.testing.assert_allclose(row, [2 * 0.6748, 0], atol=2e-3)
