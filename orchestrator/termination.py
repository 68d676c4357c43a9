"""Handles SIGTERM and SIGHUP: running jobs save checkpoints, and then the main thread is interrupted."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

CHECKPOINT_TIMEOUT_SECONDS = 18
"""Slurm kills a job 30 s after SIGTERM by default, and stopping Ray takes a few of them."""


@dataclass
class TerminationState:
    signal_number: int | None = None
    is_checkpoint_requested: bool = False
    conditions: list[Callable[[], bool]] = field(default_factory=list)

    def are_checkpoints_saved(self) -> bool:
        return self.is_checkpoint_requested and all(condition() for condition in self.conditions.copy())


STATE = TerminationState()
"""Of this process. In a Ray worker, the driver's request sets `is_checkpoint_requested`."""


@contextmanager
def delay_termination(is_saved: Callable[[], bool]) -> Iterator[None]:
    """After a signal, delays the interruption until `is_saved()`, which another thread polls."""
    STATE.conditions.append(is_saved)
    try:
        yield
    finally:
        STATE.conditions.remove(is_saved)


def _interrupt_after_checkpoints() -> None:
    deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
    while not STATE.are_checkpoints_saved() and time.monotonic() < deadline:
        time.sleep(0.1)
    if STATE.signal_number:  # Otherwise the command has finished meanwhile.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _handle_signal(signal_number: int, frame: object) -> None:
    if STATE.signal_number is None:
        STATE.signal_number, STATE.is_checkpoint_requested = signal_number, True
        threading.Thread(target=_interrupt_after_checkpoints, daemon=True).start()


def _list_signals() -> list[signal.Signals]:
    return [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def handle_termination() -> Iterator[TerminationState]:
    """Turns the signals into a delayed `KeyboardInterrupt`. One that `nohup` ignores stays ignored."""
    numbers = [number for number in _list_signals() if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, _handle_signal) for number in numbers}
    try:
        yield STATE
    finally:
        STATE.signal_number, STATE.is_checkpoint_requested = None, False
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def block_termination_signals() -> Iterator[None]:
    """Blocks the signals, and afterwards reinstalls their handlers, which `ray.init` replaces.

    Processes that start meanwhile inherit the mask. Slurm and a closing terminal signal every process, and
    Ray's must outlive the checkpoints.
    """
    handlers = {number: signal.getsignal(number) for number in _list_signals()}
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
