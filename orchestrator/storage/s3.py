"""S3 objects, with the subset of the `Path` interface that a run directory needs."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from orchestrator.errors import StorageError

_MISSING_BUCKET_PATTERNS = ("NO_SUCH_BUCKET", "Bucket '")
_ACCESS_DENIED_PATTERNS = ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH")

_accessed_buckets: set[str] = set()
"""The buckets that have accepted a request of this process."""


@cache
def _get_file_system(bucket: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        if endpoint
        else fs.resolve_s3_region(bucket),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        allow_delayed_open=True,  # Writing a small object then takes one request.
        connect_timeout=10,
        request_timeout=60,
    )


def _read_object(file_system: Any, key: str) -> bytes:
    with file_system.open_input_file(key) as stream:
        return stream.read()


def _is_access_denied(error: BaseException | None) -> bool:
    return any(pattern in str(error) for pattern in _ACCESS_DENIED_PATTERNS)


def _is_transient_error(error: BaseException, bucket: str) -> bool:
    """A 403 is transient once `bucket` has accepted a request: renewing valid credentials can fail."""
    if not isinstance(error, OSError) or isinstance(error, FileNotFoundError):
        return False
    if _is_access_denied(error):
        return bucket in _accessed_buckets
    return not any(pattern in str(error) for pattern in _MISSING_BUCKET_PATTERNS)


class Lease(NamedTuple):
    """Permission to modify the directory of the object `key`, valid while that object contains `owner_id`."""

    key: str
    owner_id: bytes

    @property
    def directory_key(self) -> str:
        return self.key.rpartition("/")[0]

    def check_ownership(self, file_system: Any) -> None:
        """Raises `StorageError` if the lease object is missing or names another owner."""
        try:
            if _read_object(file_system, self.key) == self.owner_id:
                return
            cause = "another driver took over"
        except FileNotFoundError:
            cause = "another process deleted"
        raise StorageError(
            f"This driver stopped writing to s3://{self.directory_key}, because {cause} its lease "
            f"s3://{self.key}"
        )


_held_leases: list[Lease] = []


@contextmanager
def enforce_lease(lease: Lease) -> Iterator[None]:
    """Makes every write and deletion below the directory of `lease` check its ownership first."""
    _held_leases.append(lease)
    try:
        yield
    finally:
        _held_leases.remove(lease)


@dataclass(frozen=True)
class S3Path:
    key: str
    """The bucket name and the object key, as `BUCKET/KEY`."""
    inherited_leases: tuple[Lease, ...] = field(default=(), compare=False, repr=False)
    """The leases of the process that pickled this path, so that a driver's workers check them too."""

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self.key}/{name}".rstrip("/"), self.inherited_leases)

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Path, (self.key, (*self.inherited_leases, *_held_leases))

    def read_bytes(self) -> bytes:
        return self._retry_request(lambda file_system: _read_object(file_system, self.key))

    def write_bytes(self, content: bytes, *, retry: bool = True) -> None:
        """Writes `content` atomically. Raises `StorageError` if a lease on a parent directory was lost."""

        def write_object(file_system: Any) -> None:
            self._check_leases(file_system)
            with file_system.open_output_stream(self.key, compression=None) as stream:
                stream.write(content)

        self._retry_request(write_object, retry=retry)

    def exists(self) -> bool:
        return self._retry_request(
            lambda file_system: file_system.get_file_info(self.key).type.name != "NotFound"
        )

    def unlink(self, missing_ok: bool, *, retry: bool = True) -> None:
        """Deletes the object. Raises `StorageError` if a lease on a parent directory was lost."""

        def delete_object(file_system: Any) -> None:
            self._check_leases(file_system)
            file_system.delete_file(self.key)

        try:
            self._retry_request(delete_object, retry=retry)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def list_files(self) -> list[str]:
        """Returns the relative names of all objects below this path."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.key, allow_not_found=True, recursive=True)
        entries = self._retry_request(lambda file_system: file_system.get_file_info(selector))
        return [entry.path.removeprefix(f"{self.key}/") for entry in entries if entry.is_file]

    def _check_leases(self, file_system: Any) -> None:
        """Runs in every attempt of a request, because a takeover can happen between two retries.

        No result is cached: the monotonic clock stops during system suspend, so its age would be unknown.
        """
        for lease in {*self.inherited_leases, *_held_leases}:
            if self.key.startswith(f"{lease.directory_key}/"):
                lease.check_ownership(file_system)

    def _retry_request[T](self, request: Callable[[Any], T], *, retry: bool = True) -> T:
        """Returns the result of `request`, retrying transient errors for `$POPSEG_STORAGE_SECONDS`.

        Raises `StorageError` after that timeout or a permanent error. If `retry` is false, tries only once.
        """
        import tenacity

        timeout_seconds = float(os.environ.get("POPSEG_STORAGE_SECONDS", 300)) if retry else 0
        bucket = self.key.partition("/")[0]

        def reload_credentials_if_denied(state: tenacity.RetryCallState) -> None:
            if _is_access_denied(state.outcome.exception() if state.outcome else None):
                _get_file_system.cache_clear()
                if state.attempt_number == 1:
                    logging.getLogger(__name__).warning(
                        "Access to %s was denied. Retrying for up to %g s.", self, timeout_seconds
                    )

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: _is_transient_error(error, bucket)),
            stop=tenacity.stop_after_delay(timeout_seconds),
            wait=tenacity.wait_exponential(multiplier=0.4, max=5) + tenacity.wait_random(0, 0.2),
            before_sleep=reload_credentials_if_denied,
            reraise=True,
        )
        try:
            result = retrying(lambda: request(_get_file_system(bucket)))
        except FileNotFoundError:
            _accessed_buckets.add(bucket)  # S3 reports a missing object only to an authorised client.
            raise
        except OSError as error:
            raise StorageError(f"Cannot use {self} ({error})") from error
        _accessed_buckets.add(bucket)
        return result
