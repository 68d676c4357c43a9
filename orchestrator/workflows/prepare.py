"""The steps before training: indexing the data, planning the jobs and validating the input."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.config.directories import (
    check_feature_cache_outside,
    check_feature_cache_variables,
    get_feature_cache_directory,
)
from orchestrator.config.machine import Machine, get_cache_directory
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.config.settings import Settings
from orchestrator.config.weights import get_weights_identity
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.draws import check_trainable
from orchestrator.planning.estimate import estimate_work
from orchestrator.planning.job_builder import JobInputs
from orchestrator.planning.plan import Plan, build_plan
from orchestrator.planning.preview import build_slow_run_warning
from orchestrator.progress import ProgressReporter
from orchestrator.runtime.backbone_metadata import load_backbone_metadata
from orchestrator.runtime.workspace import BackboneMetadata, InputOrigin, Workspace
from orchestrator.storage.files import parse_location
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.stored_jobs import find_stored_keys
from popseg_datasets import catalog
from popseg_datasets.id_lists import read_ids
from popseg_datasets.index import DatasetIndex, build_index
from popseg_datasets.source import Listing, ProgressCallback


def open_run_directory(experiment: Experiment) -> RunDirectory:
    run_directory = RunDirectory(parse_location(experiment.out))
    run_directory.check_usable()
    _check_outside_data_root(experiment, run_directory.local_path, "--out")
    check_cache_directories(experiment)
    return run_directory


def check_cache_directories(experiment: Experiment) -> None:
    """Raises `InputError` if the cache or the feature cache is inside the data root."""
    _check_outside_data_root(experiment, get_cache_directory(), "POPSEG_CACHE")
    check_feature_cache_outside(
        experiment.data_root or experiment.dataset_spec.root, experiment.settings.resources
    )


def _check_outside_data_root(experiment: Experiment, path: Path, option_name: str) -> None:
    if (root := experiment.data_root) and path.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{path} is inside the data root, which is never written to. Change {option_name}.")


def needs_download(experiment: Experiment) -> bool:
    return catalog.needs_download(experiment.dataset_spec, experiment.data_root, get_cache_directory())


def plan_without_data(experiment: Experiment, machine: Machine) -> Plan:
    """Returns a plan with provisional keys, so that invalid settings are refused before any download."""
    return build_plan(experiment, collect_job_inputs(experiment, machine))


def plan_with_data(
    experiment: Experiment,
    machine: Machine,
    run_directory: RunDirectory,
    reporter: ProgressReporter,
    *,
    warn: bool = True,
) -> tuple[Plan, DatasetIndex]:
    data, dataset_spec, cache_directory = (
        experiment.settings.data,
        experiment.dataset_spec,
        get_cache_directory(),
    )
    provisional_plan = plan_without_data(experiment, machine)

    def warn_once_if_slow(plan: Plan, train_count: int, val_images: int) -> None:
        nonlocal warn
        if warn:
            expected = estimate_work(
                run_directory.find_pending_jobs(plan), machine, train_count, data.val_images or val_images
            )
            if warning := build_slow_run_warning(experiment, expected, machine):
                reporter.print_message(warning)
                warn = False

    if needs_download(experiment):
        warn_once_if_slow(provisional_plan, *dataset_spec.sizes)
        gigabytes = sum(archive.size for archive in dataset_spec.archives) / 1e9
        reporter.print_message(
            f"Downloading {dataset_spec.title}, about {gigabytes:.1f} GB, into {cache_directory / 'data'}."
        )
    listing = catalog.open_listing(
        dataset_spec, experiment.data_root, cache_directory, reporter.report_progress
    )
    if not run_directory.list_finished_keys("base"):  # Otherwise only the true keys tell how much is left.
        warn_once_if_slow(provisional_plan, len(listing.train), len(listing.val))

    index = _index_listing(experiment, listing, reporter.report_progress)
    plan = plan_with_index(experiment, machine, index, run_directory)
    warn_once_if_slow(plan, len(index.train), len(index.val))
    return plan, index


def plan_with_index(
    experiment: Experiment, machine: Machine, index: DatasetIndex, run_directory: RunDirectory | None = None
) -> Plan:
    """Returns the plan. Raises `InputError` if its jobs cannot be trained or evaluated on `index`."""
    dataset_spec = experiment.dataset_spec
    if not len(index.val):
        raise InputError(
            f"There are no validation images of {dataset_spec.title}. Add some, or set data.holdout."
        )
    plan = build_plan(experiment, collect_job_inputs(experiment, machine, index, run_directory))
    check_trainable(plan, dataset_spec, index)
    return plan


def open_index(
    experiment: Experiment, progress: ProgressCallback, archive_directory: Path | None = None
) -> DatasetIndex:
    listing = catalog.open_listing(
        experiment.dataset_spec, experiment.data_root, get_cache_directory(), progress, archive_directory
    )
    return _index_listing(experiment, listing, progress)


def _index_listing(experiment: Experiment, listing: Listing, progress: ProgressCallback) -> DatasetIndex:
    dataset_spec, skipped = experiment.dataset_spec, experiment.settings.data.skip_unreadable or ()
    index = build_index(dataset_spec, listing, get_cache_directory() / "indexes", progress, skipped)
    if not len(index.train):
        raise InputError(f"There are no training images of {dataset_spec.title}. Add train to its file.")
    return _select_images(index, experiment.settings)


def _select_images(index: DatasetIndex, settings: Settings) -> DatasetIndex:
    data, protocol = settings.data, PROTOCOLS[settings.protocol]
    if data.train_ids:
        ids, index_by_name = read_ids(data.train_ids.expanduser()), index.train.index_by_name
        ids = [name for name in ids if name not in index.skipped]
        if unknown_ids := [name for name in ids if name not in index_by_name] if ids else ["nothing"]:
            raise InputError(
                f"{data.train_ids} lists {unknown_ids[0][:80]!r}, which is no training image. Correct it."
            )
        index = replace(
            index, train=index.train.select_images(np.sort([index_by_name[name] for name in ids]))
        )
    if data.holdout:
        index = index.hold_out_validation(data.holdout)
    if protocol.supports_from_val:
        index = replace(index, extra_supports=index.val)
    if protocol.max_queries:
        index = index.sample_validation(protocol.max_queries)
    return index.limit_validation(data.val_images) if data.val_images else index


def inspect_external_backbones(experiment: Experiment) -> dict[str, BackboneMetadata]:
    """Builds the backbone of each external method that has one, and returns its metadata by name."""
    external_backbones = {}
    for name in (name for name, method in experiment.methods.items() if method.backbone):
        from orchestrator.runtime.networks import inspect_backbone  # Imports PyTorch.

        external_encoder = experiment.resolve_method(name).encoder
        external_backbones[external_encoder.backbone] = inspect_backbone(external_encoder, None)
    return external_backbones


def build_workspace(experiment: Experiment, run_directory: RunDirectory, index: DatasetIndex) -> Workspace:
    """Downloads and validates the backbone's weights."""
    settings = experiment.settings
    if not settings.address:  # Otherwise each node expands its own variables, in `localize_workspace`.
        check_feature_cache_variables(settings.resources)
    encoder, external_backbones = settings.encoder, inspect_external_backbones(experiment)
    return Workspace(
        run_directory,
        index,
        load_backbone_metadata(encoder),
        get_feature_cache_directory(settings.resources),
        settings.resources,
        InputOrigin(settings.dataset, experiment.data_root, encoder, get_weights_identity(encoder)),
        experiment.method_sources,
        external_backbones,
    )


def collect_job_inputs(
    experiment: Experiment,
    machine: Machine,
    index: DatasetIndex | None = None,
    run_directory: RunDirectory | None = None,
) -> JobInputs:
    """Without `index`, the inputs give the right grid under provisional keys."""
    weights_and_precision = (
        get_weights_identity(experiment.settings.encoder),
        machine.resolve_precision(experiment.settings),
    )
    if index is None:
        return JobInputs("", "", "", False, *weights_and_precision)
    fingerprints = index.train.fingerprint, index.val.fingerprint, index.update_split.fingerprint
    split, digests = index.update_split, {}
    if experiment.settings.data.support_lists:
        digests = dict(zip((sample.name for sample in split.samples), split.digests.tolist(), strict=True))
    return JobInputs(
        *fingerprints,
        index.is_full_benchmark,
        *weights_and_precision,
        digests,
        find_stored_keys(run_directory) if run_directory else {},
    )
