"""Downloads and extracts the official archives of a dataset."""

import errno
import hashlib
import logging
import random
import shutil
import tarfile
import time
import zipfile
from collections.abc import Sequence
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tenacity import RetryCallState, Retrying, retry_if_exception

from popseg_datasets.source import Archive, DataError, ProgressCallback

_CHUNK_BYTES = 1 << 20
_MAX_STALLED_ATTEMPTS = 5
_INITIAL_BACKOFF_SECONDS = 1
_MAX_RETRY_AFTER_SECONDS = 300
_TRANSFER_ERRORS = (OSError, HTTPException)
_DISK_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def get_archive_name(archive: Archive) -> str:
    return archive.url.rsplit("/", 1)[1]


def find_local_archive(archive: Archive, archive_directory: Path | None) -> Path | None:
    """Returns the file in `archive_directory` that has the name of `archive`, or None."""
    if archive_directory and (file := archive_directory / get_archive_name(archive)).is_file():
        return file
    return None


def list_pending_archives(archives: Sequence[Archive], output_directory: Path) -> list[Archive]:
    """Returns those of `archives` that are not yet extracted into `output_directory`."""
    return [archive for archive in archives if not _get_completion_marker(archive, output_directory).exists()]


def download_archives(
    archives: Sequence[Archive],
    output_directory: Path,
    progress: ProgressCallback,
    archive_directory: Path | None = None,
) -> None:
    """Downloads and extracts `archives` into `output_directory`, resuming an interrupted call.

    An archive that is in `archive_directory` is read from there instead, and is never modified or deleted.
    """
    for archive in list_pending_archives(archives, output_directory):
        download_file = output_directory / get_archive_name(archive)
        if local_file := find_local_archive(archive, archive_directory):
            _check_free_space(archive, output_directory, archive.size)
            if mismatch := _find_checksum_mismatch(archive, local_file, progress):
                raise DataError(
                    f"{local_file} has {mismatch}. It is incomplete or another file: "
                    f"replace it with {archive.url}."
                )
        else:
            _check_free_space(archive, output_directory, 2 * archive.size - _get_file_size(download_file))
            _download_file(archive, download_file, progress)
            if mismatch := _find_checksum_mismatch(archive, download_file, progress):
                download_file.unlink()
                raise DataError(
                    f"{archive.url} arrived with {mismatch}, and was discarded. "
                    f"Run the command again. {_describe_alternatives(archive)}"
                )
        _extract_archive(local_file or download_file, output_directory, progress)
        _get_completion_marker(archive, output_directory).touch()
        # `archive_directory` may be `output_directory`, or link into it.
        if download_file.exists() and not (local_file and local_file.samefile(download_file)):
            download_file.unlink()


def _get_completion_marker(archive: Archive, output_directory: Path) -> Path:
    return output_directory / f".{get_archive_name(archive)}.unpacked"


def _get_file_size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _check_free_space(archive: Archive, output_directory: Path, required_bytes: int) -> None:
    if (free_bytes := shutil.disk_usage(output_directory).free) < required_bytes:
        raise DataError(
            f"{get_archive_name(archive)} needs {required_bytes / 1e9:.1f} GB of disk space, but "
            f"{output_directory} has {free_bytes / 1e9:.1f} GB free. Free some space, or set "
            "POPSEG_CACHE to a larger disk."
        )


def _describe_alternatives(archive: Archive) -> str:
    return (
        f"Or save the file as DIR/{get_archive_name(archive)} by other means and run `popseg prepare "
        "--archives DIR` with the same --dataset, or unpack the data set yourself and pass --data-root."
    )


def _download_file(archive: Archive, file: Path, progress: ProgressCallback) -> None:
    """Downloads `archive` to `file`, with exponential backoff that restarts whenever `file` grows.

    Raises `DataError` after a permanent error, or `_MAX_STALLED_ATTEMPTS` consecutive failures that do not
    extend `file`.
    """
    largest_size, last_extending_attempt = _get_file_size(file), 0

    def count_stalled_attempts(state: RetryCallState) -> int:
        nonlocal largest_size, last_extending_attempt
        if (size := _get_file_size(file)) > largest_size:
            largest_size, last_extending_attempt = size, state.attempt_number
        return state.attempt_number - last_extending_attempt

    def compute_delay_seconds(state: RetryCallState) -> float:
        backoff_seconds = _INITIAL_BACKOFF_SECONDS * 2 ** max(count_stalled_attempts(state) - 1, 0)
        retry_after_seconds = _parse_retry_after(state.outcome.exception() if state.outcome else None)
        # The jitter keeps nodes that failed at the same time from retrying at the same time.
        return max(backoff_seconds, retry_after_seconds) + random.uniform(0, backoff_seconds)

    def log_retry(state: RetryCallState) -> None:
        logging.getLogger(__name__).warning(
            "The download of %s failed (%s). Retrying in %.0f s.",
            file.name,
            state.outcome.exception() if state.outcome else None,
            state.upcoming_sleep,
        )

    retrying = Retrying(
        retry=retry_if_exception(_is_transient_error),
        stop=lambda state: count_stalled_attempts(state) >= _MAX_STALLED_ATTEMPTS,
        wait=compute_delay_seconds,
        before_sleep=log_retry,
        reraise=True,
    )
    try:
        retrying(_download_remaining_bytes, archive.url, file, progress)
    except _TRANSFER_ERRORS as error:
        raise DataError(
            f"Cannot download {archive.url} ({error}). Run the command again to resume; if this node has no "
            f"internet access, first run `popseg prepare` on one that has. {_describe_alternatives(archive)}"
        ) from error


def _is_transient_error(error: BaseException) -> bool:
    if isinstance(error, HTTPError):
        return error.code >= HTTPStatus.INTERNAL_SERVER_ERROR or error.code in (
            HTTPStatus.REQUEST_TIMEOUT,
            HTTPStatus.TOO_MANY_REQUESTS,
        )
    return isinstance(error, _TRANSFER_ERRORS) and getattr(error, "errno", None) not in _DISK_ERROR_NUMBERS


def _parse_retry_after(error: BaseException | None) -> float:
    """Returns the seconds that the `Retry-After` header of a 429 or 503 response requests, or 0."""
    statuses = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
    if not isinstance(error, HTTPError) or error.code not in statuses:
        return 0
    value = error.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return min(float(value), _MAX_RETRY_AFTER_SECONDS)
    try:
        date = parsedate_to_datetime(value)
    except ValueError, OverflowError:
        return 0
    return min(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), _MAX_RETRY_AFTER_SECONDS)


def _download_remaining_bytes(url: str, file: Path, progress: ProgressCallback) -> None:
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={_get_file_size(file)}-"}), timeout=60)
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # The file is already complete.
        raise
    with response, file.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as stream:
        total_bytes = stream.tell() + int(response.headers.get("Content-Length", 0))
        while chunk := response.read(_CHUNK_BYTES):
            stream.write(chunk)
            progress(
                f"Downloading {file.name} (MB)",
                stream.tell() // 10**6,
                max(total_bytes, stream.tell()) // 10**6,
            )
        if stream.tell() < total_bytes:
            raise ConnectionError("the connection closed early")


def _find_checksum_mismatch(archive: Archive, file: Path, progress: ProgressCallback) -> str | None:
    """Returns a description of the actual and expected checksums of `file`, or None if they are equal."""
    algorithm, expected = archive.checksum.split(":")
    label = f"Verifying {file.name}"
    progress(label, 0, 1)
    with file.open("rb") as stream:
        actual = hashlib.file_digest(stream, algorithm).hexdigest()
    progress(label, 1, 1)
    return None if actual == expected else f"{algorithm} {actual}, not {expected}"


def _extract_archive(file: Path, output_directory: Path, progress: ProgressCallback) -> None:
    label = f"Unpacking {file.name}"
    progress(label, 0, 1)
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zip_archive:
            zip_archive.extractall(output_directory)
    else:
        with tarfile.open(file) as tar_archive:
            tar_archive.extractall(output_directory, filter="data")
    progress(label, 1, 1)
