"""Draws the replay set of a model, and converts it to and from its stored tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from orchestrator.features.cache import open_feature_cache
from orchestrator.features.frozen_encoder import EncodedView, build_decoding_loader, build_frozen_encoder
from orchestrator.planning.jobs import BaseJob, UpdateJob
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import Workspace
from orchestrator.training.replay import draw_replay
from popseg_datasets.source import ProgressCallback
from popseg_models.segmenter import Segmenter


def pack_replay(views: Sequence[EncodedView]) -> dict[str, Tensor]:
    if not views:
        return {}
    return {
        "features": torch.stack([view.maps[0].bfloat16() for view in views]),
        "labels": torch.from_numpy(np.stack([view.labels for view in views])),
    }


def unpack_replay(tensors: Mapping[str, Tensor]) -> list[EncodedView]:
    stored = zip(tensors.get("features", []), tensors.get("labels", []), strict=True)
    return [EncodedView([features], labels.numpy()) for features, labels in stored]


def draw_cached_replay(
    job: BaseJob,
    network: Segmenter,
    workspace: Workspace,
    runtime: Runtime,
    count: int,
    progress: ProgressCallback,
    update: UpdateJob | None = None,
) -> dict[str, Tensor]:
    """As `draw_replay`, from the views that base training put into the feature cache."""
    assert network.decoder is not None
    train, encoder = workspace.index.train, build_frozen_encoder(job, network, workspace, runtime)
    with open_feature_cache(encoder, train, workspace) as feature_cache:
        load_views = build_decoding_loader(feature_cache.read_views, network.decoder, job.precision, runtime)
        fold = (update or job).fold
        return pack_replay(draw_replay(load_views, train, fold, count, progress, updated=bool(update)))
