"""Base-Class Mining (Sakai et al., NeurIPS 2024): novel classes are split off base classes."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from popseg_models.head import EncoderOutput, Head, Supports
from popseg_models.methods.linear.head import LinearHead
from popseg_models.ops.cross_entropy import IGNORE
from popseg_models.ops.upsampling import Grid
from popseg_models.pooling import disable_autocast, downsample_labels

_FOLD_COUNT = 5
_ABSENT_CLASS_BIAS = -1e4  # The bias of a class with no training sample in an ensemble member.


class BcmHead(Head):
    """Fits logistic regressions that separate novel classes from the base class they are predicted as.

    Features are raised to `power`. `strengths` is the number of candidates for the inverse L2 penalty C.
    """

    owners: Tensor
    """For each novel class, the base class that the base model predicts most often on its supports."""
    rows: Tensor
    """The ensemble's weights [model_count, novel_count, C + 1], with the bias last.

    The negative class has logit 0. Model 0 is fitted to all shots, and model i to shot i alone.
    """

    def __init__(
        self, base: LinearHead, novel_count: int, shot_count: int, *, power: float, strengths: int
    ) -> None:
        super().__init__()
        self.base, self.power = base.requires_grad_(False), power
        self.strengths = np.logspace(-5, 5, strengths) if strengths > 1 else np.ones(1)
        self.register_buffer("owners", base.weight.new_zeros(novel_count, dtype=torch.long))
        model_count = 1 + shot_count if shot_count > 1 else 1
        width = base.weight.shape[1]
        self.register_buffer("rows", base.weight.new_zeros(model_count, novel_count, width + 1))

    def register(self, supports: Supports) -> None:
        base_count, shot_columns = len(self.base.weight), []
        for examples in supports:
            for shot_number, (encoded, target) in enumerate(examples, start=1):
                labels = downsample_labels(target.labels, encoded.features).flatten()
                predicted = self.base.compute_class_scores(encoded.features).argmax(1).flatten()
                cells = encoded.features.float().pow(self.power)[0].flatten(1).T
                columns = cells, labels - base_count, predicted, torch.full_like(labels, shot_number)
                shot_columns.append([column[labels != IGNORE].cpu().numpy() for column in columns])
        x, novel_labels, base_predictions, shot_numbers = map(np.concatenate, zip(*shot_columns, strict=True))
        class_predictions = (base_predictions[novel_labels == index] for index in range(len(self.owners)))
        owners = np.array([np.bincount(channels, minlength=1).argmax() for channels in class_predictions])

        rows = np.zeros(self.rows.shape, np.float32)
        rows[..., -1] = _ABSENT_CLASS_BIAS
        for base_class in np.unique(owners):
            y = np.where(np.isin(novel_labels, np.flatnonzero(owners == base_class)), novel_labels, -1)
            for model_index in range(len(rows)):
                indices = np.flatnonzero(shot_numbers == model_index) if model_index else np.arange(len(y))
                indices = balance_samples(y, indices)
                for novel_index, row in fit_classifier_rows(x[indices], y[indices], self.strengths).items():
                    rows[model_index, novel_index] = row
        self.owners.copy_(torch.from_numpy(owners))
        self.rows.copy_(torch.from_numpy(rows))

    @cached_property
    def _novel_indices_by_base_class(self) -> dict[int, Tensor]:
        """The novel class indices of each base class in `owners`, cached to avoid device synchronization."""
        return {
            base_class: (self.owners == base_class).nonzero()[:, 0]
            for base_class in self.owners.unique().tolist()
        }

    def predict(self, encoded: EncoderOutput, grids: Sequence[Grid], class_ids: Tensor) -> list[Tensor]:
        """Reclassifies only the pixels that the base model assigns to a class in `owners`."""
        model_count = len(self.rows)
        model_weights = F.pad(self.rows.new_ones(model_count - 1), (1, 0), value=max(model_count - 1, 1))
        with disable_autocast(encoded.features):
            rows = self.rows.flatten(0, 1)
            logits = F.conv2d(encoded.features.float().pow(self.power), rows[:, :-1, None, None], rows[:, -1])
            logits = logits.unflatten(1, (model_count, -1))
            base_probabilities = self.base.compute_class_scores(encoded.features).softmax(1)
            masks = [grid.argmax(p, class_ids) for grid, p in zip(grids, base_probabilities, strict=True)]
            for base_class, novel_indices in self._novel_indices_by_base_class.items():
                probabilities = F.pad(logits[:, :, novel_indices], (0, 0, 0, 0, 1, 0)).softmax(2)
                channels = F.pad(len(self.base.weight) + novel_indices, (1, 0), value=base_class)
                candidate_ids = class_ids[channels]
                for image_index, p in enumerate(torch.einsum("bmkhw,m->bkhw", probabilities, model_weights)):
                    refined_mask = grids[image_index].argmax(p, candidate_ids)
                    is_base_class = masks[image_index] == class_ids[base_class]
                    masks[image_index] = torch.where(is_base_class, refined_mask, masks[image_index])
        return masks

    def class_vectors(self) -> Tensor:
        return F.normalize(torch.cat([self.base.weight, self.rows[0, :, :-1]]), dim=1)


def balance_samples(y: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `indices` with the negatives (`y` = -1) subsampled to the size of the largest novel class."""
    negatives, positives = indices[y[indices] < 0], indices[y[indices] >= 0]
    selected = torch.randperm(len(negatives))[: np.bincount(y[positives], minlength=1).max()].numpy()
    return np.sort(np.concatenate([negatives[selected], positives]))


def fit_classifier_rows(x: np.ndarray, y: np.ndarray, strengths: np.ndarray) -> dict[int, np.ndarray]:
    """Fits an L2 logistic regression, and returns the weights and bias of each novel class in `y`.

    C is the value in `strengths` with the best cross-validated mean average precision. A tie goes to the
    value nearest to 1. The result is empty unless `y` has both negatives (-1) and a novel class.
    """
    from sklearn.exceptions import ConvergenceWarning  # A slow import that inference does not need.
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import average_precision_score
    from sklearn.model_selection import StratifiedKFold

    classes, counts = np.unique(y, return_counts=True)
    if len(classes) < 2 or classes[0] != -1:
        return {}
    with warnings.catch_warnings():
        # Fits with the largest candidates for C may not converge, but can still be scored.
        warnings.simplefilter("ignore", ConvergenceWarning)
        scores = np.zeros(len(strengths))
        can_split = np.isin(y, classes[counts >= _FOLD_COUNT])
        if (counts >= _FOLD_COUNT).sum() > 1 and len(strengths) > 1:
            split_x, split_y = x[can_split], y[can_split]
            for train_indices, test_indices in StratifiedKFold(_FOLD_COUNT).split(split_x, split_y):
                model = LogisticRegression(warm_start=True)
                one_hot = split_y[test_indices, None] == np.unique(split_y)
                for index, strength in enumerate(strengths):
                    model.set_params(alpha=1 / strength).fit(split_x[train_indices], split_y[train_indices])
                    probabilities = model.predict_proba(split_x[test_indices])
                    scores[index] += average_precision_score(one_hot, probabilities)
        best_strength = min(strengths[scores == scores.max()], key=lambda strength: abs(np.log(strength)))
        model = LogisticRegression(alpha=1 / best_strength).fit(x, y)
    rows = np.c_[model.coef_, model.intercept_]
    # With two classes, the authors use sigmoid(2 * decision_function).
    return dict(zip(classes[1:].tolist(), 2 * rows if len(classes) == 2 else rows[1:] - rows[0], strict=True))


adapt = BcmHead
