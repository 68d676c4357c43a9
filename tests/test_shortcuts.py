"""Compares each optimised operation with its reference implementation, at arbitrary sizes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import literal
from popseg_models.encoders.decoders import PyramidDecoder
from popseg_models.head import EncoderOutput
from popseg_models.methods.pop.head import PopHead
from popseg_models.ops.cross_entropy import sum_cross_entropy_in_bands
from popseg_models.ops.losses import Objective, Target
from popseg_models.ops.upsampling import Grid, find_first_maximum
from popseg_models.ops.winograd import DilatedConv3x3, convolve_winograd, freeze_for_inference

seeds = st.integers(0, 10_000)
map_sizes = st.tuples(st.integers(1, 9), st.integers(1, 9))
canvases = st.tuples(st.integers(2, 41), st.integers(2, 41))


def assert_same_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    for actual_gradient, expected_gradient in zip(
        torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs), strict=True
    ):
        torch.testing.assert_close(
            actual_gradient,
            expected_gradient,
            rtol=1e-3,
            atol=1e-4 * max(expected_gradient.abs().max().item(), 1e-2),
        )


@given(seeds, map_sizes, canvases, st.integers(3, 6), st.integers(0, 3), st.booleans(), st.booleans())
def test_pop_head_matches_reference(seed, shape, canvas, class_count, novel_count, residual, align_corners):
    torch.manual_seed(seed)
    head = PopHead(11, class_count, hidden=7, residual=residual, fixed=False)
    if novel_count:
        head.add_classes(novel_count)
    for weight in head.parameters():
        weight.data = 0.5 * torch.randn_like(weight)  # Neither orthogonal nor of unit length.
    features = torch.randn(2, 11, *shape, requires_grad=True)
    labels = torch.randint(class_count, (2, *canvas))
    labels[:, 0, 0] = labels[0, canvas[0] // 2 :] = 255  # The head skips the cells under this padding.

    logits = literal.compute_pop_logits(head, features)
    torch.testing.assert_close(head(features), logits, rtol=1e-4, atol=1e-4)
    expected_labels = labels.clone()
    if novel_count:
        expected_labels[1:] = literal.relabel_background(logits[1:], labels[1:], class_count, align_corners)
    expected = literal.compute_cross_entropy(
        logits, expected_labels, align_corners
    ) + 3 * literal.compute_orthogonality_loss(head)
    terms = head.losses(
        EncoderOutput(features),
        Target(labels, Grid(canvas, align_corners)),
        Objective(3, relabel=bool(novel_count)),
    )
    assert_same_gradients(sum(terms.values()), expected, [features, *head.phases[-1].parameters()])


@given(
    seeds,
    map_sizes,
    canvases,
    st.booleans(),
    st.integers(1, 2),
    st.integers(1, 2000),
    st.sampled_from([1, 500]),
)
def test_banded_cross_entropy_matches_reference(
    seed, shape, canvas, align_corners, stride, band_logits, logit_scale
):
    torch.manual_seed(seed)
    logits = (logit_scale * torch.randn(3, 5, *shape)).requires_grad_()
    labels = torch.randint(5, (3, *canvas)).where(torch.rand(3, *canvas) < 0.9, 255)
    labels[0] = labels[1, canvas[0] // 2 :] = labels[2, :, canvas[1] // 2 :] = 255
    lattice = slice(stride - 1, None, stride)
    labels = labels[:, lattice, lattice]
    actual = sum_cross_entropy_in_bands(
        logits, labels.byte(), Grid(canvas, align_corners, lattice, lattice), band_logits
    )
    upsampled = literal.upsample_logits(logits, canvas, align_corners)[..., lattice, lattice]
    expected = F.cross_entropy(upsampled, labels, ignore_index=255, reduction="sum")
    assert_same_gradients(actual / 7, expected / 7, [logits])


@given(seeds, st.tuples(st.integers(1, 15), st.integers(1, 15)), st.booleans())
def test_pyramid_decoder_matches_reference(seed, shape, training):
    torch.manual_seed(seed)
    decoder = PyramidDecoder([6], 5).train(training)
    x = (torch.randn(4, 6, *shape) + torch.randn(4, 6, 1, 1)).requires_grad_()
    output_weights = torch.randn(4, 5, *shape)
    actual, expected = decoder([x]), literal.run_pyramid_decoder(decoder, x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(
        (actual * output_weights).mean(), (expected * output_weights).mean(), [x, decoder.fuse.weight]
    )


@given(seeds, st.tuples(st.integers(1, 23), st.integers(1, 23)), st.integers(1, 4))
def test_winograd_matches_direct_convolution(seed, shape, dilation):
    torch.manual_seed(seed)
    x, weight = torch.randn(2, 5, *shape, requires_grad=True), torch.randn(3, 5, 3, 3, requires_grad=True)
    actual, expected = (
        convolve_winograd(x, weight, dilation),
        F.conv2d(x, weight, None, 1, dilation, dilation),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())
    output_weights = torch.randn_like(expected)
    assert_same_gradients((actual * output_weights).mean(), (expected * output_weights).mean(), [x, weight])


@torch.no_grad()
def test_winograd_kernels_are_cached_only_after_freezing():
    torch.manual_seed(0)
    layer, x = DilatedConv3x3(torch.randn(256, 256, 3, 3) / 48, dilation=2), torch.randn(1, 256, 60, 60)
    expected = F.conv2d(x, layer.weight, padding=2, dilation=2)
    assert 0 < (layer(x) - expected).abs().max() < 1e-4
    layer.weight.neg_()
    freeze_for_inference(layer)
    for _ in range(2):
        torch.testing.assert_close(layer(x), -expected, rtol=0, atol=1e-4)


@given(seeds, map_sizes, canvases, st.booleans(), st.integers(1, 2))
def test_upsampling_selected_pixels_matches_reference(seed, shape, canvas, align_corners, stride):
    torch.manual_seed(seed)
    logits, rows, columns = torch.randn(2, 3, *shape), slice(stride - 1, None, stride), slice(canvas[1] - 1)
    expected = literal.upsample_logits(logits, canvas, align_corners)[..., rows, columns]
    torch.testing.assert_close(Grid(canvas, align_corners, rows, columns).upsample(logits), expected)


@given(seeds, map_sizes, canvases, st.booleans())
def test_argmax_pruning_preserves_the_maximum(seed, shape, canvas, align_corners):
    torch.manual_seed(seed)
    logits = torch.randn(12, *shape) + 2 * torch.randn(12, 1, 1)
    predicted = Grid(canvas, align_corners).argmax(logits, class_ids=torch.arange(12) + 100) - 100
    upsampled = literal.upsample_logits(logits[None], canvas, align_corners)[0]
    torch.testing.assert_close(upsampled.gather(0, predicted[None])[0], upsampled.amax(0), rtol=0, atol=1e-5)


def test_argmax_between_cells_can_differ_from_argmax_of_every_cell():
    logits = torch.tensor([[[1.0, -1.0]], [[-1.0, 1.0]], [[0.5, 0.5]]])
    assert Grid((1, 3), align_corners=True).argmax(logits, torch.arange(3)).tolist() == [[0, 2, 1]]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_argmax_rejects_nonfinite_logits(value):
    logits = torch.randn(3, 4, 4)
    logits[1, 0, 0] = value
    with pytest.raises(FloatingPointError):
        Grid((9, 9), align_corners=True).argmax(logits, torch.arange(3))


@given(seeds, st.integers(0, 1))
def test_first_maximum_breaks_ties_like_argmax(seed, dim):
    torch.manual_seed(seed)
    scores = torch.randint(3, (4, 5, 6)).float()
    assert torch.equal(find_first_maximum(scores, dim).long(), scores.argmax(dim))


def test_strided_losses_average_to_the_full_loss():
    torch.manual_seed(0)
    head, features = PopHead(8, 4, hidden=8, residual=True, fixed=False), 9 * torch.randn(2, 8, 5, 5)
    labels = torch.randint(4, (2, 12, 12))
    grids = [Grid((12, 12), True, slice(y, None, 3), slice(x, None, 3)) for y in range(3) for x in range(3)]
    losses = torch.stack(
        [head.losses(EncoderOutput(features), Target(labels, g), Objective())["cross_entropy"] for g in grids]
    )
    assert losses.std() > 1e-3
    torch.testing.assert_close(losses.mean(), literal.compute_cross_entropy(head(features), labels))
