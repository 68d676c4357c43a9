"""Metrics, in percent, from confusion matrices [..., true class, predicted class]."""

import numpy as np

from orchestrator.config.protocols import Protocol


def compute_percent(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(
        100.0 * numerator, denominator, out=np.full(np.shape(denominator), np.nan), where=denominator > 0
    )


def count_class_pixels(confusion: np.ndarray) -> np.ndarray:
    """Returns the counts [3, ..., K] of each class's correct, true and predicted pixels."""
    return np.stack([confusion.diagonal(axis1=-2, axis2=-1), confusion.sum(-1), confusion.sum(-2)])


def compute_iou(counts: np.ndarray) -> np.ndarray:
    """Returns each class's IoU, or NaN for a class that neither occurs nor is predicted."""
    correct, true, predicted = counts
    return compute_percent(correct, true + predicted - correct)


def compute_accuracy(counts: np.ndarray) -> np.ndarray:
    """Returns each class's recall, or NaN for a class that does not occur."""
    return compute_percent(counts[0], counts[1])


def average_classes(values: np.ndarray, is_selected: np.ndarray | bool = True) -> np.ndarray:
    """Returns the mean of `values` over the classes of `is_selected`, ignoring NaN."""
    is_counted = is_selected & ~np.isnan(values)
    return compute_percent(np.where(is_counted, values, 0).sum(-1), 100 * is_counted.sum(-1))


def compute_harmonic_mean(base: np.ndarray, novel: np.ndarray) -> np.ndarray:
    return 2 * base * novel / np.maximum(base + novel, np.finfo(float).tiny)


def summarize_scores(
    counts: np.ndarray, is_novel: np.ndarray, protocol: Protocol, has_background: bool
) -> dict[str, np.ndarray]:
    """Returns each trial's scores, from `counts` [3, trials, K] and the mask `is_novel` [trials, K]."""
    counts = counts.copy()
    counts[..., 0] *= has_background
    is_few_shot, iou = np.asarray(is_novel.any(axis=1)), compute_iou(counts)
    is_base = ~is_novel & is_few_shot[:, None]
    is_base[:, 0] &= protocol.background_in_base
    base, novel = average_classes(iou, is_base), average_classes(iou, is_novel)
    return {
        "base_miou": base,
        "novel_miou": novel,
        "total_miou": np.where(
            protocol.total_of_groups & is_few_shot, (base + novel) / 2, average_classes(iou)
        ),
        "harmonic_miou": compute_harmonic_mean(base, novel),
        "macc": average_classes(compute_accuracy(counts)),
    }
