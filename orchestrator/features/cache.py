"""The feature cache: the frozen encoder's output for each view, one file per view, on the local disk.

A view that is missing, corrupt or beyond the disk budget is recomputed, with identical values.
"""

import itertools
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from orchestrator.config.directories import get_feature_cache_budget_gb
from orchestrator.features.frozen_encoder import EncodedView, FrozenEncoder, build_view_transform
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.files import write_atomically
from popseg_datasets.index import Split
from popseg_datasets.transforms import ViewId

# Workers that fill a cache in parallel each lock one stripe (subset) of its views. GPUs need large stripes.
_STRIPE_COUNTS = {"cpu": 64, "cuda": 4}
_RESERVED_DISK_BYTES = 2e9


@contextmanager
def _try_lock(file: Path, *, blocking: bool) -> Iterator[bool]:
    """Yields whether the lock was acquired. The system releases it even if the process is killed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(file, blocking=blocking))
        except Timeout:
            yield False
        else:
            yield True


@contextmanager
def open_feature_cache(encoder: FrozenEncoder, split: Split, workspace: Workspace) -> Iterator[FeatureCache]:
    """Opens the cache of `encoder`. Each reader holds a lock file, which prevents the cache's eviction."""
    directory = workspace.cache_directory / encoder.key
    (directory / "views").mkdir(parents=True, exist_ok=True)
    (directory / "in-use").touch()  # Its modification time sets the eviction order.
    reader_file = directory / f"reader-{uuid.uuid4().hex}"
    try:
        with FileLock(reader_file, thread_local=False):
            yield FeatureCache(
                encoder, split, directory, get_feature_cache_budget_gb(workspace.resources) * 1e9
            )
    finally:
        reader_file.unlink(missing_ok=True)


def _has_readers(directory: Path) -> bool:
    for reader_file in directory.glob("reader-*"):
        with _try_lock(reader_file, blocking=False) as acquired:
            if not acquired:
                return True
        reader_file.unlink(missing_ok=True)  # Its process was killed.
    return False


class FeatureCache:
    def __init__(self, encoder: FrozenEncoder, split: Split, directory: Path, budget_bytes: float) -> None:
        self._encoder, self._split, self._directory, self._budget_bytes = (
            encoder,
            split,
            directory,
            budget_bytes,
        )
        self._view_transform = build_view_transform(encoder.job)

    def read_views(self, views: Sequence[ViewId]) -> list[EncodedView]:
        encoded_views = {view: encoded_view for view in views if (encoded_view := self._read_file(view))}
        for batch in self._encoder.split_into_batches([view for view in views if view not in encoded_views]):
            with self._use_single_thread():
                encoded_views.update(zip(batch, self._encoder.encode_views(self._split, batch), strict=True))
        return [encoded_views[view] for view in views]

    def prefetch_views(self, views: Sequence[ViewId]) -> Iterator[EncodedView]:
        batches = self._encoder.runtime.prefetch_items(
            self.read_views, self._encoder.split_into_batches(views), depth=4
        )
        return itertools.chain.from_iterable(batches)

    def _read_file(self, view: ViewId) -> EncodedView | None:
        try:
            tensors = safetensors.torch.load_file(self._get_view_file(view))
        except SafetensorError:
            self._get_view_file(view).unlink(missing_ok=True)
            return None
        except FileNotFoundError:
            return None
        labels = tensors.pop("labels").numpy()
        return EncodedView([tensors[name] for name in sorted(tensors)], labels)

    def store_views(self, views: Iterable[ViewId]) -> None:
        """Encodes and stores those of `views` that are missing, up to the disk budget."""
        stripes: dict[int, list[ViewId]] = defaultdict(list)
        stripe_count = _STRIPE_COUNTS[self._encoder.runtime.device.type]
        for view in self._list_missing_views(sorted(views)):
            stripes[(int(self._split.digests[view.image]) + view.view_index) % stripe_count].append(view)
        if not stripes or not self._budget_bytes:
            return
        sizes = {stripe: len(stripe_views) for stripe, stripe_views in stripes.items()}
        for stripe in stripes:
            self._report_progress(stripe, 0, sizes[stripe])
        first_view = next(iter(stripes.values()))[0]
        content = _serialize_view(self.read_views([first_view])[0])  # Measures the size of one view.
        if self._evict_idle_caches(view_bytes := len(content)) >= view_bytes:
            self._write_file(first_view, content)
        # Process the unlocked stripes first, then block on those that other workers have locked.
        for blocking in (False, True):
            for stripe in sorted(stripes):
                with _try_lock(self._directory / f"stripe-{stripe}", blocking=blocking) as acquired:
                    if acquired:
                        self._store_stripe(self._list_missing_views(stripes.pop(stripe)), view_bytes)
                        self._report_progress(stripe, sizes[stripe], sizes[stripe])

    def _store_stripe(self, views: Sequence[ViewId], view_bytes: int) -> None:
        def store_batch(batch: Sequence[ViewId]) -> None:
            for view, encoded_view in zip(batch, self._encoder.encode_views(self._split, batch), strict=True):
                self._write_file(view, _serialize_view(encoded_view))

        if views:
            views = views[: int(self._evict_idle_caches(len(views) * view_bytes) // view_bytes)]
        thread_count = self._encoder.runtime.thread_count
        with self._use_single_thread(), ThreadPoolExecutor(thread_count) as pool:
            # Avoid the pool for one thread: a new thread incurs page faults for all its memory.
            list(
                (pool.map if thread_count > 1 else map)(store_batch, self._encoder.split_into_batches(views))
            )

    def _write_file(self, view: ViewId, content: bytes) -> None:
        with suppress(OSError):  # Another process may have filled the disk.
            write_atomically(self._get_view_file(view), content, durable=False)

    @staticmethod
    @contextmanager
    def _use_single_thread() -> Iterator[None]:
        """Limits PyTorch to one thread, as rounding can depend on a worker's thread count."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)

    def _evict_idle_caches(self, required_bytes: float) -> float:
        """Evicts caches without readers, least recently used first, until `required_bytes` are available.

        Returns the number of bytes that may be written, which can be less than `required_bytes`.
        """
        root = self._directory.parent
        markers_by_age = sorted(root.glob("*/in-use"), key=lambda marker: marker.stat().st_mtime)
        sizes = {marker: _measure_directory_bytes(marker.parent / "views") for marker in markers_by_age}
        available_bytes = min(
            self._budget_bytes - sum(sizes.values()), shutil.disk_usage(root).free - _RESERVED_DISK_BYTES
        )
        for marker, size in sizes.items():
            if available_bytes < required_bytes and size and not _has_readers(marker.parent):
                shutil.rmtree(marker.parent / "views", ignore_errors=True)
                available_bytes += size
        return max(available_bytes, 0)

    def _get_view_file(self, view: ViewId) -> Path:
        digest = int(self._split.digests[view.image])
        view_number = self._view_transform.get_canonical_view_index(digest, view.view_index)
        return self._directory / "views" / f"{digest:016x}-{view_number}.safetensors"

    def _list_missing_views(self, views: Iterable[ViewId]) -> list[ViewId]:
        return [view for view in views if not self._get_view_file(view).exists()]

    def _report_progress(self, stripe: int, done: int, total: int) -> None:
        part_key = f"{self._encoder.key}/{self._split.fingerprint}/{stripe}"
        self._encoder.runtime.report("Encoding images", part_key, done, total)


def _serialize_view(encoded_view: EncodedView) -> bytes:
    maps = {f"map{i}": values for i, values in enumerate(encoded_view.maps)}
    return safetensors.torch.save(maps | {"labels": torch.from_numpy(encoded_view.labels)})


def _measure_directory_bytes(directory: Path) -> int:
    total_bytes = 0
    with suppress(FileNotFoundError), os.scandir(directory) as files:
        for file in files:
            with suppress(FileNotFoundError):  # Other workers rename and evict files concurrently.
                total_bytes += file.stat().st_size
    return total_bytes
