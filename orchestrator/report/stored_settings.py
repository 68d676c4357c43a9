"""Reads the settings that decided a finished trial from the manifests of its jobs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from orchestrator.planning.jobs import BaseJob, Job, ScoreJob, UpdateJob
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.threads import map_files
from popseg_models.components import UPDATE_SPECS

_COLUMN_NAMES = {
    "imported_sha256": "base_model_sha256",
    "supports.min_area": "update.min_area",
    "new_class_count": "incremental.classes_per_step",
    "rehearsal": "incremental.rehearsal",
}
_STRUCTURAL_FIELDS = {"kind", "base", "update", "parent", "previous", "novel", "classes", "episode_shots"}
_FIELDS_WITH_COLUMNS = {"shot", "seed", "protocol", "precision", "supports.listed"}


def read_manifest(run_directory: RunDirectory, kind: str, key: str) -> dict[str, Any] | None:
    """Returns None if the job's directory was deleted, which a report must tolerate."""
    try:
        return run_directory.read_stored_manifest(kind, key)
    except FileNotFoundError:
        return None


def read_manifests(
    run_directory: RunDirectory, kind: str, keys: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the key and manifest of each finished job among `keys`."""
    manifests = map_files(partial(read_manifest, run_directory, kind), keys, "", lambda *progress: None)
    return ((key, manifest) for key, manifest in zip(keys, manifests, strict=True) if manifest)


def read_trial_settings(run_directory: RunDirectory, score_keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields, for each of `score_keys`, the settings and input digests of its jobs by dotted key."""

    @cache
    def read_base_settings(key: str) -> dict[str, Any]:
        if not (manifest := read_manifest(run_directory, BaseJob.kind, key)):
            return {}
        if parent := manifest["job"]["parent"]:
            settings = _flatten_job(BaseJob, manifest["job"], {"training": "meta"})
            return read_base_settings(parent) | {
                f"meta.{k.removeprefix('meta.')}": v for k, v in settings.items()
            }
        settings = _flatten_job(BaseJob, manifest["job"], {"training": "base"})
        if "triplet.weight" in settings:
            settings["triplet.base_weight"] = settings.pop("triplet.weight")
        if not manifest["job"]["novel"]:  # A fully supervised trial's seed has a column already.
            del settings["base.seed"]
        return settings

    def read_settings(score_key: str) -> dict[str, Any]:
        score = run_directory.read_stored_manifest(ScoreJob.kind, score_key)["job"]
        settings = read_base_settings(score["base"]) | _flatten_job(ScoreJob, score, {})
        if update := score["update"] and read_manifest(run_directory, UpdateJob.kind, score["update"]):
            spec = UPDATE_SPECS.get(update["job"]["adapter"])
            sections = {"training": "update", "options": (spec and spec.section) or "options"}
            settings |= _flatten_job(UpdateJob, update["job"], sections)
        return settings

    return map_files(read_settings, score_keys, "", lambda *progress: None)


def _flatten_job(job_type: type[Job], job: Mapping[str, Any], sections: Mapping[str, str]) -> dict[str, Any]:
    """`sections` maps a field of the description `job` to the section of the settings that it holds."""
    defaults = {name: getattr(job_type, name) for name in job_type.optional_fields}
    settings: dict[str, Any] = {}
    for field, value in (defaults | dict(job)).items():
        if isinstance(value, dict):
            settings |= {f"{sections.get(field, field)}.{name}": item for name, item in value.items()}
        elif field == "version":
            settings[f"{job_type.kind}_job_version"] = value
        elif field not in _STRUCTURAL_FIELDS and field not in sections:
            settings[field] = value
    return {
        _COLUMN_NAMES.get(key, key): value
        for key, value in settings.items()
        if key not in _FIELDS_WITH_COLUMNS
    }
