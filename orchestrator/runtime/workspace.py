"""The inputs of every job on a worker. Imports no PyTorch, since Ray's helper processes load it too."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.config.settings import EncoderSettings, ResourceSettings
from orchestrator.planning.jobs import BaseJob, compute_digest
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.index import DatasetIndex
from popseg_models.external.loading import load_method
from popseg_models.external.source import MethodSource

BASE_BAR, UPDATE_BAR, SCORE_BAR = "Base training (steps)", "Novel updates (steps)", "Evaluation (images)"


@dataclass(frozen=True)
class BackboneMetadata:
    """The properties that jobs on cached features need, so that they do not build the backbone."""

    weights: Path | None
    channels: tuple[int, ...]
    stage_channels: tuple[int, ...]
    """Empty unless the backbone is a ResNet."""
    align_corners: bool
    batch_norm: bool

    def returns_stages(self, encoder: EncoderSettings) -> bool:
        return encoder.stages and bool(self.stage_channels)


@dataclass(frozen=True)
class InputOrigin:
    """Tells another node where to find the same data and weights."""

    dataset: str
    data_root: Path | None
    encoder: EncoderSettings
    weights: str
    """The identity of the weights in jobs' keys."""


@dataclass(frozen=True)
class Workspace:
    run_directory: RunDirectory
    index: DatasetIndex
    backbone: BackboneMetadata
    cache_directory: Path
    resources: ResourceSettings
    origin: InputOrigin
    method_sources: tuple[MethodSource, ...] = ()
    external_backbones: Mapping[str, BackboneMetadata] = field(default_factory=dict)

    def prepare_for_job(self, job: BaseJob) -> Workspace:
        """Loads the external methods into this process. Returns a workspace with the backbone of `job`."""
        for source in self.method_sources:
            load_method(source)
        return replace(self, backbone=self.external_backbones.get(job.encoder.backbone, self.backbone))

    def compute_cache_key(self, job: BaseJob, *, with_decoder: bool) -> str:
        """A frozen backbone's cache serves every fold and method, so it never includes the decoder."""
        if job.encoder.frozen:
            weights = [job.encoder.backbone, job.encoder.weights, self.backbone.returns_stages(job.encoder)]
        else:  # By content, not by job key: training on a GPU does not give the same weights twice.
            weights = [self.run_directory.read_manifest(job)["sha256"], with_decoder]
        return compute_digest([job.version, weights, job.views.model_dump(mode="json"), job.precision])
