"""Compares the optimised implementations with stored outputs of POP's released code."""

import numpy as np
import pytest
import torch

from popseg_models.encoders.decoders import PyramidDecoder
from popseg_models.head import EncoderOutput
from popseg_models.methods.pop.head import PopHead, relabel_background
from popseg_models.ops.losses import Objective, Target
from popseg_models.ops.upsampling import Grid

GRID = Grid((33, 25), align_corners=True)
NOVEL_LABELS = ["novel/support_labels", "novel/base_labels"]


@pytest.fixture
def oracle(shared):
    return {name: torch.from_numpy(values) for name, values in np.load(shared / "oracles/pop.npz").items()}


def assert_close(actual, expected):
    # The tolerance scales with the tensor's magnitude: some gradients are far below 1e-4 throughout.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * min(1, expected.abs().max().item()))


def get_phase_weights(phase):
    g = phase.classifier
    return {"prototypes": phase.prototypes, "w1": g.first.weight, "w2": g.second.weight, "w3": g.last.weight}


def build_base_head(oracle):
    head = PopHead(32, 7, hidden=32, residual=True, fixed=False)
    for name, weight in get_phase_weights(head.phases[0]).items():
        weight.data = oracle["base_prototypes" if name == "prototypes" else f"classifier/{name}"]
    return head


def assert_phase_losses_and_backpropagate(oracle, name, head, features):
    """Checks the logits and losses of the phase `name`, and accumulates its gradients."""
    labels = [oracle[key] for key in (["base/labels"] if name == "base" else NOVEL_LABELS)]
    terms = head.losses(
        EncoderOutput(features), Target(torch.cat(labels), GRID), Objective(10, relabel=name == "novel")
    )
    sum(terms.values()).backward()
    assert_close(head(features), oracle[f"{name}/logits"])
    assert_close(terms["cross_entropy"], oracle[f"{name}/seg_loss"])
    assert_close(terms["orthogonality"] / 10, oracle[f"{name}/orth_loss"])
    assert_close(sum(terms.values()), oracle[f"{name}/total_loss"])


def add_novel_classes(oracle, head):
    head.add_classes(3)
    for name, weight in get_phase_weights(head.phases[1]).items():
        weight.data = oracle[f"novel/{name}"]


def test_base_phase_matches_oracle(oracle):
    head, features = build_base_head(oracle), oracle["features"].clone().requires_grad_()
    assert_phase_losses_and_backpropagate(oracle, "base", head, features)
    assert_close(features.grad, oracle["base/grad_features"])
    assert_close(head.phases[0].prototypes.grad, oracle["base/grad_prototypes"])

    # The stored base/grad_w* also hold the gradient that the novel phase left in the same classifier.
    add_novel_classes(oracle, head)
    head.phases[0].classifier.requires_grad_()
    assert_phase_losses_and_backpropagate(oracle, "novel", head, oracle["features"])
    for name in ("w1", "w2", "w3"):
        assert_close(get_phase_weights(head.phases[0])[name].grad, oracle[f"base/grad_{name}"])


def test_novel_phase_matches_oracle(oracle):
    head = build_base_head(oracle)
    add_novel_classes(oracle, head)
    assert_phase_losses_and_backpropagate(oracle, "novel", head, oracle["features"])
    for name, weight in get_phase_weights(head.phases[1]).items():
        assert_close(weight.grad, oracle[f"novel/grad_{name}"])
    assert all(weight.grad is None for weight in head.phases[0].parameters())
    logits = head(oracle["features"][1:]).detach()
    assert torch.equal(
        relabel_background(logits, oracle["novel/base_labels"], GRID, first_novel_channel=7),
        oracle["novel/relabelled"],
    )


def test_pyramid_decoder_matches_oracle(oracle):
    names = {"bottleneck.0": "fuse", "bottleneck.1": "norm", "bottleneck.3": "projection"}
    names |= {f"stages.{i}.{layer + 1}": f"bins.{i}.{layer}" for i in range(4) for layer in (0, 1)}
    state = {}
    for key, values in oracle.items():
        layer, _, tensor = key.removeprefix("pyramid/").rpartition(".")
        if layer in names:
            state[f"{names[layer]}.{tensor}"] = values
    decoder = PyramidDecoder([16], 8).eval()
    decoder.load_state_dict(state)
    assert_close(decoder([oracle["pyramid/input"]]), oracle["pyramid/output"])
