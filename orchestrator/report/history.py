"""The run.json records of earlier commands, which name the trials that the latest one does not."""

import json
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import InputError
from orchestrator.planning.jobs import compute_digest
from orchestrator.storage.files import list_files, write_atomically
from orchestrator.storage.run_directory import RunDirectory

_HISTORY_DIRECTORY = "history"
_RECORD_NAME = re.compile(r"[0-9a-f]{16}\.json")


def archive_run(run_directory: RunDirectory, next_run: dict[str, Any]) -> None:
    """Copies run.json to history/, unless `next_run` has all of its trials."""
    if not (run_directory.path / "run.json").exists():
        return
    run = run_directory.read_run()
    if _identify_trials(run) - _identify_trials(next_run):
        file = run_directory.path / _HISTORY_DIRECTORY / f"{compute_digest(run)}.json"
        write_atomically(file, json.dumps(run).encode())


def _identify_trials(run: dict[str, Any]) -> set[tuple[str, str]]:
    return {(trial["key"], trial["method"]) for trial in run["trials"]}


def _list_record_paths(run_directory: RunDirectory) -> list[str]:
    names = filter(_RECORD_NAME.fullmatch, list_files(run_directory.path / _HISTORY_DIRECTORY))
    return [f"{_HISTORY_DIRECTORY}/{name}" for name in sorted(names)]


def read_earlier_runs(run_directory: RunDirectory) -> Iterator[dict[str, Any]]:
    for path in _list_record_paths(run_directory):
        try:
            yield json.loads((run_directory.path / path).read_bytes())
        except ValueError as error:
            raise InputError(f"{run_directory.path / path} is damaged ({error}). Delete it.") from error


def copy_history(source: RunDirectory, destination: RunDirectory) -> None:
    for path in _list_record_paths(source):
        if not (destination.path / path).exists():
            write_atomically(destination.path / path, (source.path / path).read_bytes())
