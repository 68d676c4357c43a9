"""Tests the defining formulas of PFENet against analytically derived values."""

from functools import partial

import torch

from popseg_models.head import EncoderOutput
from popseg_models.methods.pfenet import head as pfenet
from popseg_models.ops.losses import Objective
from tests.methods.support import (
    build_input_spec,
    build_target,
    check_generalized_matching_logits,
)


def test_pfenet_uses_the_four_scales_of_the_paper():
    head, maps = (
        pfenet.PfeNetHead(build_input_spec(), hidden=None, dropout=0, gain=1),
        torch.randn(2, 2, 60, 60),
    )
    sizes = []
    for auxiliary in head.auxiliaries:
        auxiliary.register_forward_hook(lambda layer, inputs, logits: sizes.append(logits.shape[-1]))
    head.losses(EncoderOutput(maps, [maps]), build_target([0, 1], [0, 1], classes=[1]), Objective())
    assert sizes == [60, 30, 15, 8]


def test_pfenet_logits_are_margins_with_zero_background():
    check_generalized_matching_logits(partial(pfenet.PfeNetHead, gain=1))
