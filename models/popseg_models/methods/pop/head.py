"""Projection onto Orthogonal Prototypes (Liu et al., CVPR 2023)."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popseg_models.head import EncoderOutput, Head, HeadInputSpec, draw_orthonormal_rows
from popseg_models.ops import losses
from popseg_models.ops.cross_entropy import IGNORE
from popseg_models.ops.losses import Objective, Target
from popseg_models.ops.upsampling import Grid, find_first_maximum

_MAX_SPARSE_FRACTION = 0.97  # Above this fraction of labelled cells, skipping the others saves no time.


class Classifier(nn.Module):
    """The shared classifier g. With ReLUs and no biases, g(a u) = a g(u) for every a >= 0."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, hidden, bias=False)
        self.second = nn.Linear(hidden, hidden, bias=False)
        self.last = nn.Linear(hidden, 1, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return self._apply_remaining_layers(self.first(vectors))

    def score_projections(self, a: Tensor, u: Tensor) -> Tensor:
        """Returns g of Eq. 2's projections a u, where a = f . u, as relu(a) g(u) + relu(-a) g(-u).

        This form evaluates g on 2K vectors in total instead of K vectors per pixel.
        """
        hidden = self.first(u)
        positive_scores, negative_scores = self._apply_remaining_layers(torch.stack([hidden, -hidden]))[
            ..., 0
        ]
        return a * torch.where(a > 0, positive_scores, -negative_scores)

    def score_residual(self, f: Tensor, u: Tensor) -> Tensor:
        """Returns g of Eq. 5 and 7's residual f - (f u^T) u.

        The residual is linear in f, so the projection is folded into the first layer's weight.
        """
        with torch.autocast(f.device.type, enabled=False):
            weight = self.first.weight - (self.first.weight @ u.T) @ u
        if not f.is_cpu or torch.is_autocast_enabled("cpu") or not torch.is_grad_enabled():
            return self._apply_remaining_layers(F.linear(f, weight)).float()
        scores = _InPlaceClassifier.apply(f.flatten(0, -2), weight, self.second.weight, self.last.weight)
        return scores.view(*f.shape[:-1], 1)

    def _apply_remaining_layers(self, hidden: Tensor) -> Tensor:
        return self.last(self.second(hidden.relu_()).relu_())


class _InPlaceClassifier(torch.autograd.Function):
    """The classifier on features [N, C], with a backward pass that overwrites the saved activations.

    Autograd would allocate three more tensors of that size, which takes 10% of an update's time on a CPU.
    """

    @staticmethod
    def forward(ctx: Any, f: Tensor, first: Tensor, second: Tensor, last: Tensor) -> Tensor:
        first_output = (f @ first.T).relu_()
        second_output = (first_output @ second.T).relu_()
        ctx.save_for_backward(f, first, second, last, first_output, second_output)
        return second_output @ last.T

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        f, first, second, last, first_output, second_output = ctx.saved_tensors
        grad_last = grad_outputs[0].T @ second_output
        # The gradient at the second layer's output, without the factor `last`.
        grad_second_output = second_output.sign_().mul_(grad_outputs[0])
        grad_second = last.T * (grad_second_output.T @ first_output)
        grad_first_output = first_output.sign_().mul_(grad_second_output @ (last.T * second))
        return (
            grad_first_output @ first if ctx.needs_input_grad[0] else None,
            grad_first_output.T @ f,
            grad_second,
            grad_last,
        )


class Phase(nn.Module):
    """The prototypes that one training phase adds, and the classifier that scores them."""

    def __init__(
        self, prototypes: Tensor, background: Tensor | None, classifier: Classifier, *, fixed: bool
    ) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(prototypes, requires_grad=not fixed)
        self.background = None if background is None else nn.Parameter(background, requires_grad=not fixed)
        self.classifier = classifier


class PopHead(Head):
    """Scores the projections of features onto prototypes. The newest phase scores the background.

    With `residual`, the background is the residual of the projections. Otherwise it has a prototype.
    With `fixed`, all phases take their prototypes from one frozen orthonormal set.
    """

    unused: Tensor
    """With `fixed`, the orthonormal rows that are reserved for later phases."""

    def __init__(self, width: int, classes: int, *, hidden: int, residual: bool, fixed: bool) -> None:
        super().__init__()
        self.fixed = fixed
        rows = draw_orthonormal_rows(width if fixed else classes, width)
        self.register_buffer("unused", rows[classes:].clone())
        background = None if residual else rows[:1].clone()
        base_phase = Phase(rows[1:classes].clone(), background, Classifier(width, hidden), fixed=fixed)
        self.phases = nn.ModuleList([base_phase])

    @property
    def _phases(self) -> list[Phase]:
        return cast(list[Phase], list(self.phases))

    def add_classes(self, novel_count: int) -> None:
        previous = self._phases[-1]
        if self.fixed:
            prototypes, self.unused = self.unused[:novel_count].clone(), self.unused[novel_count:].clone()
        else:
            prototypes = draw_orthonormal_rows(novel_count, previous.prototypes.shape[1]).to(
                previous.prototypes.device
            )
        background = None if previous.background is None else previous.background.detach().clone()
        classifier = copy.deepcopy(previous.classifier).requires_grad_()
        self.requires_grad_(False)
        self.phases.append(Phase(prototypes, background, classifier, fixed=self.fixed))

    @torch.no_grad()
    def initialize_prototypes(self, directions: Tensor) -> None:
        """Aligns the newest prototypes with the last rows of `directions`, and adjusts g to match.

        Afterwards, g scores each new prototype like the highest-scoring one of the previous phase. With the
        paper's random initialization, g(u) can start negative, and its ReLUs can die as it rises to zero.
        """
        *_, previous, newest = self._phases
        u, g = newest.prototypes, newest.classifier
        if not self.fixed:
            new_directions, old_vectors = directions[-len(u) :], self.class_vectors()[: -len(u)]
            u.copy_(F.normalize(new_directions - new_directions @ old_vectors.T @ old_vectors, dim=1))
        candidates = F.normalize(torch.cat([previous.prototypes, -previous.prototypes]), dim=1)
        reference = candidates[g(candidates).argmax()]
        g.first.weight += (g.first(reference) - g.first(u)).T @ torch.linalg.pinv(u.T)

    def class_vectors(self) -> Tensor:
        newest = self._phases[-1]
        background = (
            torch.zeros_like(newest.prototypes[:1]) if newest.background is None else newest.background
        )
        return F.normalize(torch.cat([background, *(phase.prototypes for phase in self._phases)]), dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return self._score_features(features.permute(0, 2, 3, 1), self.class_vectors()).permute(0, 3, 1, 2)

    def _score_features(self, f: Tensor, u: Tensor) -> Tensor:
        """Returns logits [..., K] for features `f` [..., C] and class vectors `u` [K, C]."""
        phases = self._phases
        newest = phases[-1]
        split_sizes = [1, *(len(phase.prototypes) for phase in phases)]
        with torch.autocast(f.device.type, enabled=False):
            a, directions = F.linear(f.float(), u).split(split_sizes, dim=-1), u.split(split_sizes)
            logits = [
                phase.classifier.score_projections(a[index], directions[index])
                for index, phase in enumerate(phases, start=1)
            ]
            if newest.background is not None:
                logits.insert(0, newest.classifier.score_projections(a[0], directions[0]))
        if newest.background is None:
            logits.insert(0, newest.classifier.score_residual(f, u[1:]))
        return torch.cat(logits, dim=-1)

    def losses(self, encoded: EncoderOutput, target: Target, objective: Objective) -> dict[str, Tensor]:
        features, u = encoded.features, self.class_vectors()
        first_new_channel = len(u) - len(self._phases[-1].prototypes)
        labels, grid = target.grid_labels, target.grid
        logits = _compute_labelled_logits(partial(self._score_features, u=u), features, labels, grid)
        if objective.relabel:
            pair_count = len(labels) // 2
            relabelled = relabel_background(
                logits[pair_count:].detach(), labels[pair_count:], grid, first_new_channel
            )
            labels = torch.cat([labels[:pair_count], relabelled])
        terms = {"cross_entropy": losses.compute_cross_entropy(logits, labels, grid, objective)}
        if objective.has_orthogonality:
            new_vectors = (
                u[first_new_channel:]
                if self._phases[-1].background is None
                else torch.cat([u[:1], u[first_new_channel:]])
            )
            with torch.autocast(u.device.type, enabled=False):
                terms["orthogonality"] = objective.orthogonality * losses.compute_orthogonality_loss(
                    new_vectors, u[1:first_new_channel]
                )
        if contrast := objective.contrast:
            term = losses.compute_class_mean_contrast(features, target.labels, u[1:], contrast, first_class=1)
            terms["contrast"] = contrast.weight * term
        return terms


def build(input_spec: HeadInputSpec, *, hidden: int | None, residual: bool, fixed: bool) -> PopHead:
    hidden = hidden or input_spec.default_hidden
    return PopHead(input_spec.width, input_spec.base_classes, hidden=hidden, residual=residual, fixed=fixed)


def _compute_labelled_logits(
    compute_logits: Callable[[Tensor], Tensor], features: Tensor, labels: Tensor, grid: Grid
) -> Tensor:
    """Returns logits [B, K, h, w]. On a CPU, cells that affect no labelled pixel may be left at zero."""
    f = features.permute(0, 2, 3, 1)
    if f.is_cpu:  # On a GPU, counting the cells would synchronize with the host.
        cell_indices = grid.project_onto_cells(labels != IGNORE, features).flatten().nonzero()[:, 0]
        if len(cell_indices) < _MAX_SPARSE_FRACTION * f[..., 0].numel():
            labelled_logits = compute_logits(f.flatten(0, 2).index_select(0, cell_indices))
            logits = labelled_logits.new_zeros(f[..., 0].numel(), labelled_logits.shape[1]).index_copy_(
                0, cell_indices, labelled_logits
            )
            return logits.unflatten(0, f.shape[:3]).permute(0, 3, 1, 2)
    return compute_logits(f).permute(0, 3, 1, 2)


def relabel_background(logits: Tensor, labels: Tensor, grid: Grid, first_novel_channel: int) -> Tensor:
    """Returns `labels` with each background pixel set to the argmax of background and novel `logits`.

    This is the pseudo-labelling of base images in Section 3.4.
    """
    best_indices = find_first_maximum(
        grid.upsample(torch.cat([logits[:, :1], logits[:, first_novel_channel:]], dim=1)), dim=1
    )
    return torch.where((labels == 0) & (best_indices > 0), best_indices + (first_novel_channel - 1), labels)
