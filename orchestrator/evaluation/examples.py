"""Selects and downscales the validation images for the report's figures."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from popseg_datasets.folds import Fold

_EXAMPLE_COUNT = 6
_THUMBNAIL_SIZE = 192


def select_example_images(areas: np.ndarray, fold: Fold) -> list[int]:
    """Returns image indices, round-robin over the classes, from each class's upper quartile of area down.

    The selection depends only on the label `areas` [images, classes], never on predictions.
    """
    class_ids: Sequence[int] = fold.novel or np.argsort(-areas.sum(0), kind="stable").tolist()
    queues = []
    for class_id in class_ids[:_EXAMPLE_COUNT]:
        images_by_area = np.argsort(-areas[:, class_id], kind="stable")[
            : np.count_nonzero(areas[:, class_id])
        ]
        queues.append(images_by_area[len(images_by_area) // 4 :].tolist())
    interleaved = (queue[rank] for rank in range(_EXAMPLE_COUNT) for queue in queues if rank < len(queue))
    return list(dict.fromkeys(interleaved))[:_EXAMPLE_COUNT]


def _get_thumbnail_shape(shape: Sequence[int]) -> list[int]:
    factor = min(1, _THUMBNAIL_SIZE / max(shape))
    return [max(1, round(side * factor)) for side in shape]


def shrink_photo(photo: np.ndarray) -> np.ndarray:
    return cv2.resize(photo, _get_thumbnail_shape(photo.shape[:2])[::-1], interpolation=cv2.INTER_AREA)


def shrink_masks(masks: Tensor) -> Tensor:
    """Returns uint8 [N, h, w] from `masks` [N, H, W], on their device."""
    return F.interpolate(masks[None].byte(), _get_thumbnail_shape(masks.shape[1:]), mode="nearest-exact")[0]
