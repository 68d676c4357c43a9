"""Rebuilds jobs from their manifests."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from orchestrator.errors import InputError
from orchestrator.planning.jobs import BaseJob, Job, UpdateJob, compute_digest
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.threads import map_files
from popseg_models.external.source import MethodError


def read_base_job(run_directory: RunDirectory, key: str) -> BaseJob:
    stored = run_directory.read_stored_manifest(BaseJob.kind, key)["job"]
    parent = stored["parent"] and read_base_job(run_directory, stored["parent"])
    return TypeAdapter(BaseJob).validate_python(stored | {"parent": parent}).override_key(key)


def read_update_job(run_directory: RunDirectory, bases: Mapping[str, BaseJob], key: str) -> UpdateJob:
    stored = run_directory.read_stored_manifest(UpdateJob.kind, key)["job"]
    previous = stored.get("previous") and read_update_job(run_directory, bases, stored["previous"])
    linked_jobs = {"base": bases[stored["base"]], "previous": previous}
    return _UPDATE_ADAPTER.validate_python(stored | linked_jobs).override_key(key)


_UPDATE_ADAPTER = TypeAdapter(UpdateJob)


def find_stored_keys(run_directory: RunDirectory) -> Mapping[str, str]:
    """Maps the current key of each finished job to the key that it is stored under, where they differ.

    Keys of popseg 0.1.0 also covered settings that a job does not read. Manifests are scanned only until
    run.json records the mapping. No file is renamed, so trials keep their keys.
    """
    run = run_directory.read_run() if (run_directory.path / "run.json").exists() else {"trials": []}
    if "stored_keys" in run:
        return run["stored_keys"]
    bases = _read_finished_jobs(run_directory, BaseJob, partial(read_base_job, run_directory))
    updates = _read_finished_jobs(run_directory, UpdateJob, partial(read_update_job, run_directory, bases))
    # If several stored jobs now have one key, the base model of the latest sweep takes precedence.
    planned_keys = {trial["base_key"] for trial in run["trials"]}
    stored_keys = {}
    for key, job in sorted((bases | updates).items(), key=lambda item: item[0] in planned_keys):
        with suppress(MethodError):  # Its method is not available, so no plan has the job.
            stored_keys[compute_digest(job.description)] = key
    return {current: stored for current, stored in stored_keys.items() if current != stored}


def _read_finished_jobs(run_directory: RunDirectory, job_type: type[Job], read_job: Any) -> dict[str, Any]:
    def read_if_valid(key: str) -> Job | None:
        with suppress(InputError, KeyError, OSError, ValueError):
            return read_job(key)
        return None

    keys = sorted(run_directory.list_finished_keys(job_type.kind))
    return {job.key: job for job in map_files(read_if_valid, keys, "", lambda *progress: None) if job}
