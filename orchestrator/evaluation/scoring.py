"""Scores batches of images with one or more heads, without device synchronization.

A sweep scores all heads of a base model together. `api.evaluate` scores the head of one model.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.evaluation.confusion import ConfusionMatrices
from orchestrator.evaluation.examples import shrink_masks
from orchestrator.runtime.device import Runtime
from popseg_datasets.source import IGNORE
from popseg_models.head import EncoderOutput, Head
from popseg_models.ops.upsampling import GPU_MAX_LOGITS, Grid, raise_if_nonfinite
from popseg_models.segmenter import Segmenter

_MAX_STACKED_LOGITS = 1 << 27
_MAX_CHUNK_PIXELS = 1 << 21  # Counting allocates at least 8 bytes per pixel, so large images are chunked.


class Query(NamedTuple):
    """The ground truth of one image to score."""

    image_index: int
    name: str
    truth: Tensor
    """The class ids [H, W], in host memory."""
    grid: Grid
    novel_class_ids: frozenset[int] = frozenset()
    """The novel classes that occur in `truth`."""


class ModelGroup(NamedTuple):
    """Models whose scores are stored together. If one of them fails, the whole group fails."""

    key: str
    models: list[Segmenter]
    """The snapshots, if any, followed by the final model."""
    support_names: Collection[str] = ()
    """The names of the images that are excluded from this group's scores."""
    guard: Callable[[], AbstractContextManager[object]] = nullcontext
    """Wraps each computation of the group. If it suppresses an exception, the other groups continue."""


class _DeviceQuery(NamedTuple):
    """A `Query` whose tensors are on the device."""

    image_index: int
    novel_class_ids: frozenset[int]
    grid: Grid
    truth: Tensor
    row_offsets: Tensor | None
    """The result of `compute_row_offsets`, shared by all heads. None if the image is counted in chunks."""
    weights: Tensor
    """[heads]: 0 for a head that has this image as a support, and otherwise 1."""


class Scorer:
    """Accumulates a confusion matrix for each model of `groups`.

    `channel_class_ids` is the class id of each logit channel. The classes of `novel_class_ids` also get
    one-way counts, and the images of `example_images` get thumbnails. With `hides_background`, channel 0 is
    never predicted, as in `Predictor`.
    """

    def __init__(
        self,
        groups: Sequence[ModelGroup],
        channel_class_ids: Sequence[int],
        runtime: Runtime,
        *,
        novel_class_ids: Sequence[int] = (),
        example_images: Sequence[int] = (),
        hides_background: bool = False,
    ) -> None:
        self._runtime, self._hides_background = runtime, hides_background
        self._novel_class_ids, self._example_images = novel_class_ids, example_images
        self._heads = [(group, model) for group in groups for model in group.models]
        end_indices = itertools.accumulate(len(group.models) for group in groups)
        self._group_by_final_head = {end - 1: group for end, group in zip(end_indices, groups, strict=True)}
        head_count, device = len(self._heads), runtime.device
        self._class_ids = torch.tensor(channel_class_ids, dtype=torch.uint8, device=device)
        self._confusions = ConfusionMatrices(head_count, len(channel_class_ids), device)
        self._one_way = torch.zeros(head_count, len(novel_class_ids), 2, dtype=torch.int64, device=device)
        self._nonfinite = torch.zeros(head_count, dtype=torch.bool, device=device)
        self._thumbnails: dict[str, Tensor] = {}
        self._failed_keys: set[str] = set()
        self._stacked_logits: dict[int, Tensor] = {}
        """The logits of consecutive heads, by head index. A GPU upsamples them together."""

    def score_batch(self, queries: Sequence[Query], encoded: EncoderOutput) -> None:
        """Counts the predictions of every group that has not failed. `encoded` has one item per query."""
        batch = self._upload_queries(queries)
        for head_index, (group, _) in enumerate(self._heads):
            if group.key not in self._failed_keys and not self._try_score_head(head_index, encoded, batch):
                self._failed_keys.add(group.key)
        self._count_stacked_logits(batch)

    def _try_score_head(self, head_index: int, encoded: EncoderOutput, batch: Sequence[_DeviceQuery]) -> bool:
        """Returns False if the guard of the head's group suppressed an exception."""
        group, model = self._heads[head_index]
        with group.guard():
            if model.decoder is not None:
                encoded = model.decode_maps(encoded.maps)
            self._score_head(head_index, model.head, encoded, batch)
            return True
        return False

    def _score_head(
        self, head_index: int, head: Head, encoded: EncoderOutput, batch: Sequence[_DeviceQuery]
    ) -> None:
        if self._hides_background or type(head).predict is Head.predict:
            logits = head.compute_logits(encoded)
            if logits.shape[1] > len(self._class_ids):
                raise ValueError(
                    f"its head returns {logits.shape[1]} logits, for {len(self._class_ids)} classes"
                )
            if not self._can_stack(head_index, logits):
                self._count_stacked_logits(batch)
            self._stacked_logits[head_index] = logits
            if logits.is_cpu:  # A CPU upsamples only the classes that this one head can predict.
                self._count_stacked_logits(batch)
        else:
            grids = [query.grid._replace(nonfinite_flag=self._nonfinite[head_index]) for query in batch]
            for query, predicted in zip(batch, head.predict(encoded, grids, self._class_ids), strict=True):
                self._count_predictions(head_index, predicted[None], query)
        needs_one_way = self._novel_class_ids and head_index in self._group_by_final_head
        if needs_one_way and (margins := head.compute_one_way_margins(encoded)) is not None:
            for query, query_margins in zip(batch, margins, strict=True):
                self._count_one_way(head_index, query_margins, query)

    def _can_stack(self, head_index: int, logits: Tensor) -> bool:
        previous_logits = self._stacked_logits.get(head_index - 1)
        is_within_limit = (len(self._stacked_logits) + 1) * logits.numel() <= _MAX_STACKED_LOGITS
        return is_within_limit and previous_logits is not None and previous_logits.shape == logits.shape

    def _upload_queries(self, queries: Sequence[Query]) -> list[_DeviceQuery]:
        is_scored = [[query.name not in group.support_names for group, _ in self._heads] for query in queries]
        batch_weights = self._runtime.move_to_device(torch.tensor(is_scored, dtype=torch.int64))
        batch = []
        for query, weights in zip(queries, batch_weights, strict=True):
            truth = self._runtime.move_to_device(query.truth)
            is_chunked = truth.numel() > _MAX_CHUNK_PIXELS
            row_offsets = None if is_chunked else self._confusions.compute_row_offsets(truth)
            batch.append(
                _DeviceQuery(
                    query.image_index, query.novel_class_ids, query.grid, truth, row_offsets, weights
                )
            )
        return batch

    def _count_stacked_logits(self, batch: Sequence[_DeviceQuery]) -> None:
        stacked, self._stacked_logits = self._stacked_logits, {}
        if not stacked:
            return
        batch_logits, class_ids = torch.stack(list(stacked.values()), dim=1), self._class_ids
        if self._hides_background:
            batch_logits, class_ids = batch_logits[:, :, 1:], class_ids[1:]
        for query, logits in zip(batch, batch_logits, strict=True):
            head_count = max(GPU_MAX_LOGITS // (logits.shape[1] * query.truth.numel()), 1)
            for first_head, chunk in zip(itertools.count(min(stacked), head_count), logits.split(head_count)):
                nonfinite_flag = self._nonfinite[first_head : first_head + len(chunk)]
                grid = query.grid._replace(nonfinite_flag=nonfinite_flag)
                self._count_predictions(first_head, grid.argmax(chunk, class_ids), query)

    def _count_predictions(self, first_head: int, predictions: Tensor, query: _DeviceQuery) -> None:
        heads = slice(first_head, first_head + len(predictions))
        if query.row_offsets is not None:
            self._confusions.add_predictions(heads, query.row_offsets, predictions, query.weights[heads])
        else:
            truth_chunks = query.truth.flatten().split(_MAX_CHUNK_PIXELS)
            predicted_chunks = predictions.flatten(1).split(_MAX_CHUNK_PIXELS, dim=1)
            for truth, predicted in zip(truth_chunks, predicted_chunks, strict=True):
                row_offsets = self._confusions.compute_row_offsets(truth)
                self._confusions.add_predictions(heads, row_offsets, predicted, query.weights[heads])
        if query.image_index in self._example_images:
            example_index = self._example_images.index(query.image_index)
            for head_index, thumbnail in enumerate(shrink_masks(predictions), start=first_head):
                if group := self._group_by_final_head.get(head_index):
                    self._thumbnails[f"{group.key}/prediction{example_index}"] = thumbnail

    def _count_one_way(self, head_index: int, margins: Tensor, query: _DeviceQuery) -> None:
        """Adds the intersection and union of the binary mask of each novel class that `query` contains."""
        for novel_index, class_id in enumerate(self._novel_class_ids):
            if class_id in query.novel_class_ids:
                is_true = query.truth == class_id
                is_predicted = (query.grid.upsample(margins[novel_index]) > 0) & (query.truth != IGNORE)
                counts = torch.stack([(is_predicted & is_true).sum(), (is_predicted | is_true).sum()])
                self._one_way[head_index, novel_index].add_(counts * query.weights[head_index])

    def read_confusions(self) -> np.ndarray:
        """Returns the counts [heads, true class, predicted class].

        Raises `FloatingPointError` if the logits of any head were not finite.
        """
        raise_if_nonfinite(self._nonfinite)
        return self._confusions.read_counts()

    def read_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays of a shard, named `group key/name`. A failed group has no `confusion`."""
        arrays = {name: thumbnail.cpu().numpy() for name, thumbnail in self._thumbnails.items()}
        confusions, one_way = self._confusions.read_counts(), self._one_way.cpu().numpy()
        for final_head, group in self._group_by_final_head.items():
            heads = slice(final_head + 1 - len(group.models), final_head + 1)
            if group.key not in self._failed_keys:
                with group.guard():
                    raise_if_nonfinite(self._nonfinite[heads])
                    vectors = group.models[-1].head.class_vectors()
                    arrays[f"{group.key}/cosines"] = (vectors @ vectors.T).half().cpu().numpy()
                    arrays[f"{group.key}/one_way"] = one_way[final_head]
                    arrays[f"{group.key}/confusion"] = confusions[heads]
        return arrays
