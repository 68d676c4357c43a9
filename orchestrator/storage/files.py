"""File operations and locks for run directories on a file system or in S3."""

import io
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from orchestrator.errors import InputError, StorageError
from orchestrator.storage.s3 import Lease, S3Path, enforce_lease

Location = Path | S3Path

_HEARTBEAT_SECONDS = 2
_MISSED_HEARTBEAT_LIMIT = 4
_ACQUISITION_DELAY_SECONDS = 0.5  # Of two concurrent acquisitions, the later write within this delay wins.
_OWNER_ID_PATTERN = re.compile(rb"[0-9a-f]{32}")


def parse_location(text: str) -> Location:
    scheme, separator, key = text.partition("://")
    if not separator:
        return Path(text).expanduser().absolute()
    parts = [part for part in key.split("/") if part]
    if scheme != "s3" or len(parts) < 2:
        raise InputError(f"{text} is not a valid run directory. Give a directory, or s3://BUCKET/PREFIX.")
    return S3Path("/".join(parts))


def write_atomically(file: Location, content: bytes, *, durable: bool = True) -> None:
    """Replaces `file` with `content` atomically. If `durable` is true, syncs the content to disk first."""
    if isinstance(file, S3Path):
        return file.write_bytes(content)
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_file.open("wb") as stream:
            stream.write(content)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary_file.replace(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from error
    finally:
        temporary_file.unlink(missing_ok=True)


def write_arrays(file: Location, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_atomically(file, buffer.getvalue())


def open_arrays(file: Location) -> Any:
    return np.load(io.BytesIO(file.read_bytes()))


def list_files(directory: Location) -> list[str]:
    if isinstance(directory, S3Path):
        return directory.list_files()
    entries = os.walk(directory)
    return [os.path.relpath(f"{parent}/{name}", directory) for parent, _, names in entries for name in names]


def acquire_lock(file: Location, busy_message: str) -> AbstractContextManager[None]:
    """Locks `file`. Raises `InputError` with `busy_message` if another live process holds the lock."""
    return (
        _acquire_lease(file, busy_message)
        if isinstance(file, S3Path)
        else _acquire_file_lock(file, busy_message)
    )


@contextmanager
def _acquire_file_lock(file: Path, busy_message: str) -> Iterator[None]:
    lock = FileLock(file, timeout=0)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(busy_message) from error
    except OSError as error:
        raise InputError(f"Cannot write to {file.parent} ({error.strerror}). Change --out.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _acquire_lease(file: S3Path, busy_message: str) -> Iterator[None]:
    """Holds a lease on the directory of `file`, because S3 has no locks.

    `file` contains the owner's ID and is written only on acquisition. The owner keeps rewriting a heartbeat
    object that is named after its ID, and deletes that object to release the lease. So a stalled owner has no
    request that could overwrite or delete its successor's lease, and no clocks need to be synchronised.
    """
    previous_owner_id = _wait_for_lease_expiry(file, busy_message)
    owner_id = uuid.uuid4().hex.encode()
    heartbeat_file, stop_event = _get_heartbeat_file(file, owner_id), threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(_HEARTBEAT_SECONDS):
            with suppress(StorageError):  # An outage alone does not invalidate the lease.
                heartbeat_file.write_bytes(uuid.uuid4().bytes, retry=False)

    def delete_heartbeat(heartbeat_owner_id: bytes) -> None:
        with suppress(StorageError):  # A leftover heartbeat only makes the next driver wait for its expiry.
            _get_heartbeat_file(file, heartbeat_owner_id).unlink(missing_ok=True, retry=False)

    heartbeat_file.write_bytes(uuid.uuid4().bytes)
    if _read_if_exists(file) == previous_owner_id:  # The write above may have outlasted an outage.
        file.write_bytes(owner_id)
        time.sleep(_ACQUISITION_DELAY_SECONDS)
    if _read_if_exists(file) != owner_id:
        delete_heartbeat(owner_id)
        raise InputError(busy_message)
    if previous_owner_id and _OWNER_ID_PATTERN.fullmatch(previous_owner_id):
        delete_heartbeat(previous_owner_id)

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    with enforce_lease(Lease(file.key, owner_id)):
        heartbeat_thread.start()
        try:
            yield
        finally:
            stop_event.set()
    # After an exception the lease expires instead, so that Ctrl-C never waits for an unreachable server.
    heartbeat_thread.join()
    delete_heartbeat(owner_id)


def _wait_for_lease_expiry(file: S3Path, busy_message: str) -> bytes | None:
    """Returns the content of `file` once its lease is released or expired, or None if it does not exist.

    Raises `InputError` with `busy_message` if the lease is renewed or changes owner in the meantime.
    """

    def read_lease_state() -> tuple[bytes | None, bytes | None]:
        """Returns the owner ID and the latest heartbeat, which is None if the lease is not held."""
        content = _read_if_exists(file)
        if content and _OWNER_ID_PATTERN.fullmatch(content):
            return content, _read_if_exists(_get_heartbeat_file(file, content))
        return content, content  # Earlier versions write their heartbeats to `file` itself.

    owner_id, heartbeat = initial_state = read_lease_state()
    for _ in range(_MISSED_HEARTBEAT_LIMIT):
        if heartbeat is None:
            break
        time.sleep(_HEARTBEAT_SECONDS)
        owner_id, heartbeat = read_lease_state()
        if heartbeat is not None and (owner_id, heartbeat) != initial_state:
            raise InputError(busy_message)
    return owner_id


def _get_heartbeat_file(file: S3Path, owner_id: bytes) -> S3Path:
    return S3Path(f"{file.key}.{owner_id.decode()}")


def _read_if_exists(file: S3Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return None
