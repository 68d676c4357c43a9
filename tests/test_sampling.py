"""Tests support sampling, batch schedules and view rendering."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from popseg_datasets.folds import Fold
from popseg_datasets.index import Split
from popseg_datasets.samplers import EligibilityRule, draw_supports
from popseg_datasets.schedules import build_base_schedule, build_update_schedule
from popseg_datasets.source import Sample
from popseg_datasets.transforms import (
    EVALUATION_VIEW,
    FIRST_UNCACHED_VIEW,
    ViewId,
    ViewTransform,
    compute_canvas_shape,
    render_view,
)


@pytest.mark.parametrize(
    ("areas", "shot", "benchmark", "pool", "scarcity"),
    [
        ([100] * 10 + [99], 1, False, range(10), None),
        ([1, 0, *range(92, 102)], 1, False, range(2, 12), "small"),
        ([100] * 14 + [1, 2], 5, False, [*range(14), 15], "small"),
        ([1, 0, *range(92, 102)], 2, True, [10, 11], None),
        ([1, 0, *range(92, 102)], 3, True, range(2, 12), "small"),
        ([0, 200, 5], 5, False, [1, 2], "repeated"),
        ([0, 0], 1, False, [], "skipped"),
    ],
)
def test_eligibility_rule_selects_pools_for_scarce_classes(areas, shot, benchmark, pool, scarcity):
    rule = EligibilityRule(shot, min_area=100, benchmark=benchmark)
    assert rule.select_pool(np.array(areas)).tolist() == list(pool)
    assert rule.classify_scarcity(np.array(areas)) == scarcity


@given(st.integers(0, 1000))
def test_supports_are_distinct_nested_and_seeded(seed):
    pools = {1: np.arange(20), 2: np.arange(10, 30), 3: np.arange(5, 25)}
    five_shot, one_shot = draw_supports(pools, 30, 5, seed), draw_supports(pools, 30, 1, seed)
    assert len({image for images in five_shot.values() for image in images}) == 15
    assert all(
        set(five_shot[class_id]) <= set(pools[class_id]) and one_shot[class_id] == five_shot[class_id][:1]
        for class_id in pools
    )
    assert five_shot != draw_supports(pools, 30, 5, seed + 1)


def test_too_few_images_are_repeated_evenly():
    assert sorted(Counter(draw_supports({1: np.array([3, 4])}, 5, 5, 0)[1]).values()) == [2, 3]


def test_a_fold_hides_novel_classes_and_chooses_base_images():
    fold = Fold(5, (1, 3))
    assert fold.build_channel_table(include_novel=True)[[0, 1, 2, 3, 4, 255]].tolist() == [0, 3, 1, 4, 2, 255]
    assert fold.build_channel_table(include_novel=False)[[0, 1, 2, 3, 4, 255]].tolist() == [
        0,
        0,
        1,
        0,
        2,
        255,
    ]
    areas = np.array([[9, 0, 0, 0, 0], [9, 1, 0, 0, 0], [9, 1, 1, 0, 0], [9, 0, 0, 0, 1]])
    assert fold.select_base_images(areas, filter_novel=False).tolist() == [2, 3]
    assert fold.select_base_images(areas, filter_novel=True).tolist() == [3]


def test_base_epochs_cover_every_image_once_with_single_use_views():
    schedule = build_base_schedule(np.arange(10, 17), batch_size=3, views=None, seed=0)
    stream = [view for step in range(schedule.count_steps(3)) for view in schedule.get_batch(step)]
    epochs = [[view.image for view in stream[start : start + 7]] for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(10, 17)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert len({view.view_index for view in stream if view.view_index >= FIRST_UNCACHED_VIEW}) == 21
    assert schedule.count_uses(range(2, 5)) == Counter((*view, 0) for view in stream[6:15])


@pytest.mark.parametrize("resample", [True, False])
def test_update_epochs_pair_supports_with_k_images_of_each_base_class(resample):
    supports, pools = [0, 1, 20], [np.arange(0, 12), np.arange(20, 32)]
    schedule = build_update_schedule(
        supports,
        pools,
        shot=3,
        batch_size=4,
        resample=resample,
        distinct=True,
        support_views=4,
        base_views=2,
        seed=0,
    )
    assert schedule.count_steps(500) == 1500
    epochs = set()
    for epoch in range(6):
        batches = [schedule.get_batch(3 * epoch + step) for step in range(3)]
        base = {view.image for batch in batches for view in batch[2:]}
        assert all(view.image in supports and view.view_index < 4 for batch in batches for view in batch[:2])
        assert [len(base & set(pool) - set(supports)) for pool in pools] == [3, 3]
        epochs.add(frozenset(base))
    assert (len(epochs) > 1) == resample


@pytest.fixture
def split(tmp_path):
    """Returns a split with one 60x90 image whose red channel is 200 times its label."""
    labels = np.zeros((60, 90), np.uint8)
    labels[10:40, 5:35] = 1
    Image.fromarray(np.dstack([200 * labels, 0 * labels, 0 * labels])).save(tmp_path / "image.png")
    Image.fromarray(labels).save(tmp_path / "mask.png")
    sample = Sample("one", str(tmp_path / "image.png"), str(tmp_path / "mask.png"))
    return Split([sample], np.array([7], np.uint64), np.array([[4500, 900]]))


@pytest.mark.parametrize("fit", ["pad", "stretch", "short-side"])
def test_views_are_deterministic_and_keep_labels_aligned(split, fit):
    transform = ViewTransform(71, fit, scale=(0.6, 1.3))
    views = [render_view(split, ViewId(0, view_index), transform) for view_index in range(8)]
    assert len({pixels.tobytes() for pixels, _ in views}) == 8
    np.testing.assert_array_equal(render_view(split, ViewId(0, 5), transform)[0], views[5][0])
    for pixels, labels in views:
        assert pixels.shape == (71, 71, 4)
        np.testing.assert_array_equal(pixels[..., 3] == 0, labels == 255)
        unblended = np.isin(pixels[..., 0], (0, 200))
        np.testing.assert_array_equal((pixels[..., 0] == 200)[unblended], (labels == 1)[unblended])
        assert unblended.mean() > 0.95


@pytest.mark.parametrize(
    ("fit", "shape", "image_rows", "canvas_shape"),
    [
        ("pad", (45, 45), 30, (90, 90)),
        ("stretch", (45, 45), 45, (60, 90)),
        ("short-side", (45, 68), 45, (60, 90)),
    ],
)
def test_evaluation_view_contains_the_whole_image(split, fit, shape, image_rows, canvas_shape):
    transform = ViewTransform(45, fit, scale=(0.5, 2), colour_jitter=True)
    pixels, labels = render_view(split, ViewId(0, EVALUATION_VIEW), transform)
    assert (labels.shape, pixels[:, -1, 3].sum(), compute_canvas_shape((60, 90), transform)) == (
        shape,
        image_rows,
        canvas_shape,
    )
    assert (labels == 1).sum() / (labels != 255).sum() == pytest.approx(1 / 6, abs=0.01)
    assert pixels[..., 0].max() == 200


def test_jitter_changes_colours_and_crops_avoid_a_single_class(split):
    unaugmented, augmented = (
        ViewTransform(30, "pad"),
        ViewTransform(30, "pad", colour_jitter=True, max_class_share=0.75),
    )
    views = {
        transform: [render_view(split, ViewId(0, view_index), transform) for view_index in range(40)]
        for transform in (unaugmented, augmented)
    }
    balanced = {
        transform: sum(0.25 < labels.mean() < 0.75 for _, labels in views[transform]) for transform in views
    }
    assert balanced[augmented] > 35 > 20 > balanced[unaugmented]
    assert len({pixels[..., 0].max() for pixels, _ in views[augmented]}) > 10


@pytest.mark.parametrize(
    "changes", [{}, {"flip": False}, {"scale": (0.5, 2)}, {"blur": True}, {"fit": "pad"}]
)
def test_views_share_a_canonical_index_only_if_their_pixels_are_equal(split, changes):
    transform, pixels_by_key = ViewTransform(**{"size": 24, "fit": "stretch"} | changes), {}
    for image in range(len(split)):
        for view_index in range(EVALUATION_VIEW, 5):
            cache_key = image, transform.get_canonical_view_index(int(split.digests[image]), view_index)
            pixel_bytes = render_view(split, ViewId(image, view_index), transform)[0].tobytes()
            assert pixels_by_key.setdefault(cache_key, pixel_bytes) == pixel_bytes
    assert changes or len(pixels_by_key) == 2 * len(split)
