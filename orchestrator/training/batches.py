"""Builds each step's batch from a schedule of views. The host uploads indices, and the device gathers."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.config.settings import Precision, TrainingSettings
from orchestrator.features.frozen_encoder import convert_to_precision
from orchestrator.training.view_store import ViewStore
from popseg_datasets.schedules import BatchSchedule, ViewKey
from popseg_models.ops.distributed import get_rank_and_world_size
from popseg_models.ops.losses import Target
from popseg_models.ops.upsampling import Grid

_BLOCK_STEPS = 64


class _PlannedStep(NamedTuple):
    table: Tensor
    """A host tensor with one row per step of this step's block: its slots, label offsets and classes."""
    staged_keys: list[ViewKey]
    """The views that are not resident, in the order of their staging slots."""


class BatchLoader:
    """Loads this worker's slice of each batch. A batch is a pure function of `seed` and the step index."""

    def __init__(
        self,
        store: ViewStore,
        schedule: BatchSchedule,
        training: TrainingSettings,
        *,
        precision: Precision,
        align_corners: bool,
        seed: int,
        stream_index: int = 0,
    ) -> None:
        self.runtime, self.precision, self.seed = store.source.runtime, precision, seed
        self._store, self._schedule, self._align_corners = store, schedule, align_corners
        self._stride, self._first_staging_slot = (
            training.label_stride,
            store.get_first_staging_slot(stream_index),
        )
        rank, worker_count = get_rank_and_world_size()
        self._worker_slice = slice(rank, None, worker_count)
        keys, classes = schedule.get_batches(range(1))
        self._column_counts = [len(keys[0, self._worker_slice]), 2, classes.shape[1]]
        shape = _BLOCK_STEPS, sum(self._column_counts)
        self._table = torch.zeros(shape, dtype=torch.long, device=self.runtime.device)
        self._uploaded_table: Tensor | None = None

    def prefetch_batches(self, steps: range) -> Generator[Callable[[], None]]:
        """Yields for each step an idempotent function that uploads what `gather_batch` will read."""
        planned_steps, lookahead = itertools.tee(self._plan_steps(steps))
        staged_keys = (step.staged_keys for step in lookahead if step.staged_keys)
        with closing(self.runtime.prefetch_items(self._store.source.load_arrays, staged_keys)) as loaded:
            for step in planned_steps:
                yield partial(self._upload_batch, step.table, next(loaded) if step.staged_keys else None)

    def _plan_steps(self, steps: range) -> Iterator[_PlannedStep]:
        for start in range(steps.start - steps.start % _BLOCK_STEPS, steps.stop, _BLOCK_STEPS):
            block = range(start, min(start + _BLOCK_STEPS, steps.stop))
            keys, classes = self._schedule.get_batches(block)
            slots, staged_keys = zip(
                *map(self._assign_slots, keys[:, self._worker_slice].tolist()), strict=True
            )
            columns = np.array(slots), self._draw_offsets(block), classes
            table = self.runtime.pin_memory(torch.from_numpy(np.concatenate(columns, axis=1)))
            for step_keys in staged_keys[max(steps.start - start, 0) :]:
                yield _PlannedStep(table, step_keys)

    def _assign_slots(self, keys: list[list[int]]) -> tuple[list[int], list[ViewKey]]:
        slots, staged_keys = [], list[ViewKey]()
        for image_index, view_number, role in keys:
            if (slot := self._store.resident_slots.get(key := (image_index, view_number, role))) is None:
                slot = self._first_staging_slot + len(staged_keys)
                staged_keys.append(key)
            slots.append(slot)
        return slots, staged_keys

    def _draw_offsets(self, steps: range) -> np.ndarray:
        """Returns lattice offsets [steps, 2], drawn so that every pixel is sampled with equal probability."""
        if self._stride == 1:
            return np.zeros((len(steps), 2), np.int64)
        return np.array(
            [np.random.default_rng([self.seed, 2, i]).integers(self._stride, size=2) for i in steps]
        )

    def _upload_batch(self, table: Tensor, staged_arrays: list[Tensor] | None) -> None:
        if table is not self._uploaded_table:
            self._table[: len(table)].copy_(table, non_blocking=True)
            self._uploaded_table = table
        if staged_arrays:
            self._store.write_slots(self._first_staging_slot, staged_arrays)

    def gather_batch(self, step_index: Tensor) -> tuple[list[Tensor], Target]:
        """Returns the channels-last inputs [B, C, h, w] and the target of `step_index` [1]."""
        row = self._table.index_select(0, step_index % _BLOCK_STEPS)[0]
        slots, offsets, classes = row.split(self._column_counts)
        *maps, labels = self._store.gather_slots(slots)
        inputs = [values.permute(0, 3, 1, 2) for values in maps]
        if encode := self._store.source.encode:
            inputs = encode(inputs[0])
        grid = Grid((labels.shape[1], labels.shape[2]), self._align_corners)
        if self._stride > 1:
            grid = grid.select_lattice(offsets, self._stride)
        return convert_to_precision(inputs, self.precision), Target(labels, grid, classes)
