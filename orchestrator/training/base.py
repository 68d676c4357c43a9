"""Base training: everything but a frozen backbone learns the base classes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from orchestrator.features.cache import open_feature_cache
from orchestrator.features.frozen_encoder import (
    build_frozen_encoder,
    build_view_transform,
    load_pixel_view,
    load_pixel_views,
)
from orchestrator.planning.draws import draw_base_schedule, list_base_views
from orchestrator.planning.jobs import BaseJob
from orchestrator.runtime import networks
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import BASE_BAR, Workspace
from orchestrator.training.batches import BatchLoader
from orchestrator.training.checkpointer import Checkpointer
from orchestrator.training.loop import fit_model
from orchestrator.training.registration import accumulate_class_means
from orchestrator.training.step import build_objective
from orchestrator.training.streams import run_concurrently
from orchestrator.training.view_store import ViewSource, ViewStore, get_gpu_capacity_bytes
from popseg_datasets.schedules import list_cacheable_views
from popseg_models.ops.distributed import get_rank_and_world_size


@contextmanager
def _tune_convolutions() -> Iterator[None]:
    """Lets cuDNN time its algorithms. Stored features must not depend on such timings, so it ends here."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def train_base(job: BaseJob, name: str, workspace: Workspace, runtime: Runtime) -> None:
    """Trains and stores the base model of `job`. Every data-parallel worker calls this."""
    train, training = workspace.index.train, job.training
    draw = draw_base_schedule(job, train)
    parent = networks.load_base_model(job.parent, workspace, runtime.device) if job.parent else None
    model = networks.build_base_model(job, workspace.backbone, parent).train()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and not layer.weight.requires_grad:
            layer.eval()
    if runtime.on_gpu and get_rank_and_world_size()[1] > 1:
        from timm.layers import convert_sync_batchnorm  # PyTorch's would drop timm's fused activations.

        convert_sync_batchnorm(model)  # Replaces the layers inside `model`.
    networks.move_to_device(model, runtime.device)
    checkpointer = Checkpointer(job, name, workspace)
    tables = [job.fold.build_channel_table(include_novel=False)] * draw.schedule.role_count
    source = ViewSource(partial(load_pixel_views, train, build_view_transform(job)), tables, runtime)
    feature_cache, use_counts = None, draw.schedule.count_uses(range(1))

    with ExitStack() as stack:
        if job.encoder.frozen:
            encoder = build_frozen_encoder(job, model, workspace, runtime)
            feature_cache = stack.enter_context(open_feature_cache(encoder, train, workspace))
            if training.views:
                use_counts = draw.schedule.count_uses(range(draw.steps))
                feature_cache.store_views(list_cacheable_views(use_counts))
            if runtime.on_gpu and not training.views:  # A GPU encodes fresh views in the step, as a batch.
                source = replace(source, encode=encoder.encode_pixels)
            else:
                source = replace(source, load_views=feature_cache.read_views)
        store = ViewStore(
            source,
            use_counts,
            capacity_bytes=get_gpu_capacity_bytes(runtime) if feature_cache else 0,
            batch_size=len(draw.schedule.get_batch(0)),
        )
        loader = BatchLoader(
            store,
            draw.schedule,
            training,
            precision=job.precision,
            align_corners=workspace.backbone.align_corners,
            seed=training.seed,
        )

        def report_step(done: int) -> None:
            runtime.report(BASE_BAR, job.key, done, draw.steps)

        execution = workspace.resources.execution
        steps = fit_model(
            model, loader, draw.steps, training, build_objective(job), checkpointer, report_step, execution
        )
        with _tune_convolutions():
            run_concurrently([lambda stream_index: steps], runtime)
        if model.head.needs_class_means:
            views = list_base_views(job, train)
            render = partial(load_pixel_view, train, shape=build_view_transform(job))
            encoded_views = (
                feature_cache.prefetch_views(views)
                if feature_cache
                else runtime.prefetch_items(render, views)
            )
            accumulate_class_means(model, job, encoded_views, workspace, runtime)

    if checkpointer.is_writer:
        sha256 = networks.save_model(
            model, workspace.run_directory.get_job_file(job, networks.MODEL_FILE), with_frozen=True
        )
        workspace.run_directory.mark_finished(job, sha256=sha256, **checkpointer.summarize_training())
