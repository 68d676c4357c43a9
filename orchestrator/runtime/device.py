"""The device and thread count of one worker."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from orchestrator.config.settings import Precision

_DEVICE_LOCK = threading.RLock()

type ReportCallback = Callable[[str, str, int, int], None]
"""Called with (progress bar label, key of a part of the bar, completed units, total units)."""


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    thread_count: int
    report: ReportCallback

    @classmethod
    def start(cls, device: torch.device, threads: int, report: ReportCallback) -> Runtime:
        on_gpu = device.type == "cuda"
        torch.set_num_threads(1 if on_gpu else threads)  # With a GPU, the cores load images.
        if on_gpu:
            torch.cuda.set_device(device)
        return cls(device, threads, report)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def seed_generators(self, seed: int) -> None:
        """Seeds only the CPU and this device, as `torch.manual_seed` is too slow to call at each step."""
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.manual_seed(seed)

    def autocast(self, precision: Precision) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bf16")

    def pin_memory(self, values: Tensor) -> Tensor:
        """Returns the host tensor `values`, in pinned memory with a GPU, for asynchronous copies."""
        return values.pin_memory() if self.on_gpu else values

    def move_to_device(self, values: Tensor) -> Tensor:
        return self.pin_memory(values).to(self.device, non_blocking=True) if values.is_cpu else values

    def copy_to_host(self, values: Tensor) -> Tensor:
        if not self.on_gpu:
            return values
        return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)

    def lock_device(self) -> AbstractContextManager[object]:
        """Returns a lock that serializes building, running, compiling and capturing networks on a GPU.

        It bounds the memory of loader threads that encode views, and blocks them while the main thread uses
        the random generator, the compiler or a graph capture.
        """
        return _DEVICE_LOCK if self.on_gpu else nullcontext()

    def measure_free_memory(self) -> int:
        """Returns the GPU's free bytes, after releasing those that PyTorch has cached."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def prefetch_items[Item, Result](
        self, load_item: Callable[[Item], Result], items: Iterable[Item], depth: int | None = None
    ) -> Generator[Result]:
        """Yields `load_item(item)` in order. On a GPU, threads load up to `depth` items ahead.

        On a CPU, items are loaded synchronously, as there is no device work to overlap with.
        """
        if not self.on_gpu:
            yield from map(load_item, items)
            return
        # The current device is thread-local, and pinning memory would otherwise initialise GPU 0.
        with ThreadPoolExecutor(
            self.thread_count, initializer=partial(torch.cuda.set_device, self.device)
        ) as pool:
            yield from pool.map(load_item, items, buffersize=depth or self.thread_count + 1)


def aggregate_progress(progress: Callable[[str, int, int], None]) -> ReportCallback:
    """Returns a callback that sums the parts of each progress bar and passes the totals to `progress`."""
    progress_by_bar: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)

    def report_progress(bar: str, part: str, done: int, total: int) -> None:
        progress_by_bar[bar][part] = done, total
        progress(bar, *map(sum, zip(*progress_by_bar[bar].values(), strict=True)))

    return report_progress
