"""Converts a trial of a sweep into a stand-alone model."""

import os
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import cv2
import torch
from pydantic import TypeAdapter
from torch import Tensor

from orchestrator.api.classes import append_classes
from orchestrator.api.data import ignore_progress
from orchestrator.api.model import (
    Model,
    ModelMetadata,
    PathLike,
    build_untrained_network,
    start_local_runtime,
)
from orchestrator.api.replay import draw_cached_replay
from orchestrator.api.trials import describe_origin, select_trial
from orchestrator.config.settings import Settings
from orchestrator.config.weights import fetch_weights_file, get_weights_identity
from orchestrator.errors import InputError
from orchestrator.experiment.external_methods import ENTRY_POINT_GROUP, is_method_file, load_external_method
from orchestrator.experiment.layers import flatten_settings, nest_settings
from orchestrator.experiment.resolve import Experiment
from orchestrator.features.frozen_encoder import build_view_transform
from orchestrator.planning.draws import build_support_label_table, list_support_images
from orchestrator.planning.jobs import BaseJob, ScoreJob, UpdateJob, compute_digest
from orchestrator.runtime import networks
from orchestrator.storage.files import parse_location
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.stored_jobs import read_base_job, read_update_job
from orchestrator.workflows import prepare
from orchestrator.workflows.base_models import describe_base_training
from popseg_datasets.catalog import BUILTIN_DATASETS
from popseg_datasets.index import DatasetIndex, Split
from popseg_datasets.source import DatasetSpec, PixelScaling, ProgressCallback
from popseg_datasets.transforms import EVALUATION_VIEW, ViewId, render_view
from popseg_models.components import is_external_name
from popseg_models.external.source import MethodError
from popseg_models.methods.table import METHODS
from popseg_models.segmenter import Segmenter

_GENERAL_KEYS = {field.alias or name for name, field in Settings.model_fields.items()}


def extract(
    run: PathLike,
    *,
    data_root: PathLike | None = None,
    replay: int = 8,
    progress: ProgressCallback = ignore_progress,
    base: bool = False,
    **trial: Any,
) -> Model:
    """`trial` picks one row of trials.parquet by its columns: `key`, or `method`, `fold` and so on.

    With `base`, the result is the trial's base model. An incremental trial defaults to its last step.
    For an external method, `method` is its file or entry point, which is executed.
    A POP model keeps the features of `replay` training images of each class.
    """
    run_directory = RunDirectory(parse_location(os.fspath(run)))
    record = run_directory.read_run()
    method = str(trial.get("method", ""))
    if is_method_file(method) or (
        method not in METHODS and method in entry_points(group=ENTRY_POINT_GROUP).names
    ):
        trial["method"] = load_external_method(method).name
    entry = select_trial(record["trials"], run_directory, trial, base=base)
    score_key = entry["base_score_key" if base else "key"]
    score = run_directory.read_stored_manifest("scores", score_key)["job"]
    job = read_base_job(run_directory, score["base"])
    update = read_update_job(run_directory, {job.key: job}, score["update"]) if score["update"] else None
    experiment = _rebuild_experiment(record, entry, job, data_root)
    dataset_spec = _read_recorded_dataset(record["dataset"], experiment)
    try:
        model = _load_base_model(job, run_directory, experiment, dataset_spec)
        if update:
            model = _apply_update(model.network, update, run_directory, experiment, dataset_spec, progress)
    except MethodError as error:
        raise InputError(f"Cannot extract the trial: {error}. Pass its file as --method FILE.") from error
    recorded_fields = {
        "scaling": TypeAdapter(PixelScaling).validate_python(record["dataset"].get("scaling", {})),
        "base_settings": describe_base_training(job),
        "origin": describe_origin(
            record, entry, ScoreJob(job, update, "").override_key(score_key), run_directory
        ),
    }
    model = replace(model, metadata=model.metadata.model_copy(update=recorded_fields))
    if not (replay and model.metadata.adaptable):
        return model

    if prepare.needs_download(experiment) or not (experiment.data_root or Path()).is_dir():
        raise InputError(
            "The sweep's data is not here, and the model would keep some of it for adapt. "
            "Give --data-root, or --replay 0."
        )
    index, (runtime, _) = _open_recorded_index(experiment, job, progress), start_local_runtime()
    network = networks.move_to_device(model.network, runtime.device)
    workspace = prepare.build_workspace(experiment, run_directory, index)
    if is_external_name(job.encoder.backbone):
        workspace = replace(workspace, backbone=networks.inspect_backbone(job.encoder, None))
    return replace(
        model, replay=draw_cached_replay(job, network, workspace, runtime, replay, progress, update)
    )


def _rebuild_experiment(
    record: dict[str, Any], entry: dict[str, Any], job: BaseJob, data_root: PathLike | None
) -> Experiment:
    """Returns the settings that locate the data and the weights of the trial `entry`."""
    recorded = {key: value for key, value in record["settings"].items() if key in _GENERAL_KEYS}
    axes = {k: v for k, v in entry.get("axes", {}).items() if k.startswith(("data.", "encoder.weights"))}
    settings = flatten_settings(recorded) | axes | ({"data_root": data_root} if data_root else {})
    if not is_external_name(job.encoder.backbone):
        settings["encoder.backbone"] = job.encoder.backbone
        if not job.encoder.weights.startswith("sha256:"):
            settings["encoder.weights"] = job.encoder.weights
    return Experiment(Settings.model_validate(nest_settings(settings)), [])


def _read_recorded_dataset(recorded: dict[str, Any], experiment: Experiment) -> DatasetSpec:
    """Returns the classes as the sweep had them, whatever the data set file says today."""
    if "mask_values" in recorded:
        names = ("name", "title", "classes", "folds", "has_background", "mask_values")
        return replace(BUILTIN_DATASETS["shapes"], **{name: recorded[name] for name in names})
    if list(experiment.dataset_spec.classes) != recorded["classes"]:
        raise InputError(
            f"The classes of {experiment.settings.dataset} have changed since the sweep, which had "
            f"{', '.join(recorded['classes'])}. Restore them."
        )
    return experiment.dataset_spec


def _open_recorded_index(experiment: Experiment, job: BaseJob, progress: ProgressCallback) -> DatasetIndex:
    index = prepare.open_index(experiment, progress)
    if index.train.fingerprint != job.train_fingerprint:
        raise InputError(
            "The training images or their labels have changed since the sweep. Restore them, or give "
            "--data-root. A POP model needs none with --replay 0."
        )
    return index


def _apply_update(
    network: Segmenter,
    update: UpdateJob,
    run_directory: RunDirectory,
    experiment: Experiment,
    dataset_spec: DatasetSpec,
    progress: ProgressCallback,
) -> Model:
    job = update.base
    try:
        networks.check_start_unchanged(update, run_directory)
        with torch.random.fork_rng(devices=[]):
            start = networks.load_start_model(update, network, run_directory)
            state = networks.read_state_dict(update, networks.MODEL_FILE, run_directory)
            updated = networks.load_update_model(update, start, state)
    except InputError as error:
        raise InputError(f"Cannot extract the trial: {str(error).rstrip('.')}.") from error
    network = Segmenter(network.backbone, updated.decoder or start.decoder, updated.head).eval()
    metadata = ModelMetadata(
        classes=append_classes([], dataset_spec, update.fold.channels),
        architecture=job.architecture,
        additions=[step.metadata for step in update.lineage],
    )
    if not network.head.keeps_supports:
        return Model(metadata, network)
    index = _open_recorded_index(experiment, job, progress)
    supports = _encode_supports(network, update, _find_supports(update, index), index.update_split, progress)
    return Model(metadata, network, supports=supports)


def _find_supports(update: UpdateJob, index: DatasetIndex) -> list[int]:
    """Returns the images of `index.update_split` that `update` drew, even if they were renamed."""
    draw, split = update.supports, index.update_split
    digests = [
        int(split.digests[split.index_by_name[n]]) for n in draw.listed or () if n in split.index_by_name
    ]
    is_complete = len(digests) == len(draw.listed or ())
    if not is_complete or draw.fingerprint not in (
        split.fingerprint,
        compute_digest([split.fingerprint, digests]),
    ):
        raise InputError("The supports have changed since the sweep. Restore them, or give --data-root.")
    return list_support_images([update], index)


def _load_base_model(
    job: BaseJob, run_directory: RunDirectory, experiment: Experiment, dataset_spec: DatasetSpec
) -> Model:
    metadata = ModelMetadata(
        classes=append_classes([], dataset_spec, job.fold.base), architecture=job.architecture
    )
    network = build_untrained_network(metadata)
    state = networks.read_state_dict(job, networks.MODEL_FILE, run_directory)
    if job.encoder.frozen:
        encoder = job.encoder if is_external_name(job.encoder.backbone) else experiment.settings.encoder
        if get_weights_identity(encoder) != job.encoder.weights:
            raise InputError(f"{encoder.weights} has changed since the sweep. Restore it.")
        backbone = networks.build_initial_backbone(
            job, networks.inspect_backbone(encoder, fetch_weights_file(encoder))
        )
        state |= {f"backbone.{name}": tensor for name, tensor in backbone.state_dict().items()}
    network.load_state_dict(state)
    return Model(metadata, network)


@torch.no_grad()
def _encode_supports(
    network: Segmenter, update: UpdateJob, images: list[int], split: Split, progress: ProgressCallback
) -> dict[str, Tensor]:
    assert network.backbone is not None
    job, shots, table, tensors = update.base, update.shot, build_support_label_table(update), {}
    for position, image in enumerate(images):
        pixels, labels = render_view(split, ViewId(image, EVALUATION_VIEW), build_view_transform(job))
        prefix = f"{position // shots}.{position % shots}"
        tensors[f"{prefix}.labels"] = torch.from_numpy(cv2.LUT(labels, table))
        for stage, values in enumerate(network.backbone(torch.from_numpy(pixels)[None].permute(0, 3, 1, 2))):
            tensors[f"{prefix}.map{stage}"] = values[0].permute(1, 2, 0).bfloat16()
        progress("Encoding supports", position + 1, len(images))
    return tensors
