"""Builds tiny inputs for the tests of each method's formulas."""

import torch
from torch import nn, tensor
from torch.testing import assert_close

from popseg_models.head import EncoderOutput, Example, HeadInputSpec
from popseg_models.methods.linear.head import LinearHead
from popseg_models.ops.losses import Target
from popseg_models.ops.upsampling import Grid

CLASS_IDS = torch.arange(9)


def build_feature_row(*cells):
    """Returns a feature map [1, C, 1, len(cells)]."""
    return tensor(cells, dtype=torch.float32).T[None, :, None]


def build_target(*images, classes=()):
    labels = tensor(images, dtype=torch.uint8)[:, None]
    return Target(labels, Grid((1, labels.shape[2]), True), tensor(classes, dtype=torch.long))


def build_example(cells, labels):
    return Example(
        EncoderOutput(build_feature_row(*cells), [build_feature_row(*cells)]), build_target(labels)
    )


def build_linear_head(*rows):
    head = LinearHead(len(rows[0]), len(rows), fixed=False, length=1, dropout=0)
    head.weight.data = tensor(rows, dtype=torch.float32)
    return head


def build_input_spec(**overrides):
    sizes = {"width": 2, "channels": [2], "base_classes": 2, "novel_classes": 1, "default_hidden": 2}
    return HeadInputSpec(**sizes | overrides)


@torch.no_grad()
def check_generalized_matching_logits(build_head):
    """Asserts that the logits are the margins of the classes, with zero for the background."""
    head = build_head(build_input_spec(), hidden=None, dropout=0)
    head.support_layer = nn.Identity()
    head.accumulate_class_means(build_example([(9, 9), (1, 0)], [0, 1]))
    head.accumulate_class_means(build_example([(4, 0), (4, 0)], [1, 1]))
    head.register([[build_example([(0, 2), (5, 5)], [2, 0]), build_example([(0, 6), (0, 6)], [2, 2])]])
    # Base classes average over all pixels, to (3, 0), and novel ones over shots, to (0, 4).
    head.compare_with_supports = lambda queries, _, support_features: torch.stack(
        [
            torch.ones(1, 1, 3),
            torch.einsum("bchw,c->bhw", queries.features, support_features.vectors.mean(1)[0]),
        ],
        1,
    )
    query = build_feature_row((0.3, 0.2), (1, 0.7), (1, 0.8))
    assert_close(
        head.compute_logits(EncoderOutput(query, [query]))[0, :, 0],
        tensor([[0, 0, 0], [-0.1, 2, 2], [-0.2, 1.8, 2.2]]),
    )
