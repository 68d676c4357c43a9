"""Estimates the time and disk usage of jobs from their operation counts."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from orchestrator.config.machine import Machine
from orchestrator.config.settings import ResourceSettings
from orchestrator.planning import rates
from orchestrator.planning.jobs import BaseJob, ScoreJob, UpdateJob
from orchestrator.planning.plan import PendingJobs, deduplicate_jobs
from popseg_models.spec import CostInputs, UpdateCost

_CORE_FLOPS = 65e9
_DEFAULT_TRIAL_COUNT = 8
_CORE_OVERHEAD_SECONDS = 0.004  # Per step, or per scored image and head.
_FLOPS_PER_LOGIT = 600  # Upsampling and softmax are bound by memory, which this expresses as operations.
START_SECONDS = 25
"""The assumed time to start a worker process and load its model."""


class _Network(NamedTuple):
    flops_per_pixel: float
    stride: int
    channels: int
    parameters: float


_NETWORKS = {
    "tiny": _Network(1e4, 4, 32, 0),
    "mit-b0": _Network(5e4, 4, 256, 3.4e6),
    "convnext_atto": _Network(2.2e4, 16, 480, 3.4e6),
    "resnet18": _Network(3.6e5, 8, 512, 11e6),
    "resnet34": _Network(6.8e5, 8, 512, 21e6),
    "resnet50": _Network(8.4e5, 8, 2048, 24e6),
    "vit_small": _Network(2.5e5, 14, 384, 22e6),
    "vit_large": _Network(3.3e6, 14, 1024, 304e6),
    "vit": _Network(9.5e5, 14, 768, 86e6),
    "resnet": _Network(1.4e6, 8, 2048, 43e6),
    "": _Network(1.8e5, 16, 1152, 28e6),  # As ConvNeXt-T and Swin-T.
}


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]
    run_directory_bytes: float
    cache_bytes: float

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())


class ForwardCost:
    """The operation counts of one forward pass over one view."""

    def __init__(self, job: BaseJob) -> None:
        encoder, self.pixels = job.encoder, job.views.size**2
        self.network = next(n for prefix, n in _NETWORKS.items() if encoder.backbone.startswith(prefix))
        self.cells = self.pixels / self.network.stride**2
        taps = {"linear": 1, "pyramid": 10, "segformer": 5, "none": 0}[encoder.decoder]
        head_cost = job.spec.estimate_cost(
            CostInputs(encoder.width, self.cells, job.class_count), job.head.options
        )
        self.decoder_parameters = taps * self.network.channels * encoder.width
        self.head_parameters = encoder.width * job.class_count + head_cost.parameter_count
        self.class_passes = head_cost.flops_per_class
        self.backbone = self.pixels * self.network.flops_per_pixel
        self.decoder = 2 * self.cells * self.decoder_parameters
        self.head = 2 * self.cells * self.head_parameters
        self.loss = self.pixels * job.class_count * _FLOPS_PER_LOGIT

    def compute_view_bytes(self, channels: int) -> float:
        """Returns the size of one cached view: a 16-bit feature map and 8-bit labels."""
        return 2 * self.cells * channels + self.pixels


get_forward_cost = lru_cache(maxsize=64)(ForwardCost)


def _estimate_update_cost(job: UpdateJob) -> UpdateCost:
    base, cost = job.base, get_forward_cost(job.base)
    support_count = job.shot * len(job.new_classes)
    sizes = CostInputs(base.encoder.width, cost.cells, base.class_count, support_count, cost.head, cost.loss)
    return job.spec.estimate_cost(sizes, job.options or {})


def estimate_update_steps(job: UpdateJob) -> int:
    """Returns an upper bound, since an epoch is shorter where a base class has no image."""
    if job.training is None:
        return 1
    images_per_shot = 2 * (len(job.fold.base) - 1) if job.rehearsal else len(job.new_classes)
    image_count = (job.training.epochs or 0) * job.shot * images_per_shot
    return job.training.steps or math.ceil(image_count / job.training.batch_size)


def estimate_base_steps(job: BaseJob, train_count: int) -> int:
    """Returns an upper bound, since a fold does not use every image."""
    return job.training.steps or math.ceil((job.training.epochs or 0) * train_count / job.training.batch_size)


def list_view_pools(job: UpdateJob, train_count: int) -> dict[Hashable, int]:
    """Returns the view count of each pool of cached views that a gradient update draws from."""
    base, update = job.base, job.training
    if not (update and update.base_views and update.support_views):
        return {}
    per_class = (update.pool_images or train_count) if update.resample else job.shot
    image_count = min(train_count, per_class * (base.class_count - len(base.novel) - 1))
    return {
        ("base", None if update.resample else job.seed): job.rehearsal * image_count * update.base_views,
        ("supports", job.seed): job.shot * len(job.trial_classes) * update.support_views,
    }


def get_cached_channels(job: UpdateJob) -> int:
    """Returns the channel count of the feature maps that `job` trains on."""
    return get_forward_cost(job.base).network.channels if job.scope == "decoder" else job.base.encoder.width


class CostAccumulator:
    """Sums the cost of jobs on one device: a GPU of `gpu_model` if `machine` has GPUs, or else a core."""

    def __init__(
        self,
        machine: Machine,
        train_count: int,
        val_count: int,
        *,
        resources: ResourceSettings | None = None,
        gpu_model: rates.GpuModel = rates.H100,
    ) -> None:
        self._gpu_rates = rates.get_gpu_rates(gpu_model) if machine.gpus else None
        self._inference_rate = self._gpu_rates.inference if self._gpu_rates else _CORE_FLOPS
        self._resources = resources or ResourceSettings()
        self.train_count, self.val_count = train_count, val_count
        self.seconds = dict.fromkeys(("features", "base training", "novel updates", "evaluation"), 0.0)
        self.parameters = self.cache_bytes = 0.0
        self._stored: dict[Hashable, float] = defaultdict(float)

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def _resolve_execution(self, step_count: int) -> str:
        if self._resources.execution != "auto":
            return self._resources.execution
        return "compiled" if step_count >= rates.MIN_COMPILED_STEPS else "graph"

    def _estimate_base_seconds(self, step_count: int, step_flops: float, speedup: float | None) -> float:
        """`speedup` is that of data parallelism over one eager worker, or None for a single worker."""
        if not self._gpu_rates:
            return step_count * (step_flops / _CORE_FLOPS + _CORE_OVERHEAD_SECONDS)
        execution = "eager" if speedup else self._resolve_execution(step_count)
        if execution == "eager":
            step_seconds = step_flops / self._gpu_rates.eager_training / (speedup or 1)
            return step_count * max(step_seconds, rates.EAGER_BASE_STEP_SECONDS)
        if execution == "graph":
            return step_count * step_flops / self._gpu_rates.graph_training
        return rates.COMPILE_SECONDS + step_count * step_flops / self._gpu_rates.compiled_training

    def _estimate_update_seconds(
        self, step_count: int, head_flops: float, encoder_flops: float, trial_count: int
    ) -> float:
        """The operation counts are per step. `trial_count` trials are available to run concurrently."""
        if not self._gpu_rates:
            return step_count * ((head_flops + encoder_flops) / _CORE_FLOPS + _CORE_OVERHEAD_SECONDS)
        execution, gpu_rates = self._resolve_execution(step_count), self._gpu_rates
        encoder_rate = gpu_rates.compiled_training if execution == "compiled" else gpu_rates.graph_training
        step_seconds = head_flops / gpu_rates.head_training + encoder_flops / encoder_rate
        if execution == "eager":
            return step_count * max(step_seconds, rates.EAGER_UPDATE_STEP_SECONDS)
        stream_count = min(trial_count, self._resources.trials_per_gpu)
        return step_count * (step_seconds + rates.UPDATE_LATENCY_SECONDS[execution] / stream_count)

    def add_cached_views(
        self, pool: Hashable, size: float, drawn: float, cost: ForwardCost, channels: int
    ) -> None:
        """Counts the views of a pool that these draws may be the first to need."""
        new = max(min(size - self._stored[pool], drawn), 0)
        self._stored[pool] += new
        self.seconds["features"] += new * cost.backbone / self._inference_rate
        self.cache_bytes += new * cost.compute_view_bytes(channels)

    def add_base(self, job: BaseJob, worker_count: int = 1) -> None:
        """Adds the elapsed time of `job` on `worker_count` data-parallel GPUs."""
        cost, training, steps = (
            get_forward_cost(job),
            job.training,
            estimate_base_steps(job, self.train_count),
        )
        images = training.batch_size * (1 + (job.episode_shots or 0))
        flops = (
            (1 if job.parent else 3) * cost.decoder  # A parent's decoder is frozen.
            + 3 * (cost.head + cost.class_passes * training.batch_size / images)
            + cost.loss / training.label_stride**2
        )
        if job.encoder.frozen and training.views:
            pool = self.train_count * training.views
            self.add_cached_views("train", pool, steps * images, cost, cost.network.channels)
        else:
            flops += cost.backbone * (1 if job.encoder.frozen or job.parent else 3)
        speedup = None
        if worker_count > 1:
            images_per_worker = math.ceil(training.batch_size / worker_count)
            speedup = rates.DATA_PARALLEL_EFFICIENCY * training.batch_size / images_per_worker
        self.seconds["base training"] += self._estimate_base_seconds(steps, images * flops, speedup)
        self.parameters += cost.decoder_parameters + (0 if job.encoder.frozen else cost.network.parameters)

    def add_update(self, job: UpdateJob, trial_count: int = _DEFAULT_TRIAL_COUNT) -> None:
        """Adds the share of `job` in the time of a batch of `trial_count` updates."""
        base, update, steps = job.base, job.training, estimate_update_steps(job)
        cost, trains_decoder = get_forward_cost(base), job.scope == "decoder"
        if update is None:
            supports = job.shot * len(job.trial_classes)
            owner = None if base.encoder.frozen else base.key
            self.add_cached_views(
                (owner, base.novel, job.seed), supports, supports, cost, cost.network.channels
            )
            if not base.encoder.frozen:
                images = min(_estimate_update_cost(job).base_image_count, self.train_count)
                self.add_cached_views((owner, "base images"), images, images, cost, cost.network.channels)
            return
        head_flops = 2.5 * cost.head + cost.loss / update.label_stride**2
        encoder_flops = 2.5 * trains_decoder * cost.decoder
        if not (pools := list_view_pools(job, self.train_count)):
            encoder_flops += cost.backbone + cost.decoder
        elif not base.encoder.frozen:  # Otherwise base training has filled the feature cache.
            channels = get_cached_channels(job)
            for pool, size in pools.items():
                self.add_cached_views(
                    (base.key, channels, pool), size, steps * update.batch_size / 2, cost, channels
                )
        self.seconds["novel updates"] += self._estimate_update_seconds(
            steps, update.batch_size * head_flops, update.batch_size * encoder_flops, trial_count
        )
        self.parameters += (1 + update.snapshots) * (
            cost.head_parameters + trains_decoder * cost.decoder_parameters
        )

    def add_encoder_pass(self, job: BaseJob) -> None:
        cost = get_forward_cost(job)
        if job.encoder.frozen:
            self.add_cached_views("val", self.val_count, self.val_count, cost, cost.network.channels)
        flops = cost.decoder + (not job.encoder.frozen) * cost.backbone
        self.seconds["evaluation"] += self.val_count * flops / self._inference_rate

    def add_score(self, job: ScoreJob) -> None:
        base, update, cost = job.base, job.update, get_forward_cost(job.base)
        flops = cost.head + cost.class_passes * len(base.novel if update else base.fold.base)
        if update and update.scope == "decoder":
            flops += cost.decoder
        query_flops = _estimate_update_cost(update).flops_per_query if update else 0
        seconds = flops / self._inference_rate
        if self._gpu_rates:
            seconds += query_flops / self._gpu_rates.head_training + cost.loss / self._gpu_rates.scoring
        else:
            seconds += query_flops / _CORE_FLOPS + _CORE_OVERHEAD_SECONDS
        heads = 1 + (update.snapshots if update else 0)
        self.seconds["evaluation"] += heads * self.val_count * seconds


def estimate_work(
    pending_jobs: PendingJobs,
    machine: Machine,
    train_count: int,
    val_count: int,
    *,
    resources: ResourceSettings | None = None,
    gpu_model: rates.GpuModel = rates.H100,
) -> Estimate:
    """Assumes that the feature cache is empty, and that the work is divided evenly among the devices."""
    accumulator = CostAccumulator(machine, train_count, val_count, resources=resources, gpu_model=gpu_model)
    for base in pending_jobs.bases:
        accumulator.add_base(base)
    for update in pending_jobs.updates:
        accumulator.add_update(update)
    for base in deduplicate_jobs(score.base for score in pending_jobs.scores):
        accumulator.add_encoder_pass(base)
    for score in pending_jobs.scores:
        accumulator.add_score(score)
    seconds = {stage: total / (machine.gpus or machine.cpus) for stage, total in accumulator.seconds.items()}
    return Estimate(
        {"start-up": START_SECONDS * any(pending_jobs)} | seconds,
        4 * accumulator.parameters,
        accumulator.cache_bytes,
    )


def estimate_fold_cache_bytes(pending_jobs: PendingJobs, train_count: int, val_count: int) -> float:
    """Returns the size of the feature caches of the fold that needs the most."""
    fold_sizes = [0.0]
    for novel in {job.base.novel for job in pending_jobs.scores}:
        fold_jobs = PendingJobs(
            [job for job in pending_jobs.bases if job.novel == novel],
            [job for job in pending_jobs.updates if job.base.novel == novel],
            [job for job in pending_jobs.scores if job.base.novel == novel],
        )
        fold_sizes.append(estimate_work(fold_jobs, Machine(1, 0, False), train_count, val_count).cache_bytes)
    return max(fold_sizes)
