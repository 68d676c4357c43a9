"""The workflow of `popseg prepare`: fills the caches, so that a sweep needs no network access."""

from pathlib import Path

from orchestrator.config.machine import Machine, get_cache_directory
from orchestrator.config.weights import fetch_weights_file
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import Experiment
from orchestrator.progress import ProgressReporter
from orchestrator.runtime.backbone_metadata import load_backbone_metadata
from orchestrator.workflows import prepare
from orchestrator.workflows.parts import split_experiment
from popseg_datasets.catalog import get_dataset_directory
from popseg_datasets.download import find_local_archive, get_archive_name, list_pending_archives
from popseg_datasets.source import Archive

# The inputs of a sweep do not depend on its machine, so `resources` and `address` are not checked here.
_PLACEHOLDER_MACHINE = Machine(1, 0, fast_bf16=False)


def prefetch_inputs(
    experiment: Experiment, reporter: ProgressReporter, archive_directory: Path | None = None
) -> str:
    """Downloads, converts, indexes and validates the data and weights, and returns a summary.

    Archives that are in `archive_directory` are not downloaded. Ray and the run directory are not used.
    """
    return "\n\n".join(
        _prefetch_part(part, reporter, archive_directory) for part in split_experiment(experiment)
    )


def _prefetch_part(experiment: Experiment, reporter: ProgressReporter, archive_directory: Path | None) -> str:
    _validate_input(experiment, archive_directory)
    encoder = experiment.settings.encoder
    # The weights are first, so that an invalid backbone is refused before gigabytes are downloaded.
    weights_file = fetch_weights_file(encoder)
    load_backbone_metadata(encoder)
    external_backbones = prepare.inspect_external_backbones(experiment)

    for line in _describe_pending_archives(experiment, archive_directory):
        reporter.print_message(line)
    index = prepare.open_index(experiment, reporter.report_progress, archive_directory)
    prepare.plan_with_index(experiment, _PLACEHOLDER_MACHINE, index)

    cache_directory = get_cache_directory()
    variables = "POPSEG_CACHE and HF_HOME" if encoder.weights == "pretrained" else "POPSEG_CACHE"
    return "\n".join(
        [
            f"Data: {experiment.dataset_spec.title}, {len(index.train):,} training and {len(index.val):,} "
            f"validation images, in {_get_data_directory(experiment)}",
            f"Index and converted masks: in {cache_directory}",
            f"Weights: {encoder.backbone}, " + (f"in {weights_file}" if weights_file else "random (no file)"),
            *(f"Weights: {name}, loaded by its method's file" for name in external_backbones),
            f"The sweep needs no download on a node that sees these paths and has the same {variables}.",
        ]
    )


def preview_prefetch(experiment: Experiment, archive_directory: Path | None = None) -> str:
    """Describes what `prefetch_inputs` would download, without downloading or indexing anything."""
    parts = split_experiment(experiment)
    for part in parts:
        _validate_input(part, archive_directory)
    encoders = [part.settings.encoder for part in parts]
    return "\n".join(
        [
            f"Data: {experiment.dataset_spec.title}, in {_get_data_directory(experiment)}",
            *(_describe_pending_archives(experiment, archive_directory) or ["No archive to download."]),
            *dict.fromkeys(f"Weights: {encoder.backbone}, {encoder.weights}" for encoder in encoders),
        ]
    )


def _validate_input(experiment: Experiment, archive_directory: Path | None) -> None:
    prepare.check_cache_directories(experiment)
    prepare.plan_without_data(experiment, _PLACEHOLDER_MACHINE)
    if archive_directory:
        _check_archive_directory(experiment, archive_directory)


def _check_archive_directory(experiment: Experiment, archive_directory: Path) -> None:
    dataset_spec = experiment.dataset_spec
    if not dataset_spec.archives:
        raise InputError(f"{dataset_spec.title} has no archives. Pass --dataset, or leave out --archives.")
    if experiment.data_root:
        raise InputError(
            "--archives is unpacked into the cache, but --data-root names data that is already unpacked. "
            "Leave out one of them."
        )
    if not archive_directory.is_dir():
        raise InputError(f"--archives {archive_directory} is not a directory. Give the archives' directory.")
    if _list_pending_archives(experiment) and not any(
        find_local_archive(archive, archive_directory) for archive in dataset_spec.archives
    ):
        expected_names = ", ".join(map(get_archive_name, dataset_spec.archives))
        raise InputError(
            f"--archives {archive_directory} contains none of {expected_names}. Keep the official file names."
        )


def _get_data_directory(experiment: Experiment) -> Path:
    dataset_spec = experiment.dataset_spec
    return (
        experiment.data_root
        or dataset_spec.root
        or get_dataset_directory(dataset_spec, get_cache_directory())
    )


def _list_pending_archives(experiment: Experiment) -> list[Archive]:
    if not prepare.needs_download(experiment):
        return []
    return [
        archive
        for part in experiment.dataset_spec.parts
        for archive in list_pending_archives(
            part.archives, get_dataset_directory(part, get_cache_directory())
        )
    ]


def _describe_pending_archives(experiment: Experiment, archive_directory: Path | None) -> list[str]:
    return [
        f"To unpack: {local_file}"
        if (local_file := find_local_archive(archive, archive_directory))
        else f"To download: {archive.url} (about {archive.size / 1e9:.1f} GB, {archive.checksum})"
        for archive in _list_pending_archives(experiment)
    ]
