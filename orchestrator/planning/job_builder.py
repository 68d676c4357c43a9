"""Builds the jobs of one method from its settings."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.config.settings import (
    BaseTrainingSettings,
    HeadSettings,
    Precision,
    Settings,
    TripletSettings,
)
from orchestrator.errors import InputError
from orchestrator.experiment.supplied_base import SuppliedBase
from orchestrator.planning.jobs import BaseJob, Job, ScoreJob, SupportDraw, UpdateJob, compute_digest
from orchestrator.planning.support_lists import read_supports
from popseg_datasets.source import DatasetSpec
from popseg_models.spec import BaseSpec, MethodSpec


@dataclass(frozen=True)
class JobInputs:
    """What decides results besides the settings."""

    train_fingerprint: str
    val_fingerprint: str
    supports_fingerprint: str
    benchmark: bool
    weights: str
    precision: Precision
    image_digests: Mapping[str, int] = field(default_factory=dict)
    """By id, if supports are listed. Ids are in no fingerprint, and a renamed photo must change a key."""
    stored_keys: Mapping[str, str] = field(default_factory=dict)
    """From a job's key to the different key under which the run directory stores its result."""


@dataclass(frozen=True)
class JobBuilder:
    method: MethodSpec
    settings: Settings
    """With the method's own sections."""
    dataset_spec: DatasetSpec
    inputs: JobInputs
    supplied_bases: Mapping[int, SuppliedBase] = field(default_factory=dict)
    """The first-phase models that `base_model` supplies, by fold."""

    def build_supervised_job(self, seed: int) -> BaseJob:
        contrast = self.settings.contrast if self.method.contrast else None
        return self._apply_stored_key(replace(self.build_first_phase_job((), seed), contrast=contrast))

    def build_base_job(self, fold: int, shot: int) -> BaseJob:
        job = self.build_first_phase_job(self.dataset_spec.folds[fold], self.settings.base.seed)
        if supplied := self.supplied_bases.get(fold):
            job = replace(job, imported_sha256=supplied.sha256)
        if not self.method.base.parent:
            return job
        phase = getattr(self.settings, self.method.base.section)
        second_phase_job = replace(
            job,
            parent=job,
            imported_sha256=None,
            episode_shots=shot if self.method.base.episodic else None,
            encoder=job.encoder.model_copy(update={"stages": True}),
            views=job.views.model_copy(update=phase.model_dump(include={"size", "scale"}, exclude_none=True)),
            head=self._build_head_settings(self.method.base),
            training=BaseTrainingSettings(**phase.model_dump(include=set(BaseTrainingSettings.model_fields))),
        )
        if supplied and (match := supplied.find_second_phase(second_phase_job.description)):
            return replace(second_phase_job, imported_sha256=match.sha256)
        return self._apply_stored_key(second_phase_job)

    def build_score_job(self, base: BaseJob, update: UpdateJob | None = None) -> ScoreJob:
        return ScoreJob(base, update, self.inputs.val_fingerprint, self._unlabelled_classes)

    @cached_property
    def _unlabelled_classes(self) -> tuple[int, ...]:
        class_ids = range(len(self.dataset_spec.classes))
        return tuple(sorted({*class_ids} - {*self.dataset_spec.select_scored_classes(class_ids)}))

    def build_update_steps(self, base: BaseJob, fold: int, shot: int, seed: int) -> list[UpdateJob]:
        """Returns the updates of one trial in order: several under the incremental protocol, or else one."""
        job, incremental = self._build_update_job(base, fold, shot, seed), self.settings.incremental
        if not PROTOCOLS[self.settings.protocol].incremental:
            return [job]
        steps: list[UpdateJob] = []
        for classes in itertools.batched(job.trial_classes, incremental.classes_per_step, strict=False):
            previous = steps[-1] if steps else None
            steps.append(
                replace(job, previous=previous, new_class_count=len(classes), rehearsal=incremental.rehearsal)
            )
        return steps

    def _build_update_job(self, base: BaseJob, fold: int, shot: int, seed: int) -> UpdateJob:
        settings, update = self.settings, self.method.update
        assert update is not None
        fingerprint, listed = self.inputs.supports_fingerprint, None
        classes = self.dataset_spec.select_scored_classes(base.novel)
        if settings.data.support_lists:
            listed = read_supports(settings.data.support_lists, fold, shot, seed, len(classes))
            fingerprint = compute_digest([fingerprint, [self.inputs.image_digests.get(n) for n in listed]])
        supports = SupportDraw(
            fingerprint=fingerprint,
            min_area=settings.update.min_area,
            benchmark=self.inputs.benchmark,
            listed=listed,
        )
        job = UpdateJob(
            base,
            shot,
            seed,
            supports,
            training=settings.update if update.kind == "gradient" else None,
            contrast=settings.contrast if self.method.contrast else None,
            triplet=self._build_triplet_settings(settings.triplet.weight),
            adapter=update.name or None,
            options=getattr(settings, update.section).model_dump(mode="json") if update.options else None,
            classes=None if classes == base.novel else classes,
        )
        return self._apply_stored_key(job)

    def build_first_phase_job(self, novel: tuple[int, ...], seed: int) -> BaseJob:
        settings, inputs, spec = self.settings, self.inputs, self.method.base.first_phase
        weights = settings.encoder.weights if self.method.backbone else inputs.weights
        job = BaseJob(
            inputs.train_fingerprint,
            len(self.dataset_spec.classes),
            novel,
            inputs.precision,
            settings.encoder.model_copy(update={"weights": weights}),
            settings.views,
            self._build_head_settings(spec),
            settings.base.model_copy(update={"seed": seed}),
            settings.protocol,
            triplet=self._build_triplet_settings(settings.triplet.base_weight),
            episode_shots=1 if spec.episodic else None,
        )
        return self._apply_stored_key(job)

    def _apply_stored_key[J: Job](self, job: J) -> J:
        return job.override_key(self.inputs.stored_keys.get(job.key, job.key))

    def _build_head_settings(self, spec: BaseSpec) -> HeadSettings:
        options = getattr(self.settings, spec.section).model_dump(
            mode="json", include=set(spec.options.model_fields)
        )
        return HeadSettings(kind=spec.name, **options)

    def _build_triplet_settings(self, weight: float) -> TripletSettings | None:
        """Keeps only this phase's `weight`, so that the other phase's is not in its key."""
        if not self.method.triplet:
            return None
        return self.settings.triplet.model_copy(update={"weight": weight, "base_weight": 0.0})


def check_model(name: str, method: MethodSpec, settings: Settings, class_count: int) -> None:
    """Raises `InputError` if `method` cannot work with the encoder of `settings`."""
    encoder, spec = settings.encoder, method.base.first_phase
    if spec.has_orthogonal_rows(getattr(settings, spec.section)) and encoder.width < class_count:
        raise InputError(
            f"{name} needs {class_count} orthogonal directions, but encoder.width is {encoder.width}. "
            "Raise it."
        )
    if encoder.decoder == "pyramid" and settings.base.batch_size < 2 and not spec.episodic:
        raise InputError("The pyramid decoder's batch norm needs two images. Raise base.batch_size.")
    if encoder.decoder == "none" and not spec.episodic:
        raise InputError(f"{name} needs a decoder in front of its head. Change encoder.decoder.")
    if encoder.decoder == "none" and encoder.frozen and not encoder.stages:
        raise InputError(f"{name} has nothing to train between a frozen backbone and no decoder. Change one.")
    if encoder.backbone == "mit-b0" and method.base.concatenates_stages:
        raise InputError(
            f"{name} concatenates the backbone's stages, and mit-b0's differ in size. "
            "Choose a model of timm as encoder.backbone, or leave it out of --methods."
        )
