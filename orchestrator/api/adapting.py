"""The novel update of a stand-alone model, without its training set."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from orchestrator.api.classes import append_classes, match_dataset_classes
from orchestrator.api.data import ignore_progress, open_dataset
from orchestrator.api.model import Model, PathLike
from orchestrator.api.replay import pack_replay, unpack_replay
from orchestrator.config.settings import UpdateSettings
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import resolve
from orchestrator.features.frozen_encoder import EncodedView
from orchestrator.planning.jobs import UpdateMetadata
from orchestrator.runtime import networks
from orchestrator.training.checkpointer import LossHistory
from orchestrator.training.loop import fit_model
from orchestrator.training.replay import ReplayInputs, encode_mirrored_views, prepare_replay_update
from orchestrator.training.streams import run_concurrently
from popseg_datasets.duplicates import compute_pixel_digest
from popseg_datasets.index import Split
from popseg_datasets.source import IGNORE, DatasetSpec, PixelScaling, ProgressCallback
from popseg_models.head import Head
from popseg_models.methods.table import ADAPT_METHOD, METHODS
from popseg_models.ops.upsampling import Grid
from popseg_models.segmenter import Segmenter

MAX_SUPPORTS = 500
_logger = logging.getLogger(__name__)


def adapt(
    model: Model,
    supports: PathLike,
    *,
    seed: int = 0,
    settings: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Returns a new model that also has the classes of `supports` that `model` lacks.

    `settings` are as for `--set`, from the `update` section.
    """
    training, metadata = _resolve_training(settings), model.metadata
    if not metadata.adaptable:
        raise InputError("Only a POP model can be adapted. Make one with `popseg train`.")
    dataset_spec, index = open_dataset(supports, None, progress, hold_out=False, bands=metadata.scaling.bands)
    dataset_spec = match_dataset_classes(
        replace(dataset_spec, mask_values=index.mask_values), metadata.classes
    )
    scaling = metadata.choose_scaling(index.train.scaling)
    names = [each.name for each in metadata.classes]
    new_ids = [c for c, name in enumerate(dataset_spec.classes) if c and name not in names]
    _check_supports(
        dataset_spec, index.train, new_ids, free_row_count=metadata.architecture.encoder.width - len(names)
    )
    classes = append_classes(metadata.classes, dataset_spec, new_ids)

    all_names = [each.name for each in classes]
    views, digests = _encode_supports(model, dataset_spec, index.train, scaling, all_names, progress)
    _check_resized_supports(views, index.train, {dataset_spec.classes[c]: c for c in new_ids}, len(names))
    replay = unpack_replay(model.replay)
    update = UpdateMetadata(classes=len(new_ids))
    head = _train_head(model, update, views, replay, training, seed, progress)

    network = Segmenter(model.network.backbone, model.network.decoder, head.eval())
    changes = {
        "classes": classes,
        "additions": [*metadata.additions, update],
        "scaling": replace(scaling, bands=metadata.scaling.bands or scaling.bands),
        "support_digests": tuple(dict.fromkeys([*metadata.support_digests, *digests])),
    }
    # Later updates replay these classes too, so they must not be labelled background in the old images.
    channels = [0, *range(len(names), len(classes))]
    new_replay = [
        view._replace(labels=_relabel_background(view, head, channels, model.predictor.align_corners))
        for view in replay
    ]
    # Of a support, only the new classes are sure not to hide a later one.
    new_replay += [
        view._replace(labels=np.where(view.labels < len(names), np.uint8(IGNORE), view.labels))
        for view in views[::2]
    ]
    return Model(
        metadata.model_copy(update=changes | {"origin": None}),
        network,
        pack_replay(new_replay) if replay else {},
    )


def _train_head(
    model: Model,
    update: UpdateMetadata,
    supports: list[EncodedView],
    replay: list[EncodedView],
    training: UpdateSettings,
    seed: int,
    progress: ProgressCallback,
) -> Head:
    predictor, metadata, spec = model.predictor, model.metadata, METHODS[ADAPT_METHOD].update
    assert spec is not None
    predictor.runtime.seed_generators(seed)
    head = networks.add_novel_classes(model.network.head, update)
    inputs = ReplayInputs(
        supports,
        replay,
        len(metadata.classes),
        not metadata.hidden_background,
        predictor.precision,
        predictor.align_corners,
    )
    loader, step_count, objective = prepare_replay_update(
        head, spec, inputs, training, seed, predictor.runtime
    )

    def report_step(done: int) -> None:
        progress("Adapting", done, step_count)

    network = Segmenter(None, None, head).train()
    steps = fit_model(network, loader, step_count, training, objective, LossHistory("adapt"), report_step)
    run_concurrently([lambda stream_index: steps], predictor.runtime)
    return head


def _resolve_training(assignments: Sequence[str]) -> UpdateSettings:
    unused_prefixes = ("update.min_area", "update.snapshots", "update.scope")
    for assignment in assignments:
        if not assignment.startswith("update.") or assignment.startswith(unused_prefixes):
            raise InputError(f"Cannot set {assignment}: adapting has only the update settings of training.")
    experiment = resolve(None, assignments, recipe="lite", methods=ADAPT_METHOD)
    experiment.check_settings_are_read([ADAPT_METHOD])
    return experiment.resolve_method(ADAPT_METHOD).update


def _check_supports(
    dataset_spec: DatasetSpec, supports: Split, new_ids: Sequence[int], free_row_count: int
) -> None:
    if not new_ids:
        raise InputError(
            f"The model already has every class of {dataset_spec.title}. Name a new one under classes."
        )
    if not 0 < len(supports) <= MAX_SUPPORTS:
        raise InputError(f"Give 1 to {MAX_SUPPORTS} supports under train, not {len(supports)}.")
    if absent := [dataset_spec.classes[c] for c in new_ids if not supports.areas[:, c].any()]:
        raise InputError(
            f"No support shows {', '.join(absent)}. Add a mask of it, or take it out of classes."
        )
    if len(new_ids) > free_row_count:
        raise InputError(
            f"The model has room for {max(free_row_count, 0)} more classes. "
            "Train one with a higher encoder.width."
        )


def _check_resized_supports(
    views: Sequence[EncodedView], supports: Split, class_ids: Mapping[str, int], first_channel: int
) -> None:
    """Raises `InputError` if resizing removed a new class from all supports, and warns if from some."""
    height, width = views[0].labels.shape
    for channel, (name, class_id) in enumerate(class_ids.items(), start=first_channel):
        is_kept = np.array([(view.labels == channel).any() for view in views]).reshape(-1, 2).any(1)
        if lost := np.flatnonzero((supports.areas[:, class_id] > 0) & ~is_kept).tolist():
            message = (
                f"{name} is too small in {', '.join(supports.samples[image].image for image in lost[:5])}: "
                f"no pixel of it remains at the model's input size of {width}x{height}. "
                "Crop the support around it, and predict with --tile."
            )
            if not is_kept.any():
                raise InputError(message)
            _logger.warning(message)


@torch.no_grad()
def _encode_supports(
    model: Model,
    dataset_spec: DatasetSpec,
    supports: Split,
    scaling: PixelScaling,
    names: Sequence[str],
    progress: ProgressCallback,
) -> tuple[list[EncodedView], list[str]]:
    """Returns each support and then its mirror image, with labels as channels, and each photo's digest."""

    def encode_pixels(pixels: Tensor) -> Tensor:
        return model.predictor.encode_images(pixels[0].permute(1, 2, 0).numpy()).features

    table = np.full(IGNORE + 1, IGNORE, np.uint8)
    table[: len(dataset_spec.classes)] = [0, *map(names.index, dataset_spec.classes[1:])]
    known_count = len(model.metadata.classes)
    # What the supports call background may be any class that they do not label.
    channels = [
        c
        for c in range(known_count)
        if names[c] not in dataset_spec.classes[1:] and (c or not model.metadata.hidden_background)
    ]
    views, digests = [], []
    for image in range(len(supports)):
        photo, labels = supports.read_sample(image, scaling)
        digests.append(compute_pixel_digest(photo))
        for view in encode_mirrored_views(photo, table[labels], model.view_transform, encode_pixels):
            completed = _relabel_background(
                view, model.network.head, channels or [0], model.predictor.align_corners
            )
            views.append(view._replace(labels=completed))
        progress("Encoding supports", image + 1, len(supports))
    return views, digests


@torch.no_grad()
def _relabel_background(
    view: EncodedView, head: Head, channels: Sequence[int], align_corners: bool
) -> np.ndarray:
    """Returns the view's labels, with the background replaced by the head's choice of `channels`."""
    device = head.class_vectors().device
    logits = head(view.maps[0][None].to(device).float().permute(0, 3, 1, 2))[0, channels]
    grid = Grid((len(view.labels), view.labels.shape[1]), align_corners)
    predicted = grid.argmax(logits, torch.tensor(channels, dtype=torch.uint8, device=device))
    return np.where(view.labels == 0, predicted.cpu().numpy(), view.labels)
