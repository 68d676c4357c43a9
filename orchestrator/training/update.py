"""The novel update: a base model learns the novel classes from K supports each."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.config.settings import UpdateSettings
from orchestrator.features.cache import FeatureCache, open_feature_cache
from orchestrator.features.frozen_encoder import (
    EncodedView,
    FrozenEncoder,
    build_decoding_loader,
    build_frozen_encoder,
    build_view_transform,
    convert_to_precision,
    load_pixel_views,
    stack_views,
)
from orchestrator.planning.draws import (
    TrainingSchedule,
    build_support_label_table,
    draw_supports,
    draw_update_schedule,
    find_scarce_classes,
    list_support_images,
)
from orchestrator.planning.jobs import JobGuard, UpdateJob
from orchestrator.planning.scheduling import group_items
from orchestrator.runtime import networks
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import UPDATE_BAR, Workspace
from orchestrator.training.batches import BatchLoader
from orchestrator.training.checkpointer import Checkpointer
from orchestrator.training.loop import fit_model
from orchestrator.training.registration import provide_base_images, register_supports
from orchestrator.training.replay import (
    ReplayInputs,
    draw_replay,
    encode_mirrored_views,
    prepare_replay_update,
)
from orchestrator.training.step import build_objective
from orchestrator.training.stored_state import check_stored_state
from orchestrator.training.streams import run_concurrently
from orchestrator.training.view_store import ViewSource, ViewStore, get_gpu_capacity_bytes
from popseg_datasets.schedules import ViewKey, list_cacheable_views
from popseg_datasets.transforms import EVALUATION_VIEW, ViewId
from popseg_models.head import EncoderOutput
from popseg_models.ops.losses import Objective
from popseg_models.segmenter import Segmenter
from popseg_models.spec import DEFAULT_REPLAY_IMAGES

_CPU_CAPACITY_BYTES = 6e8


class _Trial(NamedTuple):
    job: UpdateJob
    name: str
    training: UpdateSettings
    draw: TrainingSchedule
    use_counts: Counter[ViewKey]


@dataclass(frozen=True)
class Updater:
    """Runs updates that share a base model and a scope, and so their features."""

    workspace: Workspace
    runtime: Runtime
    base: Segmenter
    frozen_encoder: FrozenEncoder
    feature_cache: FeatureCache
    decoder: nn.Module | None
    """A frozen decoder that runs on the cached maps, if the feature cache is shared by all base models."""
    base_image_cache: dict[Any, Any] = field(default_factory=dict)

    def run_jobs(
        self, jobs: Sequence[UpdateJob], names: Mapping[str, str], guard: JobGuard = nullcontext
    ) -> None:
        trials = []
        for job in jobs:
            with guard(job):
                if job.training and job.spec.initialize_from_replay:
                    run_concurrently([partial(self._train_on_replay, job, names[job.key])], self.runtime)
                elif job.training:
                    draw = draw_update_schedule(job, self.workspace.index)
                    use_counts = draw.schedule.count_uses(range(draw.steps))
                    trials.append(_Trial(job, names[job.key], job.training, draw, use_counts))
                else:
                    self._register_supports(job, names[job.key])
        for group in group_items(trials, lambda trial: (self._encodes_in_step(trial), trial.job.fold)):
            source = self._build_source(group[0].job, self._encodes_in_step(group[0]))
            self._train_trials(group, source, guard)

    def _load_start_model(self, job: UpdateJob) -> Segmenter:
        return networks.load_start_model(job, self.base, self.workspace.run_directory)

    def _register_supports(self, job: UpdateJob, name: str) -> None:
        checkpointer, model = (
            Checkpointer(job, name, self.workspace),
            networks.build_update_model(job, self._load_start_model(job)),
        )
        if not model.head.keeps_supports:
            provide_base_images(
                model.head, job.base, self.feature_cache, self.base_image_cache, self.workspace, self.runtime
            )
            register_supports(model.head, job, self.base, self.feature_cache, self.workspace, self.runtime)
        self.runtime.report(UPDATE_BAR, job.key, 1, 1)
        self._finish_job(job, model, checkpointer, [])

    def _encodes_in_step(self, trial: _Trial) -> bool:
        """A GPU encodes fresh views inside the step, as a batch."""
        return self.runtime.on_gpu and not (trial.training.base_views and trial.training.support_views)

    def _encode_pixels(self, pixels: Tensor) -> list[Tensor]:
        """Returns the output of the frozen layers, rounded as if it had been cached."""
        precision = self.frozen_encoder.job.precision
        maps = convert_to_precision(self.frozen_encoder.encode_pixels(pixels), precision)
        with torch.no_grad(), self.runtime.autocast(precision):
            return [self.decoder(maps)] if self.decoder else maps

    def _build_source(self, update: UpdateJob, encodes_in_step: bool) -> ViewSource:
        job, runtime = update.base, self.runtime
        tables = [build_support_label_table(update), job.fold.build_channel_table(include_novel=False)]
        if encodes_in_step:
            render = partial(load_pixel_views, self.workspace.index.update_split, build_view_transform(job))
            return ViewSource(render, tables, runtime, self._encode_pixels)
        read_views = self.feature_cache.read_views
        load_views = (
            build_decoding_loader(read_views, self.decoder, job.precision, runtime)
            if self.decoder
            else read_views
        )
        return ViewSource(load_views, tables, runtime)

    def _train_trials(self, trials: Sequence[_Trial], source: ViewSource, guard: JobGuard) -> None:
        if not self.runtime.on_gpu:  # The page cache already holds the feature cache's files.
            self._train_group(trials, source, _CPU_CAPACITY_BYTES if self.decoder else 0, guard)
            return
        view_bytes = source.measure_view_bytes(next(iter(trials[0].use_counts)))
        capacity_bytes = get_gpu_capacity_bytes(self.runtime)
        for group in _group_by_views(trials, None if source.encode else int(capacity_bytes // view_bytes)):
            # The longest go first, so that the streams end together.
            self._train_group(sorted(group, key=lambda t: -t.draw.steps), source, capacity_bytes, guard)

    def _train_group(
        self, trials: Sequence[_Trial], source: ViewSource, capacity_bytes: float, guard: JobGuard
    ) -> None:
        use_counts = Counter[ViewKey]()
        for trial in trials:
            use_counts.update(trial.use_counts)
        if not source.encode:
            self.feature_cache.store_views(list_cacheable_views(use_counts))
        stream_count = min(self.workspace.resources.trials_per_gpu, len(trials)) if self.runtime.on_gpu else 1
        batch_size = max(trial.training.batch_size for trial in trials)
        store = ViewStore(
            source,
            use_counts,
            capacity_bytes=capacity_bytes,
            batch_size=batch_size,
            stream_count=stream_count,
        )
        tasks = [partial(self._train_trial, trial, store, guard) for trial in trials]
        run_concurrently(tasks, self.runtime, stream_count)

    def _train_trial(
        self, trial: _Trial, store: ViewStore, guard: JobGuard, stream_index: int
    ) -> Generator[None]:
        job, name, training, draw, _ = trial
        with guard(job):
            with self.runtime.lock_device():
                model = networks.build_update_model(job, self._load_start_model(job))
            loader = BatchLoader(
                store,
                draw.schedule,
                training,
                precision=job.base.precision,
                align_corners=self.workspace.backbone.align_corners,
                seed=job.step_seed,
                stream_index=stream_index,
            )
            yield from self._fit_and_save(job, name, model, loader, draw.steps, build_objective(job))

    def _train_on_replay(self, job: UpdateJob, name: str, stream_index: int) -> Generator[None]:
        """Trains on what a stand-alone model would have: a replay set, and the supports."""
        assert job.training is not None
        index, base, runtime = self.workspace.index, job.base, self.runtime

        def encode_supports(step: UpdateJob) -> list[EncodedView]:
            table = build_support_label_table(job)
            return [
                view
                for photo, labels in map(index.update_split.read_sample, list_support_images([step], index))
                for view in encode_mirrored_views(
                    photo,
                    table[labels],
                    build_view_transform(base),
                    lambda pixels: self._encode_pixels(runtime.move_to_device(pixels))[0],
                )
            ]

        replay = []
        if job.rehearsal:
            load_views = self._build_source(job, encodes_in_step=False).load_views
            image_count = (job.options or {}).get("images", DEFAULT_REPLAY_IMAGES)
            replay = draw_replay(
                load_views, index.train, base.fold, image_count, lambda *_: None, updated=False
            )
            replay += [view for step in job.lineage[:-1] for view in encode_supports(step)]
        inputs = ReplayInputs(
            encode_supports(job),
            replay,
            known_class_count=len(job.fold.channels) - len(job.new_classes),
            has_background=bool(index.train.areas[:, [0, *base.novel]].any()),
            precision=base.precision,
            align_corners=self.workspace.backbone.align_corners,
        )
        model = networks.build_update_model(job, self._load_start_model(job))
        prepared = prepare_replay_update(model.head, job.spec, inputs, job.training, job.step_seed, runtime)
        yield from self._fit_and_save(job, name, model, *prepared)

    def _fit_and_save(
        self,
        job: UpdateJob,
        name: str,
        model: Segmenter,
        loader: BatchLoader,
        step_count: int,
        objective: Objective,
    ) -> Generator[None]:
        assert job.training is not None
        interval_count = job.snapshots + 1
        snapshot_steps = sorted({step_count * i // interval_count for i in range(1, interval_count)} - {0})
        snapshot_files = {step: f"step-{step}.safetensors" for step in snapshot_steps}

        def finish_step(done: int) -> None:
            self.runtime.report(UPDATE_BAR, job.key, done, step_count)
            if file := snapshot_files.get(done):
                networks.save_model(
                    model, self.workspace.run_directory.get_job_file(job, file), with_frozen=False
                )

        for layer in model.train().modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()  # A support and a base image are too small a sample for batch statistics.
        checkpointer, execution = Checkpointer(job, name, self.workspace), self.workspace.resources.execution
        yield from fit_model(
            model, loader, step_count, job.training, objective, checkpointer, finish_step, execution
        )
        self._finish_job(job, model, checkpointer, list(snapshot_files.values()))

    def _encode_support(self, job: UpdateJob) -> EncoderOutput:
        index, runtime = self.workspace.index, self.runtime
        view = ViewId(draw_supports(job, index)[0][0], EVALUATION_VIEW)
        (pixels,) = stack_views(
            load_pixel_views(index.update_split, build_view_transform(job.base), [view]), "fp32", runtime
        )
        maps = build_frozen_encoder(job.base, self.base, self.workspace, runtime).encode_pixels(pixels)
        return self.base.decode_maps(convert_to_precision(maps, "fp32"), lambda: pixels)

    def _finish_job(
        self, job: UpdateJob, model: Segmenter, checkpointer: Checkpointer, snapshot_files: list[str]
    ) -> None:
        run_directory, index = self.workspace.run_directory, self.workspace.index
        model_file = run_directory.get_job_file(job, networks.MODEL_FILE)
        sha256 = networks.save_model(model, model_file, with_frozen=False)
        if not model.head.keeps_supports:
            state = networks.read_state_dict(job, networks.MODEL_FILE, run_directory)
            with self.runtime.lock_device():
                loaded = networks.load_update_model(job, self._load_start_model(job), state)
                check_stored_state(model, loaded, partial(self._encode_support, job))
        run_directory.mark_finished(
            job,
            sha256=sha256,
            base_sha256=run_directory.read_manifest(job.previous or job.base)["sha256"],
            models=[*snapshot_files, networks.MODEL_FILE],
            support_ids=[index.update_split.samples[i].name for i in list_support_images(job.lineage, index)],
            scarce_classes=find_scarce_classes(job, index),
            **checkpointer.summarize_training(),
        )


def _group_by_views(trials: Sequence[_Trial], capacity: int | None) -> list[list[_Trial]]:
    """Groups trials whose views together number at most `capacity`. Trials of one seed share supports.

    A trial that exceeds it alone starts a group, which only trials with no further views join.
    """
    groups: list[list[_Trial]] = []
    keys = set[ViewKey]()
    for trial in sorted(trials, key=lambda trial: (trial.job.seed, -trial.job.shot)):
        joined = keys | trial.use_counts.keys()
        if not groups or (capacity is not None and len(joined) > max(capacity, len(keys))):
            groups.append([])
            joined = set(trial.use_counts)
        groups[-1].append(trial)
        keys = joined
    return groups


@contextmanager
def open_updater(template_job: UpdateJob, workspace: Workspace, runtime: Runtime) -> Iterator[Updater]:
    job, decoder_is_frozen = template_job.base, template_job.scope == "head"
    base = networks.load_base_model(job, workspace, runtime.device)
    prefix = build_frozen_encoder(job, base, workspace, runtime, with_decoder=decoder_is_frozen)
    decoder = base.decoder if job.encoder.frozen and decoder_is_frozen else None
    with open_feature_cache(prefix, workspace.index.update_split, workspace) as feature_cache:
        yield Updater(workspace, runtime, base, prefix, feature_cache, decoder)
