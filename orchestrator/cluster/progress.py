"""Forwards progress from the workers to the driver, and the driver's request for checkpoints to them."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from orchestrator import termination
from popseg_datasets.source import ProgressCallback

_UPDATE_INTERVAL_SECONDS = 0.5
_WORKER_TIMEOUT_SECONDS = 10


def get_driver_node_selector() -> dict[str, str]:
    """Returns a label selector for the calling node. Unlike a worker node, the driver's is not removed."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def start_driver_actor(actor_class: type, *arguments: Any) -> Any:
    actor: Any = ray.remote(num_cpus=0, max_restarts=-1, label_selector=get_driver_node_selector())(
        actor_class
    )
    return actor.remote(*arguments)


class ProgressActor:
    def __init__(self) -> None:
        self._bars: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        self._is_checkpoint_requested = False
        self._unsaved_since: dict[str, float] = {}
        """For each worker that would lose work, the time of its latest report."""

    def request_checkpoints(self) -> bool:
        """Returns whether every live worker has saved its checkpoints."""
        self._is_checkpoint_requested = True
        return all(time.monotonic() - at > _WORKER_TIMEOUT_SECONDS for at in self._unsaved_since.values())

    def record_worker_state(self, worker_id: str, is_saved: bool) -> bool:
        """Returns whether the driver has requested checkpoints."""
        self._unsaved_since[worker_id] = time.monotonic()
        if is_saved:
            del self._unsaved_since[worker_id]
        return self._is_checkpoint_requested

    def record_progress(self, bar: str, parts: dict[str, tuple[int, int]]) -> None:
        """Records `(done, total)` for each of `parts`, keeping the highest fraction that was reported."""
        for part, (done, total) in parts.items():
            previous_done, previous_total = self._bars[bar].get(part, (0, 1))
            if done * previous_total >= previous_done * total:
                self._bars[bar][part] = done, total

    def get_totals(self) -> dict[str, tuple[int, int]]:
        return {
            bar: (sum(done for done, _ in parts.values()), sum(total for _, total in parts.values()))
            for bar, parts in self._bars.items()
        }


class ProgressClient:
    """Sends a worker's progress to the `ProgressActor`. It is rate-limited, so call it at every step."""

    def __init__(self, progress_actor: Any) -> None:
        self._progress_actor = progress_actor
        self._last_sent_at = 0.0

    def __call__(self, bar: str, part: str, done: int, total: int) -> None:
        if done in (0, total) or time.time() - self._last_sent_at > _UPDATE_INTERVAL_SECONDS:
            self._last_sent_at = time.time()
            self._progress_actor.record_progress.remote(bar, {part: (done, total)})

    @contextmanager
    def follow_checkpoint_requests(self) -> Iterator[None]:
        """Passes the driver's request on to this worker's jobs, and reports when they have served it."""
        record_state, worker_id = self._progress_actor.record_worker_state.remote, uuid.uuid4().hex

        def exchange_state() -> None:
            if ray.get(record_state(worker_id, termination.STATE.are_checkpoints_saved()), timeout=5):
                termination.STATE.is_checkpoint_requested = True

        try:
            with _call_periodically(exchange_state):
                yield
        finally:
            record_state(worker_id, True)

    def register_totals(self, bar: str, totals: dict[str, int]) -> None:
        if totals:
            self._progress_actor.record_progress.remote(
                bar, {part: (0, total) for part, total in totals.items()}
            )


@contextmanager
def _call_periodically(function: Callable[[], None]) -> Iterator[None]:
    """Calls `function` on another thread. An error of Ray there must not stop a sweep."""
    stop_event = threading.Event()

    def call_until_stopped() -> None:
        while not stop_event.wait(_UPDATE_INTERVAL_SECONDS):
            with suppress(ray.exceptions.RayError):
                function()

    thread = threading.Thread(target=call_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def open_progress_client(
    progress: ProgressCallback, poll_nodes: Callable[[], None]
) -> Iterator[ProgressClient]:
    """Calls `progress` and `poll_nodes` periodically, and once more at the end."""
    progress_actor = start_driver_actor(ProgressActor)

    def forward_progress() -> None:
        poll_nodes()
        for bar, (done, total) in ray.get(progress_actor.get_totals.remote(), timeout=5).items():
            progress(bar, done, total)

    def request_checkpoints() -> bool:
        try:
            return ray.get(progress_actor.request_checkpoints.remote(), timeout=1)
        except ray.exceptions.RayError as error:
            return not isinstance(error, ray.exceptions.GetTimeoutError)

    with _call_periodically(forward_progress), termination.delay_termination(request_checkpoints):
        yield ProgressClient(progress_actor)
    with suppress(ray.exceptions.RayError):
        forward_progress()
