"""The settings and inputs that decided a trial's scores, by dotted key.

Manifests are the authority: they omit what a job did not read, and hold digests where run.json has paths.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from orchestrator.config.method_settings import list_read_settings
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.errors import InputError
from orchestrator.experiment.layers import flatten_settings
from orchestrator.planning.jobs import compute_digest
from orchestrator.report.frames import Results
from orchestrator.report.variants import Variant
from popseg_models.methods.table import METHODS

type SettingValues = dict[str, Any]

CLASS_SPLIT, VALIDATION_IMAGES, METHOD_SOURCE = "class_split", "validation_images", "method_source"
BASE_MODEL, SUPPORT_LISTS = "base_model", "data.support_lists"
DESCRIPTIVE_KEYS = ("dataset", "recipe", "data.holdout", "data.val_images")
"""These explain a difference, but affect scores only through other settings and the fingerprints."""

_PATH_KEYS = ("data.train_ids", SUPPORT_LISTS, "encoder.weights", "data.skip_unreadable")
_SOURCE_DIGEST = re.compile(r"@([0-9a-f]{16})")


class RecordedSettings(NamedTuple):
    values: SettingValues
    imported_sha256: str | None
    """The digest of this fold's base model, if `--base-model` supplied it."""
    base_sha256: str
    """The digest of the first phase's stored weights."""


@cache
def _get_read_keys(method: str) -> set[str] | None:
    """Returns None for a method that is not built in, whose code is not available."""
    return list_read_settings(METHODS[method]) if method in METHODS else None


def _select_read_settings(method: str, values: SettingValues) -> SettingValues:
    keys = _get_read_keys(method)
    return {key: value for key, value in values.items() if keys is None or key in keys}


def _add_prefix(section: str, values: Mapping[str, Any] | None) -> SettingValues:
    return {f"{section}.{name}": value for name, value in (values or {}).items()}


def get_declared_settings(results: Results, variant: Variant) -> SettingValues:
    """Returns what run.json says of `variant`, without paths and without folds, shots and seeds."""
    run, method = results.run, variant.method
    general = {key: value for key, value in flatten_settings(run["settings"]).items() if "." in key}
    values = general | {"precision": run["precision"]} | run.get("method_settings", {}).get(method, {})
    for key, value in ((results.methods[method].lambda_setting, variant.lam), ("contrast.tau", variant.tau)):
        if key and value is not None:
            values[key] = value
    values |= {key.removeprefix(f"per_method.{method}."): v for key, v in json.loads(variant.axes).items()}
    dataset, is_incremental = run["dataset"], results.is_incremental
    split = [len(dataset["classes"]), *map(dataset.get, ("folds", "has_background", "scored_classes"))]
    return {
        "dataset": dataset["name"],
        "protocol": run["protocol"],
        "recipe": run["recipe"],
        CLASS_SPLIT: compute_digest(split),
        **{
            key: value
            for key, value in _select_read_settings(method, values).items()
            if key not in (*_PATH_KEYS, BASE_MODEL) and (is_incremental or not key.startswith("incremental."))
        },
    }


def read_job(results: Results, kind: str, key: str) -> dict[str, Any]:
    try:
        return results.run_directory.read_stored_manifest(kind, key)["job"]
    except FileNotFoundError as error:
        raise InputError(
            f"{results.run_directory.path / kind / key / 'manifest.json'} is missing, so the settings of its "
            "trials are unknown. Restore it: compare needs the manifests, but not the model files."
        ) from error


def _describe_base_jobs(method: str, jobs: list[dict[str, Any]]) -> SettingValues:
    """`jobs` is the first phase, and then the second if there is one."""
    first = jobs[0]
    values = {"precision": first["precision"]} | _add_prefix("base", first["training"])
    for section in ("encoder", "views", "head", "contrast", "triplet"):
        values |= _add_prefix(section, first[section])
    if first["triplet"]:  # Each job stores the weight of its own phase as `weight`.
        values["triplet.base_weight"] = values.pop("triplet.weight")
    if not first["novel"]:  # The seed of a fully supervised trial is that of its base job.
        del values["base.seed"]
    for job in jobs[1:]:
        section = METHODS[method].base.section if method in METHODS else "second_phase"
        views = {name: job["views"][name] for name in ("size", "scale")}
        values |= _add_prefix(section, job["training"] | job["head"] | views)
    return values


def _describe_update_job(method: str, job: dict[str, Any]) -> SettingValues:
    spec = METHODS[method].update if method in METHODS else None
    values = _add_prefix("update", job["training"]) | _add_prefix("contrast", job["contrast"])
    values |= _add_prefix(spec.section if spec else method, job["options"])
    values["update.min_area"] = job["supports"]["min_area"]
    if job["triplet"]:
        values["triplet.weight"] = job["triplet"]["weight"]
    return values


def read_recorded_settings(
    results: Results, method: str, score_key: str, declared: SettingValues
) -> RecordedSettings:
    """Returns the settings and inputs in the manifests of the finished trial `score_key`."""
    score = read_job(results, "scores", score_key)
    bases = [read_job(results, "base", first_key := score["base"])]
    while bases[0]["parent"]:
        bases.insert(0, read_job(results, "base", first_key := bases[0]["parent"]))
    update = score["update"] and read_job(results, "updates", score["update"])
    values = _describe_base_jobs(method, bases) | (_describe_update_job(method, update) if update else {})

    component_names = [*(job["head"]["kind"] for job in bases), bases[0]["encoder"]["backbone"]]
    source_digest = _SOURCE_DIGEST.search(" ".join([*component_names, (update and update["adapter"]) or ""]))
    imported_digests = [job["imported_sha256"] for job in bases if job.get("imported_sha256")]
    inputs = {
        VALIDATION_IMAGES: score["val_fingerprint"],
        "training_images": bases[0]["train_fingerprint"],
        BASE_MODEL: "supplied" if imported_digests else "trained",
        **({METHOD_SOURCE: source_digest[1]} if source_digest else {}),
        **{f"{job['kind']}_job_version": job["version"] for job in (bases[0], update, score) if job},
    }
    if update:
        is_listed = update["supports"]["listed"] is not None
        inputs[SUPPORT_LISTS] = "listed" if is_listed else None
        if not is_listed:  # Otherwise the fingerprint also covers the list, which differs between trials.
            inputs["support_pool"] = update["supports"]["fingerprint"]
    run_keys = (*DESCRIPTIVE_KEYS, "protocol", CLASS_SPLIT)
    run_values = {k: v for k, v in declared.items() if k in run_keys or k.startswith("incremental.")}
    job_values = {k: v for k, v in _select_read_settings(method, values).items() if not k.endswith(".kind")}
    base_sha256 = results.run_directory.read_stored_manifest("base", first_key)["sha256"]
    return RecordedSettings(run_values | job_values | inputs, next(iter(imported_digests), None), base_sha256)


def get_scoring_size(values: SettingValues) -> int | None:
    """Returns the size to which the protocol resizes the validation masks, if it resizes them."""
    return values["views.size"] if PROTOCOLS[values["protocol"]].scored_at_input_size else None
