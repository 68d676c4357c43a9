"""The run directory. A job is done when its manifest exists, and the manifest is written last."""

import json
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.machine import get_cache_directory
from orchestrator.errors import InputError
from orchestrator.planning.jobs import Job, compute_digest
from orchestrator.planning.plan import PendingJobs, Plan, deduplicate_jobs, list_unfinished_updates
from orchestrator.storage import files as storage
from orchestrator.storage.environment import describe_environment
from orchestrator.storage.files import Location, write_atomically

FORMAT = 1
PARQUET_FILES = ("trials.parquet", "classes.parquet", "summary.parquet")
_JOB_FILE = re.compile(r"((?:base|updates|scores)/\w+)/.*")
_LOG_FILE = re.compile(r"logs/ray\.log|(tensorboard|weights)/.*")
_SHARD_FILE = re.compile(r"[0-9a-f]{16}\.npz|\.[0-9a-f]{32}\.part")
_TEMPORARY_FILE = re.compile(r"(^|/)(\.|shards/|checkpoint\.)")


@dataclass(frozen=True)
class RunDirectory:
    path: Location

    @property
    def local_path(self) -> Path:
        """The directory for files that are appended to. For a run directory in S3, it is in the cache."""
        return (
            self.path
            if isinstance(self.path, Path)
            else get_cache_directory() / "runs" / compute_digest(str(self.path))
        )

    @property
    def log_file(self) -> Path:
        return self.local_path / "logs" / "ray.log"

    def publish_directory(self, name: str) -> None:
        """Uploads the subdirectory `name` of `local_path`, if the run directory is in S3."""
        if self.local_path != self.path:
            for file in storage.list_files(self.local_path / name):
                write_atomically(self.path / name / file, (self.local_path / name / file).read_bytes())

    def get_job_file(self, job: Job, name: str) -> Location:
        return self.path / job.kind / job.key / name

    def list_keys_with_file(self, kind: str, name: str) -> set[str]:
        if isinstance(self.path, Path):
            return {file.parent.name for file in (self.path / kind).glob(f"*/{name}")}
        files = (file.partition("/") for file in (self.path / kind).list_files())
        return {key for key, _, file_name in files if file_name == name}

    def list_finished_keys(self, kind: str) -> set[str]:
        return self.list_keys_with_file(kind, "manifest.json")

    def is_done(self, job: Job) -> bool:
        return self.get_job_file(job, "manifest.json").exists()

    def read_manifest(self, job: Job) -> dict[str, Any]:
        return self.read_stored_manifest(job.kind, job.key)

    def read_stored_manifest(self, kind: str, key: str) -> dict[str, Any]:
        try:
            return json.loads((self.path / kind / key / "manifest.json").read_bytes())
        except ValueError as error:
            raise self.build_damage_error(kind, key) from error

    def build_damage_error(self, kind: str, key: str) -> InputError:
        return InputError(f"{self.path / kind / key} is damaged. Delete it and run the sweep again.")

    def mark_finished(self, job: Job, **fields: Any) -> None:
        manifest = {"key": job.key, "job": job.description, **fields, **describe_environment()}
        write_atomically(self.get_job_file(job, "manifest.json"), json.dumps(manifest).encode())
        for name in storage.list_files(self.get_job_file(job, "")):
            if name in ("checkpoint.pt", "checkpoint.step", "failure.txt") or name.endswith(".part"):
                self.get_job_file(job, name).unlink(missing_ok=True)

    def read_progress(self, job: Job) -> object:
        """Returns a value that changes whenever the job stores a checkpoint or finishes."""
        step = self.get_job_file(job, "checkpoint.step")
        return self.is_done(job) or (step.exists() and step.read_bytes())

    def mark_failed(self, job: Job, reason: str, traceback: str = "") -> None:
        write_atomically(self.get_job_file(job, "failure.txt"), f"{reason}\n\n{traceback}".rstrip().encode())

    def read_failure(self, job: Job) -> str | None:
        """Returns the first line of the job's failure.txt, if it has failed."""
        file = self.get_job_file(job, "failure.txt")
        is_failed = file.exists() and not self.is_done(job)
        return file.read_bytes().decode().partition("\n")[0] if is_failed else None

    def is_pending(self, job: Job) -> bool:
        return not self.is_done(job) and not self.get_job_file(job, "failure.txt").exists()

    def clear_failures(self) -> None:
        for kind in ("base", "updates", "scores"):
            for key in self.list_keys_with_file(kind, "failure.txt"):
                (self.path / kind / key / "failure.txt").unlink(missing_ok=True)

    def find_pending_jobs(self, plan: Plan) -> PendingJobs:
        """Returns the evaluations that are missing, and the training that they need."""
        scored = self.list_finished_keys("scores")
        scores = [job for job in plan.scores if job.key not in scored]
        trained = self.list_finished_keys("base") | self.list_finished_keys("updates") if scores else set()
        updates = list_unfinished_updates(scores, trained)
        untrained = deduplicate_jobs(s.base for s in scores if s.base.key not in trained)
        bases = deduplicate_jobs(
            job
            for base in untrained
            for job in base.lineage
            if not (job.key in trained or job.imported_sha256)
        )
        return PendingJobs(bases, updates, scores)

    def read_run(self) -> dict[str, Any]:
        try:
            run = json.loads((self.path / "run.json").read_bytes())
            format_version = int(run["format"])
            if format_version <= FORMAT and not isinstance(run["trials"], list):
                raise TypeError("trials is not a list")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} is not a run directory: it has no readable run.json. Check the path."
            ) from error
        if format_version > FORMAT:
            raise InputError(
                f"{self.path} has format {format_version}, and this popseg reads {FORMAT}. Upgrade popseg."
            )
        return run

    def has_run(self, run: dict[str, Any]) -> bool:
        file = self.path / "run.json"
        return file.exists() and file.read_bytes() == _encode_run(run)

    def write_run(self, run: dict[str, Any]) -> None:
        """Writes run.json. `report.start_run` also removes the report of any other plan."""
        write_atomically(self.path / "run.json", _encode_run(run))

    def check_usable(self) -> None:
        if (self.path / "run.json").exists():
            self.read_run()
        elif isinstance(self.path, Path) and self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Give a directory.")
        elif conflicts := [name for name in (*PARQUET_FILES, "report.html") if (self.path / name).exists()]:
            raise InputError(f"{self.path} is not a run directory, but has a {conflicts[0]}. Change --out.")

    def remove_shards(self) -> None:
        for name in filter(_SHARD_FILE.fullmatch, storage.list_files(self.path / "shards")):
            (self.path / "shards" / name).unlink(missing_ok=True)
        if isinstance(self.path, Path):
            with suppress(OSError):  # It may hold files of the user's.
                (self.path / "shards").rmdir()

    def acquire_lock(self) -> AbstractContextManager[None]:
        busy_message = f"Another sweep is running in {self.path}. Wait for it, or change --out."
        return storage.acquire_lock(self.path / ".lock", busy_message)

    def copy_jobs_to(self, destination: RunDirectory) -> None:
        """Copies the finished jobs that `destination` lacks, manifests last, and the logs of this run."""
        files = storage.list_files(self.path)
        finished = {name.rpartition("/")[0] for name in files if name.endswith("/manifest.json")}
        missing = {job for job in finished if not (destination.path / job / "manifest.json").exists()}
        for name in sorted(files, key=lambda name: name.endswith("manifest.json")):
            job = _JOB_FILE.fullmatch(name)
            if not _TEMPORARY_FILE.search(name) and (job[1] in missing if job else _LOG_FILE.fullmatch(name)):
                content, copy = (self.path / name).read_bytes(), destination.path / name
                # A log only grows, so any other content under its name is not this run's.
                if job or not copy.exists() or content.startswith(copy.read_bytes()):
                    write_atomically(copy, content, durable=False)


def _encode_run(run: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **run}).encode()
