"""Base training of a stand-alone model, as in a sweep but in this process."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.api.checking import NO_CLASS_PROBLEM, list_empty_classes
from orchestrator.api.classes import append_classes, find_class_ids
from orchestrator.api.data import ignore_progress
from orchestrator.api.model import Model, ModelMetadata, PathLike, start_local_runtime
from orchestrator.api.replay import draw_cached_replay
from orchestrator.config.machine import detect_machine, get_cache_directory
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import resolve
from orchestrator.planning.draws import select_base_images
from orchestrator.planning.job_builder import JobBuilder, check_model
from orchestrator.runtime import networks
from orchestrator.runtime.device import aggregate_progress
from orchestrator.storage import files as storage
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.training.base import train_base
from orchestrator.workflows import prepare
from orchestrator.workflows.base_models import describe_base_training
from popseg_datasets.source import ProgressCallback
from popseg_models.methods.table import DEFAULT_METHOD, METHODS

_logger = logging.getLogger(__name__)


def train(
    dataset: PathLike,
    *,
    data_root: PathLike | None = None,
    recipe: str | None = None,
    without: Iterable[str] = (),
    replay: int = 8,
    settings: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Trains on every class but those `without`, whose pixels become background, and those with no pixel.

    The model keeps the features of `replay` images of each class. `settings` are as for `--set`.
    Until the model is saved, the cache keeps its training, and the same call resumes it.
    """
    root = data_root and Path(data_root)
    experiment = resolve(None, settings, dataset=os.fspath(dataset), data_root=root, recipe=recipe)
    if experiment.grid or experiment.settings.base_model:
        raise InputError("train makes one model from the start, so it takes neither grid nor base_model.")
    dataset_spec, method_settings = experiment.dataset_spec, experiment.resolve_method(DEFAULT_METHOD)
    excluded_ids = find_class_ids(without, dataset_spec)
    if dataset_spec.classes[0] != "background":
        raise InputError(
            f"{dataset_spec.title} has no background, which POP needs. Describe it in a YAML file."
        )
    if 0 in excluded_ids or len(excluded_ids) >= len(dataset_spec.classes) - 1:
        raise InputError("--without must leave the background and one other class. Name fewer.")
    check_model(DEFAULT_METHOD, METHODS[DEFAULT_METHOD], method_settings, len(dataset_spec.classes))
    machine = detect_machine(method_settings.resources, cpu_fallback=True).apply_limits(method_settings)
    index = prepare.open_index(experiment, progress)
    empty_ids = [c for c in list_empty_classes(index.train) if c not in excluded_ids]
    excluded_ids = tuple(sorted([*excluded_ids, *empty_ids]))
    if len(excluded_ids) == len(dataset_spec.classes) - 1:
        raise InputError(f"{NO_CLASS_PROBLEM} `popseg check` tells what the masks hold.")
    for class_id in empty_ids:
        _logger.warning(
            "No training image shows %s, so the model will not have it.", dataset_spec.classes[class_id]
        )
    builder = JobBuilder(
        METHODS[DEFAULT_METHOD],
        method_settings,
        dataset_spec,
        prepare.collect_job_inputs(experiment, machine, index),
    )
    job = builder.build_first_phase_job(excluded_ids, method_settings.base.seed)
    if not index.train.areas[select_base_images(job, index.train)][:, job.fold.base[1:]].any():
        raise InputError(f"{NO_CLASS_PROBLEM} `popseg check` tells what the masks hold.")

    run_directory = RunDirectory(get_cache_directory() / "training" / job.key)
    runtime, _ = start_local_runtime(aggregate_progress(progress), machine)
    workspace = prepare.build_workspace(experiment, run_directory, index)
    with storage.acquire_lock(
        run_directory.local_path.with_suffix(".lock"), "The same training is already running. Wait for it."
    ):
        if not run_directory.is_done(job):
            train_base(job, "base", workspace, runtime)
        network = networks.load_base_model(job, workspace, runtime.device)
        replay_tensors = draw_cached_replay(job, network, workspace, runtime, replay, progress)
    network.backbone = network.backbone or networks.build_initial_backbone(job, workspace.backbone).eval()
    metadata = ModelMetadata(
        classes=append_classes([], replace(dataset_spec, mask_values=index.mask_values), job.fold.base),
        hidden_background=not index.train.areas[:, [0, *excluded_ids]].any(),
        architecture=job.architecture,
        scaling=index.train.scaling,
        base_settings=describe_base_training(job),
    )
    return Model(metadata, network, replay_tensors, training_directory=run_directory.local_path)
