"""Training views in fixed tensors on the device, from which a step gathers its batch by slot index."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from orchestrator.features.frozen_encoder import GPU_BATCH_SIZE, LoadViews
from orchestrator.runtime.device import Runtime
from popseg_datasets.schedules import ViewKey
from popseg_datasets.transforms import FIRST_UNCACHED_VIEW, ViewId

_FREE_MEMORY_FRACTION = 0.6  # The rest is for activations.
_MAX_PENDING_UPLOADS = 8  # Each holds pinned host memory until the device has copied it.


def get_gpu_capacity_bytes(runtime: Runtime) -> float:
    """Returns the bytes that resident views may take on the GPU, or 0 on a CPU."""
    return _FREE_MEMORY_FRACTION * runtime.measure_free_memory() if runtime.on_gpu else 0


@dataclass(frozen=True)
class ViewSource:
    load_views: LoadViews
    label_tables: Sequence[np.ndarray]
    """For each role in a batch, the lookup table from class ids to training labels."""
    runtime: Runtime
    encode: Callable[[Tensor], list[Tensor]] | None = None
    """Frozen layers that run inside the step, if `load_views` returns pixels instead of their output."""

    def load_arrays(self, keys: Sequence[ViewKey]) -> list[Tensor]:
        """Returns each map [N, h, w, C] and then the labels [N, H, W], in host memory."""
        encoded_views = self.load_views(
            [ViewId(image_index, view_number) for image_index, view_number, _ in keys]
        )
        views = [
            [*encoded_view.maps, torch.from_numpy(cv2.LUT(encoded_view.labels, self.label_tables[role]))]
            for encoded_view, (_, _, role) in zip(encoded_views, keys, strict=True)
        ]
        return [self._stack_tensors(tensors) for tensors in zip(*views, strict=True)]

    def _stack_tensors(self, tensors: tuple[Tensor, ...]) -> Tensor:
        shape = len(tensors), *tensors[0].shape
        return torch.stack(
            tensors, out=torch.empty(shape, dtype=tensors[0].dtype, pin_memory=self.runtime.on_gpu)
        )

    def measure_view_bytes(self, key: ViewKey) -> int:
        return sum(array.nbytes for array in self.load_arrays([key]))


class ViewStore:
    """The first slots hold resident views. Each concurrent trial has staging slots for all other views.

    Residency changes no value that a step reads. The tensors never move, as CUDA graphs require.
    """

    def __init__(
        self,
        source: ViewSource,
        use_counts: Counter[ViewKey],
        *,
        capacity_bytes: float,
        batch_size: int,
        stream_count: int = 1,
    ) -> None:
        """Makes the most frequent views of `use_counts` resident, up to `capacity_bytes`."""
        self.source, self._batch_size = source, batch_size
        self._upload_events: deque[torch.cuda.Event] = deque()
        template = source.load_arrays([next(iter(use_counts))])
        capacity = int(capacity_bytes // sum(array.nbytes for array in template))
        resident_keys = [key for key, _ in use_counts.most_common(capacity) if key[1] < FIRST_UNCACHED_VIEW]
        self.resident_slots = {key: slot for slot, key in enumerate(resident_keys)}
        slot_count = len(resident_keys) + stream_count * batch_size
        self._arrays = [
            torch.empty((slot_count, *array.shape[1:]), dtype=array.dtype, device=source.runtime.device)
            for array in template
        ]
        chunks = itertools.batched(resident_keys, GPU_BATCH_SIZE, strict=False)
        for index, arrays in enumerate(source.runtime.prefetch_items(source.load_arrays, chunks, depth=8)):
            self.write_slots(index * GPU_BATCH_SIZE, arrays)

    def get_first_staging_slot(self, stream_index: int) -> int:
        return len(self.resident_slots) + stream_index * self._batch_size

    def write_slots(self, first_slot: int, arrays: Sequence[Tensor]) -> None:
        """Copies the result of `ViewSource.load_arrays` into consecutive slots, on the current stream."""
        for stored, values in zip(self._arrays, arrays, strict=True):
            stored[first_slot : first_slot + len(values)].copy_(values, non_blocking=True)
        if self.source.runtime.on_gpu:
            self._upload_events.append(torch.cuda.current_stream().record_event())
            if len(self._upload_events) > _MAX_PENDING_UPLOADS:
                self._upload_events.popleft().synchronize()

    def gather_slots(self, slots: Tensor) -> list[Tensor]:
        return [stored.index_select(0, slots) for stored in self._arrays]
