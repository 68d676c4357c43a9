"""Writes the report of a sweep: Parquet files, tables, figures and report.html."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock

from orchestrator import __version__
from orchestrator.errors import OutputError
from orchestrator.experiment.layers import EXPERIMENT_FILE
from orchestrator.planning.jobs import compute_digest
from orchestrator.report.history import archive_run, copy_history
from orchestrator.storage.files import write_atomically
from orchestrator.storage.outputs import FileDigestRegistry
from orchestrator.storage.run_directory import PARQUET_FILES, RunDirectory

_SUMMARY_FILE, _STAMP_FILE = "tables/summary.txt", "tables/.stamp"
_SEARCH_FILES = ("best.yaml", "search.parquet")
_INPUT_FILES = (*_SEARCH_FILES, EXPERIMENT_FILE)
"""Files in the digest registry that a workflow writes, and that a report cannot render again."""
_REQUIRED_OUTPUTS = (*PARQUET_FILES, "all-trials.parquet", "times.parquet", "curves.parquet", "report.html")
_BACKUP_DIRECTORY = "previous-report"


def _render_report(
    run_directory: RunDirectory, *, with_figures: bool = True, baseline: str | None = None
) -> dict[str, bytes]:
    from orchestrator.report.files import render_files  # Deferred: pandas and matplotlib import slowly.

    return render_files(run_directory, with_figures=with_figures, baseline=baseline)


@contextmanager
def open_digest_registry(run_directory: RunDirectory) -> Iterator[FileDigestRegistry]:
    """Yields the ledger of generated files in `run_directory` while holding the report lock."""
    run_directory.local_path.mkdir(parents=True, exist_ok=True)
    with FileLock(run_directory.local_path / ".report-lock"):
        digest_registry = FileDigestRegistry(run_directory.path)
        if not digest_registry.exists:
            _migrate_outputs(run_directory, digest_registry)
        yield digest_registry


def _migrate_outputs(run_directory: RunDirectory, digest_registry: FileDigestRegistry) -> None:
    """Initializes `ledger` from an existing report, and backs up files that differ from a new rendering."""
    rendered: dict[str, bytes | None] = {}
    if (run_directory.path / _STAMP_FILE).exists() and (run_directory.path / "run.json").exists():
        rendered |= _render_report(run_directory)
        rendered |= dict.fromkeys(
            _SEARCH_FILES if (run_directory.path / "held-out" / "run.json").exists() else ()
        )
    existing = {
        name: (run_directory.path / name).read_bytes()
        for name in rendered
        if (run_directory.path / name).exists()
    }
    backups = {
        f"{_BACKUP_DIRECTORY}/{name}": content
        for name, content in existing.items()
        if content != rendered[name]
    }
    for name, content in backups.items():
        if (backup := run_directory.path / name).exists() and backup.read_bytes() != content:
            raise OutputError(f"{backup} would be overwritten by a backup of the report. Move it.")
        write_atomically(backup, content)
    digest_registry.record_files(existing)


def start_run(run_directory: RunDirectory, run: dict[str, Any]) -> None:
    """Writes `run` to run.json. Archives a different previous run, and removes its unmodified report."""
    if not run_directory.has_run(run):
        with open_digest_registry(run_directory) as digest_registry:
            archive_run(run_directory, run)
            digest_registry.remove_files(
                name for name in digest_registry.list_names() if name not in _INPUT_FILES
            )
            run_directory.write_run(run)


def write_report(
    run_directory: RunDirectory,
    *,
    skip_if_current: bool = False,
    with_figures: bool = True,
    baseline: str | None = None,
) -> str:
    """Writes the Parquet files and the report of the finished trials, and returns the main tables as text.

    If `skip_if_current` is true, a report that is up to date is not rendered again.
    `baseline` overrides the run's reference method for this rendering.
    """
    run_directory.read_run()
    with open_digest_registry(run_directory) as digest_registry:
        run = run_directory.read_run()  # Again, because a sweep may have replaced it before the lock.
        state_digest = compute_digest(
            [__version__, run, baseline, sorted(run_directory.list_finished_keys("scores"))]
        ).encode()
        stamp_path, summary_path = run_directory.path / _STAMP_FILE, run_directory.path / _SUMMARY_FILE
        outputs = [
            stamp_path,
            summary_path,
            *(run_directory.path / name for name in _REQUIRED_OUTPUTS),
        ]
        is_current = all(path.exists() for path in outputs) and stamp_path.read_bytes() == state_digest
        if not (skip_if_current and is_current):
            files = _render_report(run_directory, with_figures=with_figures, baseline=baseline)
            stamp_path.unlink(missing_ok=True)
            digest_registry.write_files(files)
            if not with_figures:  # Without the stamp, the next call renders the whole report.
                command = shlex.join(["popseg", "report", str(run_directory.path)])
                return f"{summary_path.read_bytes().decode()}\n\nTo add the figures to the report: {command}"
            write_atomically(stamp_path, state_digest)
        return f"{summary_path.read_bytes().decode()}\n\nReport: {run_directory.path / 'report.html'}"


def copy_run(source: RunDirectory, destination: RunDirectory) -> None:
    """Copies the inputs of `write_report` (records, finished jobs, search results) and experiment.yaml."""
    run = {key: value for key, value in source.read_run().items() if key != "format"}
    destination.check_usable()
    with destination.acquire_lock():
        start_run(destination, run)
        source.copy_jobs_to(destination)
        copy_history(source, destination)
        existing = [name for name in _INPUT_FILES if (source.path / name).exists()]
        with open_digest_registry(destination) as digest_registry:
            digest_registry.write_files({name: (source.path / name).read_bytes() for name in existing})
    if (source.path / "held-out" / "run.json").exists():
        held_out, held_out_copy = (
            RunDirectory(source.path / "held-out"),
            RunDirectory(destination.path / "held-out"),
        )
        copy_run(held_out, held_out_copy)
        if (candidates := held_out.path / "candidates.json").exists():
            write_atomically(held_out_copy.path / "candidates.json", candidates.read_bytes())
