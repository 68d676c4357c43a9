"""Temporary directories that a later process removes if their creator was killed.

The creator holds an exclusive lock on a marker file inside. The kernel releases it when the process exits.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "popseg-"
MARKER_NAME = ".popseg-temporary"


@contextmanager
def create_temporary_directory(parent_directory: Path | None = None) -> Iterator[Path]:
    """Yields a new directory in `parent_directory` (by default `$TMPDIR`), and removes it on exit.

    First removes the current user's abandoned directories from `parent_directory`.
    """
    import fcntl  # Only on POSIX, and planning imports this module on every platform.

    parent_directory = parent_directory or Path(tempfile.gettempdir())
    for candidate in parent_directory.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # No marker, a held lock, or a concurrent removal.
            _remove_if_abandoned(candidate)

    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent_directory))
    with (directory / MARKER_NAME).open("xb", buffering=0) as marker:
        try:
            # The marker is valid only once it contains the directory name, so a directory that is not locked
            # yet, or is on a file system without locks, never counts as abandoned.
            with suppress(OSError):
                fcntl.flock(marker, fcntl.LOCK_EX)
                marker.write(os.fsencode(directory.name))
            yield directory
        finally:
            with suppress(OSError):
                _remove_directory(directory)


def _remove_if_abandoned(directory: Path) -> None:
    """Raises `OSError` if the marker file of `directory` is missing, a symlink, or locked."""
    import fcntl

    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        return
    descriptor = os.open(directory / MARKER_NAME, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # A directory that the user copied or renamed has a marker with another name in it.
        if os.read(descriptor, 256) == os.fsencode(directory.name):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_directory(directory)
    finally:
        os.close(descriptor)


def _remove_directory(directory: Path) -> None:
    """Deletes the marker file last, so that a later process completes an interrupted removal."""
    for entry in directory.iterdir():
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry)
        elif entry.name != MARKER_NAME:
            entry.unlink()
    shutil.rmtree(directory)
