"""Jobs. A job's key is a digest of everything that decides its result, and of nothing else."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt

from orchestrator.config.method_settings import list_unread_base_fields, list_unread_update_fields
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.config.settings import (
    BaseTrainingSettings,
    ContrastSettings,
    EncoderSettings,
    HeadSettings,
    Precision,
    TripletSettings,
    UpdateSettings,
    ViewSettings,
)
from popseg_datasets.folds import Fold
from popseg_models.components import BASE_SPECS, UPDATE_SPECS, find_component, is_external_name
from popseg_models.spec import FIT_UPDATE, GRADIENT_UPDATE, BaseSpec, Section, UpdateSpec

_STEP_SEED_OFFSET = 0x9E3779B1  # PyTorch's CPU generator uses only the lowest 32 bits of a seed.


def compute_digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Job:
    kind: ClassVar[str]
    version: ClassVar[int]
    """Increment it when a change of code changes this kind of job's results."""
    optional_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that the description and the key omit while they have their default values."""

    def list_unread_fields(self) -> Mapping[str, set[str]]:
        """Returns, for each section of settings, the fields that the description and the key omit."""
        return {}

    @property
    def description(self) -> dict[str, Any]:
        unread = self.list_unread_fields()

        def serialize_field(name: str) -> Any:
            value = getattr(self, name)
            if isinstance(value, Section):
                return value.model_dump(mode="json", exclude=unread.get(name))
            return value.key if isinstance(value, Job) else value

        values = {
            field.name: serialize_field(field.name)
            for field in fields(self)
            if field.name not in self.optional_fields or getattr(self, field.name) != field.default
        }
        return {"kind": self.kind, "version": self.version, **values}

    @cached_property
    def key(self) -> str:
        return compute_digest(self.description)

    def override_key(self, key: str) -> Self:
        """Gives the job the `key` under which a run directory stores it, and returns the job."""
        vars(self)["key"] = key
        return self


type JobGuard = Callable[[Job], AbstractContextManager[object]]
"""Returns a context manager for one job. If that suppresses an exception, only this job has failed."""


class Architecture(Section):
    """The settings and sizes that define a base model's network."""

    encoder: EncoderSettings
    views: ViewSettings
    head: HeadSettings
    base_classes: PositiveInt
    novel_classes: NonNegativeInt
    episode_shots: PositiveInt | None = None
    parent: Architecture | None = None


@dataclass(frozen=True, eq=False)
class BaseJob(Job):
    """Base training or, without novel classes, fully supervised training."""

    kind = "base"
    version = 1
    optional_fields = ("imported_sha256",)

    train_fingerprint: str
    class_count: int
    novel: tuple[int, ...]
    precision: Precision
    encoder: EncoderSettings
    """A weights file appears here by its digest, not its path."""
    views: ViewSettings
    head: HeadSettings
    training: BaseTrainingSettings
    protocol: str
    contrast: ContrastSettings | None = None
    triplet: TripletSettings | None = None
    episode_shots: int | None = None
    """The supports in each episode, if the job trains on episodes."""
    parent: BaseJob | None = None
    """The job whose frozen encoder and head this job builds on."""
    imported_sha256: str | None = None
    """The digest of the weights that `base_model` supplies, in which case the job is not trained."""

    @property
    def fold(self) -> Fold:
        return Fold(self.class_count, self.novel)

    @property
    def architecture(self) -> Architecture:
        return Architecture(
            encoder=self.encoder,
            views=self.views,
            head=self.head,
            base_classes=len(self.fold.base),
            novel_classes=len(self.novel),
            episode_shots=self.episode_shots,
            parent=self.parent.architecture if self.parent else None,
        )

    @property
    def lineage(self) -> list[BaseJob]:
        """The job's ancestors, and then the job."""
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def spec(self) -> BaseSpec:
        return find_component(BASE_SPECS, self.head.kind)

    @property
    def supports_data_parallel(self) -> bool:
        """The triplet loss compares a batch's images, and an external backbone may have batch norm."""
        return self.spec.data_parallel and not self.triplet and not is_external_name(self.encoder.backbone)

    def list_unread_fields(self) -> Mapping[str, set[str]]:
        return {
            "head": self.head.options.keys() - self.spec.options.model_fields.keys(),
            "training": list_unread_base_fields(self.spec)
            | ({"backbone_lr"} if self.encoder.frozen else set()),
        }


class SupportDraw(Section):
    """What decides an update's supports, besides its fold, shot and seed."""

    fingerprint: str
    min_area: int
    benchmark: bool
    listed: tuple[str, ...] | None = None


class UpdateMetadata(Section):
    """What one novel update adds to a head's architecture. model.json stores it."""

    classes: PositiveInt
    shots: PositiveInt = 1
    adapter: str | None = None
    """The name of the `UpdateSpec` that wraps the head, if one does."""
    options: dict[str, Any] = {}  # noqa: RUF012


@dataclass(frozen=True, eq=False)
class UpdateJob(Job):
    kind = "updates"
    version = 1
    optional_fields = ("classes", "previous", "new_class_count", "rehearsal")

    base: BaseJob
    shot: int
    seed: int
    supports: SupportDraw
    training: UpdateSettings | None
    """None if the head only registers the supports."""
    contrast: ContrastSettings | None = None
    triplet: TripletSettings | None = None
    adapter: str | None = None
    """The name of its `UpdateSpec`, if that has one."""
    options: dict[str, Any] | None = None
    classes: tuple[int, ...] | None = None
    """The classes that the trial learns over all its steps, if they are not all the fold's novel ones."""
    previous: UpdateJob | None = None
    """The incremental step that this one starts from."""
    new_class_count: int | None = None
    """The number of classes that arrive in this step, if it is one."""
    rehearsal: bool = True
    """If False, the update reads no base image and no support of an earlier step."""

    @property
    def trial_classes(self) -> tuple[int, ...]:
        return self.classes or self.base.novel

    @cached_property
    def lineage(self) -> list[UpdateJob]:
        """The earlier steps, and then the job."""
        return [*self.previous.lineage, self] if self.previous else [self]

    @cached_property
    def new_classes(self) -> tuple[int, ...]:
        known_count = sum(len(step.new_classes) for step in self.lineage[:-1])
        return self.trial_classes[known_count:][: self.new_class_count]

    @cached_property
    def fold(self) -> Fold:
        """The base job's fold, with the classes that the model knows after this update."""
        learned = {class_id for step in self.lineage for class_id in step.new_classes}
        unlearned = tuple(class_id for class_id in self.base.novel if class_id not in learned)
        return Fold(self.base.class_count, self.base.novel, unlearned)

    @property
    def step_seed(self) -> int:
        """Differs between steps, which would otherwise initialise their classes identically."""
        return (self.seed + (len(self.lineage) - 1) * _STEP_SEED_OFFSET) % 2**32

    @property
    def spec(self) -> UpdateSpec:
        if self.adapter:
            return find_component(UPDATE_SPECS, self.adapter)
        return GRADIENT_UPDATE if self.training else FIT_UPDATE

    def list_unread_fields(self) -> Mapping[str, set[str]]:
        return {"training": list_unread_update_fields(self.base.spec, self.spec, rehearsal=self.rehearsal)}

    @property
    def metadata(self) -> UpdateMetadata:
        wrapper: dict[str, Any] = {"adapter": self.adapter, "options": self.options or {}}
        return UpdateMetadata(
            classes=len(self.new_classes), shots=self.shot, **(wrapper if self.spec.adapt else {})
        )

    @property
    def scope(self) -> str | None:
        return self.training.scope if self.training else None

    @property
    def snapshots(self) -> int:
        return self.training.snapshots if self.training else 0


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """The evaluation of an update or, without one, of the base model itself."""

    kind = "scores"
    version = 1
    optional_fields = ("unlabelled_classes",)

    base: BaseJob
    update: UpdateJob | None
    val_fingerprint: str
    unlabelled_classes: tuple[int, ...] = ()
    """The classes that the validation masks label as background, as which their predictions then count."""

    @property
    def ignored_classes(self) -> tuple[int, ...]:
        """The classes that have not arrived yet, whose pixels are not scored."""
        if not PROTOCOLS[self.base.protocol].incremental:
            return ()
        return self.update.fold.unlearned if self.update else self.base.novel
