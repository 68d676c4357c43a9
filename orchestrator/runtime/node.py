"""Adapts a workspace to a node that has its own copy of the data, the weights and the feature caches."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from orchestrator.config.directories import (
    check_feature_cache_outside,
    check_feature_cache_variables,
    get_feature_cache_directory,
)
from orchestrator.config.machine import get_cache_directory
from orchestrator.config.weights import check_weights_unchanged, fetch_weights_file
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import find_dataset_spec
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.files import write_atomically
from popseg_datasets import catalog
from popseg_datasets.index import Split, build_index
from popseg_datasets.source import ProgressCallback


def _get_uploaded_weights_name(workspace: Workspace) -> str | None:
    """Returns the name, in the run directory, of a weights file that only the driver may have."""
    file = workspace.backbone.weights
    if file is None or workspace.origin.encoder.weights == "pretrained":
        return None
    return f"weights/{workspace.origin.weights.removeprefix('sha256:')}{file.suffix}"


def upload_weights(workspace: Workspace) -> None:
    if (name := _get_uploaded_weights_name(workspace)) and not (workspace.run_directory.path / name).exists():
        assert workspace.backbone.weights is not None
        content = workspace.backbone.weights.read_bytes()
        check_weights_unchanged(workspace.backbone.weights, workspace.origin.weights)
        write_atomically(workspace.run_directory.path / name, content)


def localize_workspace(workspace: Workspace, progress: ProgressCallback) -> Workspace:
    """The first worker on a node downloads and checks the data, while the others wait for it."""
    origin, index, cache_directory = workspace.origin, workspace.index, get_cache_directory()
    dataset_spec = find_dataset_spec(origin.dataset)
    check_feature_cache_variables(workspace.resources)
    check_feature_cache_outside(origin.data_root or dataset_spec.root, workspace.resources)
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / "prepare.lock"):
        listing = catalog.open_listing(dataset_spec, origin.data_root, cache_directory, progress)
        local_index = build_index(dataset_spec, listing, cache_directory / "indexes", progress, index.skipped)
        weights = _fetch_weights(workspace, cache_directory)
    all_samples = local_index.update_split.concatenate(local_index.val)

    def relocate_split(split: Split) -> Split:
        local_split = all_samples.select_images(
            np.array([all_samples.index_by_name.get(s.name, 0) for s in split.samples])
        )
        if mismatches := np.flatnonzero(local_split.digests != split.digests).tolist():
            raise InputError(
                f"A node's {split.samples[mismatches[0]].name} is missing, or is not the driver's. "
                "Give every node the same data."
            )
        return local_split

    extra_supports = index.extra_supports and relocate_split(index.extra_supports)
    return replace(
        workspace,
        index=replace(
            index,
            train=relocate_split(index.train),
            val=relocate_split(index.val),
            extra_supports=extra_supports,
        ),
        backbone=replace(workspace.backbone, weights=weights),
        cache_directory=get_feature_cache_directory(workspace.resources),
    )


def _fetch_weights(workspace: Workspace, cache_directory: Path) -> Path | None:
    if (name := _get_uploaded_weights_name(workspace)) is None:
        return fetch_weights_file(workspace.origin.encoder)
    if not (cache_directory / name).exists():
        write_atomically(cache_directory / name, (workspace.run_directory.path / name).read_bytes())
    return cache_directory / name
