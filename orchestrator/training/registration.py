"""Passes labelled images to a head that learns from them without gradients."""

from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from orchestrator.features.cache import FeatureCache
from orchestrator.features.frozen_encoder import EncodedView, stack_views
from orchestrator.planning.draws import build_support_label_table, draw_supports, list_base_views
from orchestrator.planning.jobs import BaseJob, UpdateJob
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import Workspace
from popseg_datasets.transforms import EVALUATION_VIEW, ViewId
from popseg_models.head import BaseImages, EncoderOutput, Example, Head
from popseg_models.ops.losses import Target
from popseg_models.ops.upsampling import Grid
from popseg_models.segmenter import Segmenter


def _build_example(
    encoded: EncoderOutput, view: EncodedView, table: np.ndarray, workspace: Workspace, runtime: Runtime
) -> Example:
    labels = runtime.move_to_device(torch.from_numpy(cv2.LUT(view.labels, table)))
    grid = Grid((len(labels), labels.shape[1]), workspace.backbone.align_corners)
    return Example(encoded, Target(labels[None], grid))


@torch.no_grad()
def accumulate_class_means(
    model: Segmenter, job: BaseJob, views: Iterable[EncodedView], workspace: Workspace, runtime: Runtime
) -> None:
    """Passes each base training image to the head once."""
    table = job.fold.build_channel_table(include_novel=False)
    model.eval()
    with runtime.autocast(job.precision):
        for view in views:
            encoded = model.encode_images(stack_views([view], job.precision, runtime))
            model.head.accumulate_class_means(_build_example(encoded, view, table, workspace, runtime))


@torch.no_grad()
def provide_base_images(
    head: Head,
    job: BaseJob,
    feature_cache: FeatureCache,
    cache: dict[Any, Any],
    workspace: Workspace,
    runtime: Runtime,
) -> None:
    """Passes the base training images to `head.survey`. `feature_cache` holds the backbone's maps."""
    train, table = workspace.index.train, job.fold.build_channel_table(include_novel=False)
    views = sorted(list_base_views(job, train), key=lambda view: train.digests[view.image])

    def load_images(count: int) -> Iterator[tuple[Tensor, Tensor]]:
        feature_cache.store_views(views[:count])
        for view in feature_cache.prefetch_views(views[:count]):
            labels = runtime.move_to_device(torch.from_numpy(cv2.LUT(view.labels, table)))
            yield stack_views([view], job.precision, runtime)[-1], labels[None]

    head.survey(BaseImages(len(views), load_images, cache, has_background=bool(train.areas[:, 0].any())))


@torch.no_grad()
def register_supports(
    head: Head,
    job: UpdateJob,
    base: Segmenter,
    feature_cache: FeatureCache,
    workspace: Workspace,
    runtime: Runtime,
) -> None:
    """Passes the job's supports to `head.register`. `feature_cache` holds the backbone's maps."""
    groups = [
        [ViewId(image, EVALUATION_VIEW) for image in images] for images in draw_supports(job, workspace.index)
    ]
    feature_cache.store_views({view for group in groups for view in group})

    def load_example(view: EncodedView) -> Example:
        encoded = base.decode_maps(stack_views([view], job.base.precision, runtime))
        return _build_example(encoded, view, build_support_label_table(job), workspace, runtime)

    runtime.seed_generators(job.step_seed)
    with runtime.autocast(job.base.precision):
        head.eval().register(list(map(load_example, feature_cache.read_views(group))) for group in groups)
