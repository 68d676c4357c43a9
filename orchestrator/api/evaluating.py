"""Scores a model on a dataset's validation images, at their original size."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from orchestrator.api.classes import find_class_ids, match_dataset_classes
from orchestrator.api.data import ignore_progress, open_dataset
from orchestrator.api.model import Model, PathLike
from orchestrator.errors import InputError
from orchestrator.evaluation import metrics
from orchestrator.evaluation.scoring import ModelGroup, Query, Scorer
from popseg_datasets.duplicates import compute_pixel_digest
from popseg_datasets.index import Split
from popseg_datasets.source import IGNORE, ProgressCallback
from popseg_models.segmenter import Segmenter

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """Metrics in percent. The IoU of a class that neither occurs nor is predicted is None."""

    miou: float
    macc: float
    iou: dict[str, float | None]
    unscored: list[str]
    """The dataset's classes whose pixels were ignored."""
    images: int
    classes: list[str]
    confusion: list[list[int]]
    """Pixel counts by true class and then predicted class, in the order of `classes`."""
    excluded_images: Sequence[str] = ()
    """The validation images that were skipped as supports of the model or as unreadable."""


def evaluate(
    model: Model,
    dataset: PathLike,
    *,
    data_root: PathLike | None = None,
    without: Iterable[str] = (),
    skip_unreadable: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> Scores:
    """Returns the scores of `model` on the validation split of `dataset`, matching classes by name.

    Pixels of classes that the model lacks, or that `without` names, are ignored. If the dataset has a
    background, predictions of a class that it lacks count as background. Images that `adapt` used as supports
    are not scored. `skip_unreadable` has the meaning of the setting `data.skip_unreadable`.
    """
    dataset_spec, index = open_dataset(
        dataset, data_root, progress, skip_unreadable=skip_unreadable, bands=model.metadata.scaling.bands
    )
    dataset_spec, val = match_dataset_classes(dataset_spec, model.metadata.classes), index.val
    class_names = [model_class.name for model_class in model.metadata.classes]
    excluded_ids = find_class_ids(without, dataset_spec)
    if not len(val):
        raise InputError(f"{dataset_spec.title} has no validation images. Add val to its file.")
    scored_ids = [
        class_id
        for class_id, name in enumerate(dataset_spec.classes)
        if name in model.classes.values()
        and (class_id or dataset_spec.has_background)
        and class_id not in excluded_ids
    ]
    if not any(scored_ids):
        raise InputError(
            f"The model has none of the classes of {dataset_spec.title}. "
            f"Its classes are {', '.join(class_names)}."
        )
    scored_channels = [class_names.index(dataset_spec.classes[class_id]) for class_id in scored_ids]
    channel_table = np.full(IGNORE + 1, IGNORE, np.uint8)
    channel_table[scored_ids] = scored_channels

    confusion, support_names = _compute_confusion(model, val, channel_table, progress)
    if len(support_names) == len(val):
        raise InputError(
            f"Every validation image of {dataset_spec.title} was a support of the model. Add other images."
        )
    if support_names:
        _logger.warning("Not scored, as they were supports of the model: %s.", ", ".join(support_names))
    if dataset_spec.has_background:  # The dataset labels every class that it lacks as background.
        merged_channels = [c for c, name in enumerate(class_names) if c and name not in dataset_spec.classes]
        confusion[:, 0] += confusion[:, merged_channels].sum(1)
        confusion[:, merged_channels] = 0

    counts = metrics.count_class_pixels(confusion)[:, scored_channels]
    if not counts[1].any():
        raise InputError(
            f"No validation image of {dataset_spec.title} shows a class of the model. Check its masks."
        )
    iou = metrics.compute_iou(counts)
    return Scores(
        miou=float(metrics.average_classes(iou)),
        macc=float(metrics.average_classes(metrics.compute_accuracy(counts))),
        iou={
            class_names[channel]: None if np.isnan(value) else float(value)
            for channel, value in zip(scored_channels, iou, strict=True)
        },
        unscored=[
            name
            for class_id, name in enumerate(dataset_spec.classes)
            if class_id not in scored_ids and val.areas[:, class_id].any()
        ],
        images=len(val) - len(support_names),
        classes=class_names,
        confusion=confusion.tolist(),
        excluded_images=[*support_names, *index.skipped],
    )


@torch.no_grad()
def _compute_confusion(
    model: Model, val: Split, channel_table: np.ndarray, progress: ProgressCallback
) -> tuple[np.ndarray, list[str]]:
    """Returns the confusion matrix by channel, and the names of the images skipped as supports of `model`.

    `channel_table` maps each class id of `val` to a channel of `model`, or to `IGNORE`.
    """
    predictor, metadata = model.predictor, model.metadata
    group = ModelGroup("model", [Segmenter(None, None, model.network.head)])
    scorer = Scorer(
        [group], range(len(metadata.classes)), predictor.runtime, hides_background=predictor.hides_background
    )
    scaling, support_names = metadata.choose_scaling(val.scaling), []
    for image_index, sample in enumerate(val.samples):
        photo, labels = val.read_sample(image_index, scaling)
        progress("Evaluating", image_index + 1, len(val))
        if metadata.support_digests and compute_pixel_digest(photo) in metadata.support_digests:
            support_names.append(sample.name)
            continue
        encoded, grid = predictor.encode_photo(photo)
        labels = channel_table[labels]
        with predictor.runtime.autocast(predictor.precision):
            scorer.score_batch([Query(image_index, sample.name, torch.from_numpy(labels), grid)], encoded)
    return scorer.read_confusions()[0], support_names
