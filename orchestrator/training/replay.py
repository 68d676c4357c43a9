"""A replay set: decoder features and labels of a few training images, which stand in for the training set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from orchestrator.config.settings import Precision, UpdateSettings
from orchestrator.features.frozen_encoder import EncodedView, LoadViews
from orchestrator.runtime.device import Runtime
from orchestrator.training.batches import BatchLoader
from orchestrator.training.view_store import ViewSource, ViewStore, get_gpu_capacity_bytes
from popseg_datasets import samplers
from popseg_datasets.folds import Fold
from popseg_datasets.index import Split
from popseg_datasets.schedules import BatchSchedule, build_update_schedule
from popseg_datasets.source import IGNORE, ProgressCallback
from popseg_datasets.transforms import ViewId, ViewTransform, render_evaluation_view
from popseg_models.head import Head
from popseg_models.ops.losses import Objective
from popseg_models.spec import UpdateSpec, load_factory

_MAX_REPLAY_BYTES = 1e8


def draw_replay(
    load_views: LoadViews, train: Split, fold: Fold, count: int, progress: ProgressCallback, *, updated: bool
) -> list[EncodedView]:
    """Returns `count` images of each class. Novel classes are background, unless the model is `updated`.

    The classes alternate, so a set that is truncated to its size limit still has all of them.
    """
    if not count:
        return []
    (first,) = load_views([ViewId(0, 0)])
    rule = samplers.EligibilityRule(count, first.labels.size // 16, False)
    class_ids = fold.channels if updated else fold.base
    pools = {c: pool for c in class_ids[1:] if len(pool := rule.select_pool(train.areas[:, c]))}
    drawn = samplers.draw_supports(pools, len(train), count, seed=0)
    max_count = max(int(_MAX_REPLAY_BYTES / (2 * first.maps[0].numel() + first.labels.nbytes)), len(pools))
    images = list(dict.fromkeys(np.array(list(drawn.values())).T.ravel().tolist()))[:max_count]
    table, views = fold.build_channel_table(include_novel=updated), []
    for image in images:
        ((maps, labels),) = load_views([ViewId(image, 0)])
        views.append(EncodedView([maps[0].bfloat16()], cv2.LUT(labels, table)))
        progress("Encoding the replay set", len(views), len(images))
    return views


def encode_mirrored_views(
    photo: np.ndarray, labels: np.ndarray, transform: ViewTransform, encode: Callable[[Tensor], Tensor]
) -> list[EncodedView]:
    """Returns a support and its mirror image. `encode` maps pixels [1, 4, H, W] to decoder features."""
    transform = replace(transform, fit="pad") if transform.fit == "short-side" else transform
    views = []
    for step in (1, -1):
        pixels, resized_labels = render_evaluation_view(photo[:, ::step], labels[:, ::step], transform)
        features = encode(torch.from_numpy(pixels)[None].permute(0, 3, 1, 2))
        views.append(EncodedView([features[0].permute(1, 2, 0).cpu()], resized_labels))
    return views


class ReplayInputs(NamedTuple):
    """What an update on a replay set trains on. All labels are logit channels."""

    supports: Sequence[EncodedView]
    replay: Sequence[EncodedView]
    known_class_count: int
    has_background: bool
    precision: Precision
    align_corners: bool


def prepare_replay_update(
    head: Head, spec: UpdateSpec, inputs: ReplayInputs, training: UpdateSettings, seed: int, runtime: Runtime
) -> tuple[BatchLoader, int, Objective]:
    """Initialises `head`, and returns the loader, step count and objective for `fit_model`."""
    assert spec.initialize_from_replay is not None
    supports, replay = (
        [(view.maps[0], torch.from_numpy(view.labels)) for view in views]
        for views in (inputs.supports, inputs.replay)
    )
    load_factory(spec.initialize_from_replay)(head, supports, replay, has_background=inputs.has_background)
    views, schedule = _build_schedule(inputs, training.batch_size, seed)
    step_count = training.steps or schedule.count_steps(training.epochs or 0)
    dtype = views[0].maps[0].dtype  # The replay set is in bf16, whatever the precision.

    def load_views(view_ids: Sequence[ViewId]) -> list[EncodedView]:
        return [EncodedView([views[v.image].maps[0].to(dtype)], views[v.image].labels) for v in view_ids]

    identity_tables = [np.arange(IGNORE + 1, dtype=np.uint8)] * schedule.role_count
    store = ViewStore(
        ViewSource(load_views, identity_tables, runtime),
        schedule.count_uses(range(step_count)),
        capacity_bytes=get_gpu_capacity_bytes(runtime),
        batch_size=training.batch_size,
    )
    loader = BatchLoader(
        store, schedule, training, precision=inputs.precision, align_corners=inputs.align_corners, seed=seed
    )
    # Only a replayed image's background can hide a new class. The supports label all of them.
    return loader, step_count, Objective(training.orthogonality, relabel=training.relabel and bool(replay))


def _build_schedule(
    inputs: ReplayInputs, batch_size: int, seed: int
) -> tuple[list[EncodedView], BatchSchedule]:
    """Pairs each support with a replayed image of one known class after another, or else with a support."""
    supports, replay = inputs.supports, inputs.replay
    # A new class covers far more of a support than of a typical photo, which would cause false positives.
    # So replayed images without their background make up half of the support positions.
    foregrounds = [v._replace(labels=np.where(v.labels, v.labels, np.uint8(IGNORE))) for v in replay]
    first_halves = [*list(supports) * max(round(len(replay) / len(supports)), 1), *foregrounds]
    views = [*first_halves, *(replay or supports)]
    indices = np.arange(len(first_halves), len(views))
    pools = [
        indices[[(views[i].labels == c).any() for i in indices]] for c in range(inputs.known_class_count)
    ]
    schedule = build_update_schedule(
        range(len(first_halves)),
        [pool for pool in pools if len(pool)] or [indices],
        shot=1,
        batch_size=batch_size,
        resample=True,
        distinct=False,
        support_views=1,
        base_views=1,
        seed=seed,
    )
    return views, schedule
