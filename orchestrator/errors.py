"""Exceptions that the command line reports in one line."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """The input is invalid or unsupported. The message names the setting or file, and the remedy."""


class OutputError(InputError):
    """An output file cannot be written, because it would overwrite a user file or its path is invalid."""


class UnsupportedGpuError(InputError):
    """The installed PyTorch cannot use a GPU or its driver. The message has no final full stop."""


class DivergedError(Exception):
    """Training diverged numerically, so its result is invalid."""


class NodeError(Exception):
    """A node cannot run jobs. Its jobs have not failed, and run on another node."""


class StorageError(Exception):
    """A request to the run directory's S3 server was denied or timed out, or the lease on it was lost."""


def build_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> InputError:
    """Returns an error for `name` that suggests the closest of `known_names`, or lists them all."""
    choices = list(known_names)
    close_matches = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    suggestion = (
        f"Did you mean {close_matches[0]!r}?" if close_matches else f"Choose from {', '.join(choices)}."
    )
    return InputError(f"Unknown {kind} {name!r}. {suggestion}")
