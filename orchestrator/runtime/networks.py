"""Builds, saves and loads the networks of jobs and of stand-alone models."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from orchestrator.config.settings import EncoderSettings
from orchestrator.config.weights import check_weights_unchanged
from orchestrator.errors import InputError
from orchestrator.planning.jobs import Architecture, BaseJob, Job, UpdateJob, UpdateMetadata
from orchestrator.runtime.workspace import BackboneMetadata, Workspace
from orchestrator.storage.files import Location, write_atomically
from orchestrator.storage.run_directory import RunDirectory
from popseg_models.components import (
    EXTERNAL_BACKBONES,
    build_base_head,
    build_update_head,
    find_component,
    is_external_name,
)
from popseg_models.encoders.backbones import Backbone, build_backbone, wrap_backbone
from popseg_models.encoders.decoders import DECODERS
from popseg_models.encoders.weights import BackboneError
from popseg_models.head import Head, HeadInputSpec
from popseg_models.segmenter import Segmenter
from popseg_models.spec import load_factory

MODEL_FILE = "model.safetensors"


def create_backbone(name: str, weights: Path | None) -> Backbone:
    """As `build_backbone`, but `name` may also be that of an external method's backbone."""
    if is_external_name(name):
        return wrap_backbone(load_factory(find_component(EXTERNAL_BACKBONES, name))())
    return build_backbone(name, weights)


def inspect_backbone(encoder: EncoderSettings, weights: Path | None) -> BackboneMetadata:
    """Builds the backbone once, so that a wrong name or file is refused before any job starts."""
    try:
        backbone = create_backbone(encoder.backbone, weights)
    except BackboneError as error:
        raise InputError(f"Check encoder.backbone and encoder.weights: {error}.") from error
    return describe_backbone(backbone, weights)


def describe_backbone(backbone: Backbone, weights: Path | None) -> BackboneMetadata:
    batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
    return BackboneMetadata(
        weights, backbone.channels, backbone.stage_channels, backbone.align_corners, batch_norm
    )


def build_initial_backbone(job: BaseJob, metadata: BackboneMetadata) -> Backbone:
    # A frozen backbone is built at the first cache miss, which must not shift a job's random numbers.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0 if job.encoder.frozen else job.training.seed)
        backbone = create_backbone(job.encoder.backbone, metadata.weights)
    if metadata.weights and job.encoder.weights != "pretrained":
        check_weights_unchanged(metadata.weights, job.encoder.weights)
    backbone.stages = metadata.returns_stages(job.encoder)
    return backbone


def build_base_model(job: BaseJob, metadata: BackboneMetadata, parent: Segmenter | None = None) -> Segmenter:
    """`parent` is the job's trained parent, if its weights matter. It becomes part of this model."""
    backbone = (
        parent.backbone if parent else None if job.encoder.frozen else build_initial_backbone(job, metadata)
    )
    torch.manual_seed(job.training.seed)
    model = assemble_segmenter(job.architecture, metadata, backbone, parent)
    if job.encoder.frozen and metadata.returns_stages(job.encoder):
        stages: dict[torch.device, nn.Module] = {}  # The compiler would ignore `functools.cache`.

        def run_last_stage(maps: Tensor) -> Tensor:
            if maps.device not in stages:
                stages[maps.device] = move_to_device(
                    build_initial_backbone(job, metadata).last_stage, maps.device
                ).eval()
            return stages[maps.device](maps)

        model.frozen_last_stage = run_last_stage
    return model


def assemble_segmenter(
    architecture: Architecture,
    metadata: BackboneMetadata,
    backbone: Backbone | None,
    parent: Segmenter | None = None,
) -> Segmenter:
    """Returns `backbone` with a randomly initialised decoder and head."""
    encoder, head = architecture.encoder, architecture.head
    if architecture.parent:
        parent = (parent or assemble_segmenter(architecture.parent, metadata, backbone)).requires_grad_(False)
    if backbone:
        backbone.stages = metadata.returns_stages(encoder)
    decoder = (
        parent.decoder
        if parent
        else DECODERS[encoder.decoder](metadata.channels, encoder.width, encoder.rectified)
    )
    input_spec = HeadInputSpec(
        width=metadata.channels[-1] if encoder.decoder == "none" else encoder.width,
        channels=metadata.stage_channels if metadata.returns_stages(encoder) else metadata.channels,
        base_classes=architecture.base_classes,
        novel_classes=architecture.novel_classes,
        default_hidden=encoder.width,
        align_corners=metadata.align_corners,
        shots=architecture.episode_shots or 1,
        parent=parent.head if parent else None,
    )
    return Segmenter(backbone, decoder, build_base_head(head.kind, input_spec, head.options))


def load_base_model(job: BaseJob, workspace: Workspace, device: torch.device) -> Segmenter:
    # A trained backbone is in the stored state, and needs no weights file.
    metadata = workspace.backbone if job.encoder.frozen else replace(workspace.backbone, weights=None)
    model = build_base_model(job, metadata)
    model.load_state_dict(read_state_dict(job, MODEL_FILE, workspace.run_directory))
    return move_to_device(model, device).eval()


def add_novel_classes(head: Head, update: UpdateMetadata) -> Head:
    """Returns a copy of `head` with untrained rows for the classes of `update`."""
    return build_update_head(head, update.classes, update.shots, update.adapter, update.options)


def build_update_model(job: UpdateJob, start: Segmenter) -> Segmenter:
    """Returns a copy of the head with the new classes added and, if the job trains it, of the decoder.

    `start` is the result of `load_start_model`.
    """
    torch.manual_seed(job.step_seed)
    head = add_novel_classes(start.head, job.metadata)
    return Segmenter(None, copy.deepcopy(start.decoder) if job.scope == "decoder" else None, head)


def load_update_model(job: UpdateJob, start: Segmenter, state: Mapping[str, Tensor]) -> Segmenter:
    model = build_update_model(job, start)
    inherited = {name: value for name, value in model.named_parameters() if not value.requires_grad}
    model.load_state_dict(inherited | dict(state))
    return model.eval()


def load_start_model(job: UpdateJob, base: Segmenter, run_directory: RunDirectory) -> Segmenter:
    """Returns the model that `job` updates: `base`, with the earlier incremental steps applied."""
    for step in job.lineage[:-1]:
        check_start_unchanged(step, run_directory)
        updated = load_update_model(step, base, read_state_dict(step, MODEL_FILE, run_directory))
        base = Segmenter(None, updated.decoder or base.decoder, updated.head)
    return base


def check_start_unchanged(job: UpdateJob, run_directory: RunDirectory) -> None:
    """Raises `InputError` if the model that the finished `job` started from has been trained again."""
    start_sha256 = run_directory.read_manifest(job.previous or job.base)["sha256"]
    if run_directory.read_manifest(job)["base_sha256"] != start_sha256:
        raise InputError(
            f"its {'previous step' if job.previous else 'base model'} was trained again since. "
            f"Delete {run_directory.get_job_file(job, '')}"
        )


def read_state_dict(job: Job, name: str, run_directory: RunDirectory) -> dict[str, Tensor]:
    try:
        content = run_directory.get_job_file(job, name).read_bytes()
        # Feature caches and updates are tied to a base model by the digest in its manifest.
        if (
            isinstance(job, BaseJob)
            and hashlib.sha256(content).hexdigest() != run_directory.read_manifest(job)["sha256"]
        ):
            raise run_directory.build_damage_error(job.kind, job.key)
        return safetensors.torch.load(content)
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise run_directory.build_damage_error(job.kind, job.key) from error


def save_model(model: Segmenter, file: Location, *, with_frozen: bool) -> str:
    """Returns the file's digest. An update leaves out its frozen parameters, which are the base model's."""
    frozen = {name for name, value in model.named_parameters() if not value.requires_grad}
    state = {  # Cloned, since safetensors refuses tensors that share memory.
        name: value.cpu().clone(memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
        if with_frozen or name not in frozen
    }
    content = safetensors.torch.save(state)
    write_atomically(file, content)
    return hashlib.sha256(content).hexdigest()


def move_to_device[M: nn.Module](model: M, device: torch.device) -> M:
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
