"""Tests POP-Mine's components against reference results, and the full update on synthetic features."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from popseg_models.head import BaseImages, EncoderOutput, Example, HeadInputSpec
from popseg_models.methods.linear import head as linear
from popseg_models.methods.pop_mine import head as pop_mine
from popseg_models.methods.pop_mine.logistic import SampleGroup, fit_logistic_regression
from popseg_models.methods.pop_mine.mining import Embedding, compute_class_fractions
from popseg_models.methods.pop_mine.sharpening import compute_colour_affinities, sharpen_logits
from popseg_models.ops.losses import Target
from popseg_models.ops.upsampling import Grid
from tests.support import read_model_files, run_stages

WIDTH, SIDE = 24, 12
BACKGROUND, BASE, NOVEL, CLUTTER = range(4)


def test_logistic_regression_matches_scikit_learn():
    torch.manual_seed(0)
    x, y, decay = F.normalize(torch.randn(90, 5)), torch.arange(90) // 30, 0.01
    x[:, 0] += y
    groups = [SampleGroup(x[y == c], torch.eye(3)[y[y == c]], weight) for c, weight in enumerate((1, 2, 5))]
    fit_logistic_regression(rows := torch.zeros(3, 6), groups, decay, iterations=300)
    weights = np.array([1, 2, 5])[y] / (8 * 30)
    expected = LogisticRegression(alpha=decay, tol=1e-8).fit(x, y, weights).predict_proba(x)
    np.testing.assert_allclose(F.linear(x, rows[:, :-1], rows[:, -1]).softmax(1), expected, atol=2e-3)


def test_class_fractions_exclude_ignored_pixels():
    labels = torch.tensor([0] * 5 + [1] * 2 + [255] * 3, dtype=torch.uint8).expand(1, 5, 10)
    torch.testing.assert_close(
        compute_class_fractions(labels, torch.empty(1, 3, 1, 2), 2)[0], torch.tensor([[1, 0], [0, 0.4]])
    )


def test_pca_preserves_the_cosines_of_low_rank_features():
    torch.manual_seed(0)
    maps = 3 + (torch.randn(800, 6) @ torch.randn(6, 64)).view(1, 800, 8, 8)
    embedding = Embedding(800, temperature=1e-3)
    embedding.fit_projection([(maps, torch.zeros(1, 8, 8, dtype=torch.uint8))], 1)
    cells, expected_cells = (
        embedding(maps)[0][0],
        F.normalize((maps - maps.mean((2, 3), True))[0].flatten(1).T),
    )
    assert cells.shape[1] < 800
    torch.testing.assert_close(cells @ cells.T, expected_cells @ expected_cells.T, atol=1e-3, rtol=0)


def test_sharpening_moves_a_boundary_to_the_colour_edge():
    pixels = (torch.arange(112) >= 49).expand(1, 3, 112, 112) * 200
    logits = torch.stack([torch.zeros(8, 8), torch.linspace(-3.5, 3.5, 8).expand(8, 8)])[
        None
    ]  # Tied at column 56.
    affinities = compute_colour_affinities(pixels, logits.shape[2:])

    def find_boundary(steps):
        mask = Grid((112, 112), False).argmax(
            sharpen_logits(logits, affinities, steps, False)[0], torch.arange(2)
        )
        return int(mask[50].argmax())

    assert find_boundary(0) == 56
    assert abs(find_boundary(4) - 49) <= 1


def build_scene(object_class, angle=0.0):
    """Returns features and labels with one base object and one object of `object_class`.

    `angle` rotates the feature vector of the novel class, in radians.
    """
    labels = torch.zeros(SIDE, SIDE, dtype=torch.long)
    labels[:4, :4], labels[6:11, 5:11] = BASE, object_class
    class_features = torch.eye(WIDTH)[:4].clone()
    class_features[NOVEL, NOVEL], class_features[NOVEL, 4] = np.cos(angle), np.sin(angle)
    background = torch.eye(WIDTH)[8:14].repeat_interleave(2, dim=0)  # Six background features, in stripes.
    cells = torch.where(labels[..., None] == BACKGROUND, background, class_features[labels])
    return (cells + 0.02 * torch.randn(SIDE, SIDE, WIDTH)).permute(2, 0, 1)[None], labels[None].byte()


def build_mining_head(**overrides):
    input_spec = HeadInputSpec(WIDTH, [WIDTH], base_classes=2, novel_classes=1, default_hidden=WIDTH)
    base = linear.build(input_spec, fixed=False, length=1, dropout=0)
    base.input_spec = input_spec
    base.weight.data = 8 * torch.eye(WIDTH)[:2] - torch.tensor([[0.0], [2]]) * (torch.arange(WIDTH) > 1)
    return pop_mine.adapt(base, 1, 1, sharpening=0, **overrides)


@torch.no_grad()
def build_updated_head(unlabelled_objects, has_background=True, **overrides):
    """Returns a head updated from one support at angle 0 and base images with `unlabelled_objects`."""
    torch.manual_seed(0)
    head = build_mining_head(**overrides)
    base_images = [
        (maps, labels * (labels == BASE))
        for maps, labels in [build_scene(*scene_arguments) for scene_arguments in unlabelled_objects]
    ]
    head.survey(
        BaseImages(len(base_images), lambda image_count: base_images[:image_count], {}, has_background)
    )
    maps, labels = build_scene(NOVEL)
    labels = labels if has_background else labels.where(labels != BACKGROUND, 255)
    head.register([[Example(EncoderOutput(maps, [maps]), Target(labels, Grid((SIDE, SIDE), False)))]])
    return head


def count_errors(head, *scene_arguments):
    maps, labels = build_scene(*scene_arguments)
    return int(
        (head.compute_logits(EncoderOutput(maps, [maps])).argmax(1) != labels * (labels != CLUTTER)).sum()
    )


def test_mining_finds_appearances_absent_from_the_support():
    unlabelled_objects = [(NOVEL, angle) for angle in np.linspace(0, 1.45, 8)] + [(CLUTTER,)] * 16
    mined = build_updated_head(unlabelled_objects)
    unmined = build_updated_head(unlabelled_objects, threshold=1, refits=0)
    queries = [(NOVEL, 0), (NOVEL, 1.45), (CLUTTER,)]
    assert [count_errors(mined, *query) for query in queries] == [0, 0, 0]
    assert count_errors(unmined, NOVEL, 1.45) == 30


def test_update_learns_from_the_support_if_base_images_have_no_novel_object():
    head = build_updated_head([(CLUTTER,)] * 16)
    assert [count_errors(head, *scene_arguments) for scene_arguments in [(NOVEL, 0), (CLUTTER,)]] == [0, 0]


def test_unlabelled_pixels_are_novel_if_the_dataset_has_no_background():
    head, (maps, labels) = build_updated_head([(CLUTTER,)] * 4, has_background=False), build_scene(CLUTTER)
    assert (
        head.compute_logits(EncoderOutput(maps, [maps])).argmax(1) == torch.where(labels == BASE, BASE, NOVEL)
    ).all()


def test_heads_share_a_pool_and_only_the_most_recent_pool_is_cached():
    scenes, requested_counts = [build_scene(CLUTTER) for _ in range(4)], []

    def load_images(image_count):
        requested_counts.append(image_count)
        return scenes[:image_count]

    images = BaseImages(len(scenes), load_images, {})
    for image_count in (4, 4, 2):
        build_mining_head(images=image_count).survey(images)
        assert len(images.cache) == 1
    assert requested_counts == [4, 4, 2, 2]  # Each pool takes one pass to fit and one to sample.


@pytest.mark.parametrize("encoder", [[], ["encoder.frozen=true", "base.views=2"]], ids=["trained", "frozen"])
def test_trial_is_independent_of_other_trials_and_shares_the_pop_base_model(tmp_path, encoder):
    combined_run = run_stages(tmp_path / "together", "methods=pop,pop-mine", "seeds=0,1", *encoder)
    single_run = run_stages(tmp_path / "alone", "methods=pop-mine", "seeds=1", *encoder)
    (key,) = single_run.results.trials["key"]
    assert len(combined_run.plan.bases) == 1
    assert read_model_files(tmp_path / "alone").items() <= read_model_files(tmp_path / "together").items()
    assert (
        single_run.results.read_arrays(key)["confusion"] == combined_run.results.read_arrays(key)["confusion"]
    ).all()
