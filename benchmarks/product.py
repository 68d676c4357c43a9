"""Times popseg's stages. Each benchmark reads the files that the previous one wrote."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.case import BenchmarkCase, Repeats, Timing
from orchestrator import api
from orchestrator.api.classes import append_classes
from orchestrator.api.model import ModelMetadata, UpdateMetadata, build_untrained_network
from orchestrator.cluster.allocation import ResourceAllocation
from orchestrator.evaluation.evaluate import score_shard
from orchestrator.evaluation.shards import Shard
from orchestrator.features.frozen_encoder import build_view_transform, load_pixel_views
from orchestrator.planning.draws import build_support_label_table, draw_base_schedule, draw_update_schedule
from orchestrator.planning.estimate import estimate_update_steps
from orchestrator.runtime import networks
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import BASE_BAR, SCORE_BAR, UPDATE_BAR
from orchestrator.training.base import train_base
from orchestrator.training.update import open_updater
from orchestrator.training.view_store import ViewSource, ViewStore, get_gpu_capacity_bytes
from popseg_datasets.schedules import list_cacheable_views

_FIRST_UNUSED_VIEW_INDEX = 1000
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def time_base_step(case: BenchmarkCase) -> Timing:
    """Returns the time of one base training step, including decoding and augmentation."""
    job, full_allocation = case.short_plan.bases[0], ResourceAllocation(1, 1, case.threads, 0)
    return case.time_stage(
        lambda _, runtime: train_base(job, "base", case.workspace, runtime),
        BASE_BAR,
        case.base_step_repeats,
        full_allocation,
    )


def measure_loading_rate(case: BenchmarkCase) -> float:
    """Returns the images per second that the loader threads decode, augment and pin for base training."""
    job, train, runtime = case.short_plan.bases[0], case.workspace.index.train, case.start_runtime()
    table = job.fold.build_channel_table(include_novel=False)
    source = ViewSource(partial(load_pixel_views, train, build_view_transform(job)), [table], runtime)
    keys, _ = draw_base_schedule(job, train).schedule.get_batches(range(case.base_step_repeats.timed))
    start = case.read_clock()
    image_count = sum(len(arrays[0]) for arrays in runtime.prefetch_items(source.load_arrays, keys.tolist()))
    return image_count / (case.read_clock() - start)


def measure_peak_flops_fraction(case: BenchmarkCase, step_seconds: float) -> float:
    """Returns the FLOP/s of the base step divided by that of a large matrix product on the same device."""
    job, matrix_size = case.short_plan.bases[0], 8192
    model = networks.build_base_model(job, case.workspace.backbone).to(case.device)
    pixels = torch.ones(2, 4, job.views.size, job.views.size, dtype=torch.uint8, device=case.device)
    with FlopCounterMode(display=False) as counter:
        model.head.compute_logits(model.encode_images([pixels])).sum().backward()
    rate = counter.get_total_flops() / len(pixels) * job.training.batch_size / step_seconds
    matrix = torch.randn(matrix_size, matrix_size, device=case.device).to(_DTYPES[job.precision])
    return rate / (2 * matrix_size**3 / case.time_call(lambda: matrix @ matrix))


def time_novel_grid(case: BenchmarkCase) -> Timing:
    """Returns the projected time of all update steps, feature cache population and, on a GPU, startup."""
    job, workspace, concurrency = (
        case.short_plan.updates[0],
        case.workspace,
        case.trial_allocation.concurrency,
    )
    use_counts = draw_update_schedule(job, workspace.index).schedule.count_uses(
        range(case.update_repeats.total)
    )
    views = sorted(list_cacheable_views(use_counts))
    chunk_size, chunk_repeats = (512, Repeats(1, 2)) if case.on_gpu else (1, case.encoder_repeats)
    stream_count = workspace.resources.trials_per_gpu if case.on_gpu else 1

    def fill_cache(worker_index: int, runtime: Runtime) -> None:
        with open_updater(job, workspace, runtime) as updater:
            source = ViewSource(updater.feature_cache.read_views, [build_support_label_table(job)], runtime)
            for chunk in range(chunk_repeats.total):
                first = _FIRST_UNUSED_VIEW_INDEX + (chunk * concurrency + worker_index) * chunk_size
                keys = Counter((views[0].image, first + view, 0) for view in range(chunk_size))
                updater.feature_cache.store_views(list_cacheable_views(keys))
                ViewStore(source, keys, capacity_bytes=get_gpu_capacity_bytes(runtime), batch_size=1)
                runtime.report("fill", "", chunk + 1, chunk_repeats.total)
            updater.feature_cache.store_views(views[worker_index::concurrency])

    per_view = case.time_stage(fill_cache, "fill", chunk_repeats, case.trial_allocation).seconds / chunk_size

    def run_updates(worker_index: int, runtime: Runtime) -> None:
        weights = [10.0 + worker_index * stream_count + stream for stream in range(stream_count)]
        # Trials that differ only in lambda read the same views.
        jobs = [
            replace(job, training=case.short_update.model_copy(update={"orthogonality": w})) for w in weights
        ]
        with open_updater(job, workspace, runtime) as updater:
            updater.run_jobs(jobs, {update_job.key: "update" for update_job in jobs})

    per_step, startup = case.time_stage(run_updates, UPDATE_BAR, case.update_repeats, case.trial_allocation)
    per_image = per_step / (stream_count * case.short_update.batch_size)
    startup *= case.on_gpu
    return Timing(
        per_image * count_update_images(case) + per_view * _count_pool_views(case) + startup, startup
    )


def count_update_images(case: BenchmarkCase) -> int:
    return (
        sum(map(estimate_update_steps, case.full_plan.updates)) * case.experiment.settings.update.batch_size
    )


def _count_pool_views(case: BenchmarkCase) -> int:
    """Returns an upper bound on the cached views. Smaller shots use a prefix of the largest's supports."""
    updates = case.full_plan.updates
    training, fold = case.experiment.settings.update, updates[0].base.fold
    assert training.pool_images and training.base_views and training.support_views
    supports = len({job.seed for job in updates}) * max(job.shot for job in updates) * len(fold.novel)
    return (
        supports * training.support_views + (len(fold.base) - 1) * training.pool_images * training.base_views
    )


def time_evaluate_grid(case: BenchmarkCase) -> Timing:
    run_directory, (first, *others) = case.workspace.run_directory, case.short_plan.updates
    for job in others:  # Evaluation time does not depend on the head's weights.
        shutil.copytree(str(run_directory.get_job_file(first, "")), str(run_directory.get_job_file(job, "")))
    shard = Shard(case.short_plan.scores, range(case.scoring_repeats.total))
    per_image, startup = case.time_stage(
        lambda _, runtime: score_shard(shard, case.workspace, runtime),
        SCORE_BAR,
        case.scoring_repeats,
        case.trial_allocation,
    )
    return Timing(per_image * case.experiment.dataset_spec.sizes[1], startup)


def time_predict(case: BenchmarkCase) -> Timing:
    run_directory, image_path = (
        case.workspace.run_directory.local_path,
        case.workspace.index.val.samples[0].image,
    )
    job = case.short_plan.updates[0]
    metadata = ModelMetadata(
        classes=append_classes([], case.experiment.dataset_spec, job.base.fold.channels),
        architecture=job.base.architecture,
        additions=[UpdateMetadata(classes=len(job.base.novel))],
    )
    model = api.Model(metadata, build_untrained_network(metadata))
    return Timing(case.time_call(lambda: api.predict(model, image_path, run_directory / "masks")))
