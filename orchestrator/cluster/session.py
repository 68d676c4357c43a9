"""A command's Ray session: a running cluster, or a private local instance that starts on demand."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cluster.local import start_local_ray
from orchestrator.config.machine import Machine, detect_machine
from orchestrator.config.settings import Settings


@dataclass
class Session:
    machine: Machine
    local: bool
    _stack: ExitStack
    log_file: Path | None = None

    def start(self, log_file: Path) -> None:
        """Redirects output to `log_file` and starts a local Ray if needed. Import Ray only afterwards."""
        if not self.log_file:
            self.log_file = log_file
            self._stack.enter_context(_redirect_output(log_file))
            if self.local:
                self._stack.enter_context(start_local_ray(self.machine))


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    with ExitStack() as stack:
        if settings.address:
            from orchestrator.cluster.remote import connect_to_cluster

            machine = stack.enter_context(connect_to_cluster(settings.address))
        else:
            machine = detect_machine(settings.resources)
        yield Session(machine.apply_limits(settings), not settings.address, stack)


@contextmanager
def _redirect_output(log_file: Path) -> Iterator[None]:
    """Redirects standard output and standard error of this process and its children to `log_file`."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    streams = {1: sys.stdout, 2: sys.stderr}
    original_descriptors = {descriptor: os.dup(descriptor) for descriptor in streams}
    with log_file.open("a") as log:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, stream in streams.items():
            with suppress(OSError):  # The log's disk may be full.
                stream.flush()
            os.dup2(original_descriptors[descriptor], descriptor)
            os.close(original_descriptors[descriptor])
