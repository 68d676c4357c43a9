"""Scores a sweep's models at each image's original size. All heads of a base model share one encoder pass."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.evaluation.examples import select_example_images, shrink_masks, shrink_photo
from orchestrator.evaluation.scoring import ModelGroup, Query, Scorer
from orchestrator.evaluation.shards import Shard
from orchestrator.features.cache import open_feature_cache
from orchestrator.features.frozen_encoder import (
    EncodedView,
    FrozenEncoder,
    build_frozen_encoder,
    build_view_transform,
    load_pixel_view,
    stack_views,
)
from orchestrator.planning.jobs import BaseJob, JobGuard, ScoreJob
from orchestrator.runtime import networks
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import SCORE_BAR, Workspace
from orchestrator.storage.files import write_arrays
from orchestrator.training.registration import register_supports
from popseg_datasets.index import Split
from popseg_datasets.transforms import (
    EVALUATION_VIEW,
    ViewId,
    compute_canvas_shape,
    compute_resized_shape,
    render_evaluation_view,
)
from popseg_models.ops.upsampling import Grid
from popseg_models.ops.winograd import freeze_for_inference
from popseg_models.segmenter import Segmenter

_MAX_CPU_BATCH_CELLS = 4000  # A larger batch would not fit in the CPU cache.
_PIXELS_PER_CELL = 64
_GPU_BATCH_SIZE = 32
_MAX_GPU_BATCH_PIXELS = _GPU_BATCH_SIZE * 512**2

type _QueryWithView = tuple[Query, EncodedView]


@torch.no_grad()
def score_shard(shard: Shard, workspace: Workspace, runtime: Runtime, guard: JobGuard = nullcontext) -> None:
    job, val, start_time = shard.base, workspace.index.val, time.monotonic()
    base = networks.load_base_model(job, workspace, runtime.device)
    example_images = select_example_images(val.areas, job.fold)
    encoder, groups = build_frozen_encoder(job, base, workspace, runtime), []
    for score_job in shard.jobs:
        with guard(score_job):
            groups.append(_load_model_group(score_job, base, encoder, workspace, guard))
    if not groups:
        return
    fold = shard.fold
    scorer = Scorer(
        groups,
        fold.channels + fold.unlearned,
        runtime,
        novel_class_ids=fold.learned,
        example_images=example_images,
    )
    # This must follow loading the updates, or each copy of the decoder would hold the large frozen kernels.
    freeze_for_inference(base)
    base_keys = [score_job.key for score_job in shard.jobs if score_job.update is None]
    arrays: dict[str, np.ndarray] = {}

    for batch in _batch_queries(_load_queries(shard, encoder, workspace, runtime), job, runtime):
        queries, encoded_views = zip(*batch, strict=True)
        with runtime.autocast(job.precision):
            inputs = stack_views(encoded_views, job.precision, runtime)
            if job.encoder.frozen:
                encoded = base.decode_maps(inputs, partial(_load_pixels, queries, job, val, runtime))
            else:
                encoded = base.encode_images(inputs)
            scorer.score_batch(queries, encoded)
        for query, key in itertools.product(queries, base_keys):
            if query.image_index in example_images:
                example_index = example_images.index(query.image_index)
                arrays[f"{key}/photo{example_index}"] = shrink_photo(val.read_sample(query.image_index)[0])
                arrays[f"{key}/truth{example_index}"] = shrink_masks(query.truth[None])[0].numpy()
        runtime.report(
            SCORE_BAR, shard.key, queries[-1].image_index + 1 - shard.images.start, len(shard.images)
        )

    arrays |= scorer.read_arrays()
    seconds_per_job = np.array((time.monotonic() - start_time) / len(shard.jobs))
    arrays |= {f"{score_job.key}/seconds": seconds_per_job for score_job in shard.jobs}
    write_arrays(shard.get_file(workspace.run_directory), arrays)


def _load_pixels(queries: Sequence[Query], job: BaseJob, val: Split, runtime: Runtime) -> Tensor:
    view_ids = [ViewId(query.image_index, EVALUATION_VIEW) for query in queries]
    pixel_views = list(
        runtime.prefetch_items(partial(load_pixel_view, val, shape=build_view_transform(job)), view_ids)
    )
    return stack_views(pixel_views, job.precision, runtime)[0]


def _load_model_group(
    job: ScoreJob, base: Segmenter, encoder: FrozenEncoder, workspace: Workspace, guard: JobGuard
) -> ModelGroup:
    if job.update is None:
        return ModelGroup(job.key, [Segmenter(None, None, base.head)], guard=partial(guard, job))
    run_directory, manifest = workspace.run_directory, workspace.run_directory.read_manifest(job.update)
    networks.check_start_unchanged(job.update, run_directory)
    start = networks.load_start_model(job.update, base, run_directory)
    states = (networks.read_state_dict(job.update, name, run_directory) for name in manifest["models"])
    models = [networks.load_update_model(job.update, start, state) for state in states]
    if models[-1].head.keeps_supports:
        with open_feature_cache(encoder, workspace.index.update_split, workspace) as feature_cache:
            register_supports(models[-1].head, job.update, base, feature_cache, workspace, encoder.runtime)
    return ModelGroup(job.key, models, set(manifest["support_ids"]), partial(guard, job))


def _load_queries(
    shard: Shard, encoder: FrozenEncoder, workspace: Workspace, runtime: Runtime
) -> Iterator[_QueryWithView]:
    """Yields each image's query and its view: cached feature maps if the encoder is frozen, else pixels."""
    job, val, view_transform = shard.base, workspace.index.val, build_view_transform(shard.base)

    def build_query(item: tuple[int, EncodedView | None]) -> _QueryWithView:
        image_index, view = item
        if view is None:
            photo, truth = val.read_sample(image_index)
            pixels, labels = render_evaluation_view(photo, truth, view_transform)
            view = EncodedView([torch.from_numpy(pixels)], labels)
        else:
            truth = val.read_labels(image_index)
        (height, width), canvas_shape = truth.shape, compute_canvas_shape(truth.shape, view_transform)
        novel_class_ids = frozenset(c for c in job.novel if val.areas[image_index, c])
        if PROTOCOLS[job.protocol].scored_at_input_size:
            (height, width), canvas_shape = (
                compute_resized_shape(truth.shape, view_transform),
                view.labels.shape,
            )
            truth = view.labels[:height, :width]
            novel_class_ids = frozenset(c for c in novel_class_ids if (truth == c).any())
        query = Query(
            image_index,
            val.samples[image_index].name,
            runtime.pin_memory(torch.from_numpy(truth.copy())),
            Grid(canvas_shape, workspace.backbone.align_corners, slice(height), slice(width)),
            novel_class_ids,
        )
        return query, view._replace(maps=[runtime.pin_memory(values) for values in view.maps])

    with ExitStack() as stack:
        cached_views: Iterator[EncodedView | None] = itertools.repeat(None, len(shard.images))
        if job.encoder.frozen:
            feature_cache = stack.enter_context(open_feature_cache(encoder, val, workspace))
            view_ids = [ViewId(image_index, EVALUATION_VIEW) for image_index in shard.images]
            feature_cache.store_views(view_ids)
            cached_views = feature_cache.prefetch_views(view_ids)
        items = zip(shard.images, cached_views, strict=True)
        yield from runtime.prefetch_items(build_query, items, depth=2 * _GPU_BATCH_SIZE)


def _batch_queries(
    items: Iterator[_QueryWithView], job: BaseJob, runtime: Runtime
) -> Iterator[list[_QueryWithView]]:
    for query, view in items:
        if job.views.fit == "short-side":  # These views differ in shape.
            batch_size = 1
        elif runtime.on_gpu:
            batch_size = min(_MAX_GPU_BATCH_PIXELS // job.views.size**2, _GPU_BATCH_SIZE)
        else:
            cell_count = view.maps[0][..., 0].numel() / (1 if job.encoder.frozen else _PIXELS_PER_CELL)
            batch_size = int(_MAX_CPU_BATCH_CELLS / cell_count)
        yield [(query, view), *itertools.islice(items, max(batch_size - 1, 0))]
