"""Records the failure of one job, so that the other jobs go on."""

import traceback
from bdb import BdbQuit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from orchestrator.errors import DivergedError, InputError, NodeError, StorageError
from orchestrator.planning.jobs import Job
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.source import DataError
from popseg_models.external.source import locate_external_error

_MEMORY_REMEDY = "Lower the batch size, resources.trials_per_gpu or resources.cpus"
_MEMORY_ERRORS = ("MemoryError", "can't allocate memory", "not enough memory")
_WORKER_ERRORS = ("ActorDied", "WorkerCrashed", "WorkerHealthCheck", "ActorUnavailable")


def describe_failure(error: BaseException) -> str:
    """Returns the cause of `error`, which Ray may have wrapped, and its line in any external method."""
    cause = getattr(error, "cause", None) or next(iter(getattr(error, "worker_failures", {}).values()), error)
    if isinstance(cause, DivergedError | InputError | DataError | NodeError | StorageError):
        return str(cause)
    text = f"{type(cause).__name__}: {cause}"
    if any(pattern in text for pattern in _MEMORY_ERRORS):
        return f"it ran out of memory. {_MEMORY_REMEDY}"
    if any(pattern in text for pattern in _WORKER_ERRORS):
        return f"its worker kept being killed, perhaps for lack of memory. {_MEMORY_REMEDY}"
    location = locate_external_error(cause)
    return f"{location}: {text}" if location else text


@contextmanager
def record_failures(
    jobs: Sequence[Job], run_directory: RunDirectory, recoverable: type[Exception] = Exception
) -> Iterator[None]:
    """Suppresses a `recoverable` exception, and marks the pending `jobs` as failed with its traceback.

    Errors of the storage, of a node, of Ray and of a debugger's `quit` are not the jobs', and propagate.
    """
    try:
        yield
    except recoverable as error:
        if (
            isinstance(error, StorageError | NodeError | BdbQuit)
            or type(error).__module__ == "ray.exceptions"
        ):
            raise
        traceback.print_exc()
        for job in filter(run_directory.is_pending, jobs):
            run_directory.mark_failed(job, describe_failure(error), traceback.format_exc())
