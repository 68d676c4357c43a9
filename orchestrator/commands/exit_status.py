"""Exit statuses: 0 on success, 2 for invalid input, 128 plus the number of a signal, and otherwise 1."""

import errno
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import typer

from orchestrator.errors import DivergedError, InputError, StorageError
from orchestrator.termination import handle_termination
from popseg_datasets.source import DataError, ProgressCallback

_MAX_PRINTED_FAILURES = 10


def exit_with_message(message: str, status: int) -> NoReturn:
    with suppress(OSError):  # After SIGHUP, the terminal may be gone.
        print(message, file=sys.stderr)
    raise typer.Exit(status)


def exit_if_failed(failures: list[str]) -> None:
    if failures:
        overflow_lines = [f"... and {len(failures) - _MAX_PRINTED_FAILURES} more."] * (
            len(failures) > _MAX_PRINTED_FAILURES
        )
        hint = "Run the same command to retry these jobs."
        exit_with_message(
            "\n".join(
                [*(f"Failed: {line}" for line in failures[:_MAX_PRINTED_FAILURES]), *overflow_lines, hint]
            ),
            1,
        )


@contextmanager
def _translate_interruption() -> Iterator[None]:
    with handle_termination() as state:
        try:
            yield
        except BaseException as error:
            # Slurm signals the nodes of a cluster too, so any error may follow a signal.
            if not (state.signal_number or isinstance(error, KeyboardInterrupt)):
                raise
            number = signal.Signals(state.signal_number or signal.SIGINT)
            cause = f"Stopped by {number.name}" if state.signal_number else "Interrupted"
            exit_with_message(
                f"{cause}. Finished work is kept: run the same command to resume.", 128 + number
            )


@contextmanager
def translate_errors() -> Iterator[None]:
    # A shell starts background jobs with SIGINT ignored, and Python would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with _translate_interruption():
            yield
    except (InputError, DataError) as error:
        exit_with_message("Error: " + " ".join(str(error).splitlines()), 2)
    except DivergedError as error:
        exit_with_message(f"Error: training {error}.", 1)
    except (OSError, StorageError) as error:
        if isinstance(error, OSError) and error.errno not in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EACCES,
            errno.EROFS,
            errno.ENOTDIR,
        ):
            raise
        exit_with_message(
            f"Error: {error}. Finished work is kept: fix the error and run the same command.", 1
        )


@contextmanager
def report_progress() -> Iterator[ProgressCallback]:
    """Yields a callback that draws progress bars, and handles errors as `translate_errors` does."""
    with translate_errors():
        from orchestrator.progress import ProgressReporter

        with ProgressReporter() as reporter:
            yield reporter.report_progress
