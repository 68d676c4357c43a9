"""Finds the models that `base_model` names, and matches them to a sweep's methods and folds."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.method_settings import list_read_settings
from orchestrator.config.weights import get_weights_identity, hash_weights_file
from orchestrator.errors import InputError
from orchestrator.experiment.layers import Layer, flatten_settings, get_protocol_layer
from orchestrator.experiment.resolve import Experiment, dump_settings
from orchestrator.experiment.supplied_base import SuppliedBase
from orchestrator.planning.jobs import Architecture, BaseJob
from orchestrator.planning.plan import select_methods
from orchestrator.storage.files import Location, parse_location
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.stored_jobs import read_base_job
from popseg_datasets.custom.class_names import normalize_class_name
from popseg_datasets.folds import Fold
from popseg_models.components import BASE_SPECS

_SHARED_KEYS = ("encoder.backbone", "encoder.weights")


class _Candidate(NamedTuple):
    base: SuppliedBase
    class_names: Sequence[str]
    head_kind: str


def describe_base_training(job: BaseJob) -> Layer:
    """Returns the settings that trained `job` and are not part of its architecture, by dotted key."""
    settings = flatten_settings(job.training.model_dump(mode="json"), "base.")
    if job.triplet:
        triplet = job.triplet.model_dump(mode="json", include={"margin", "count"})
        settings |= flatten_settings(triplet | {"base_weight": job.triplet.weight}, "triplet.")
    return settings


def load_base_models(experiment: Experiment) -> Experiment:
    """Returns `experiment` with its `base_models`, and with the settings that they were trained with.

    Without `folds`, a run directory or a single model selects the folds that it has.
    """
    settings, dataset_spec = experiment.settings, experiment.dataset_spec
    if not settings.base_model or experiment.base_models:
        return experiment
    names = list(select_methods(experiment))
    if supervised := [name for name in names if not experiment.methods[name].few_shot]:
        raise InputError(f"{supervised[0]} has no novel update, so --base-model leaves it nothing to train.")
    folds = [fold for fold in range(len(dataset_spec.folds)) if fold in (settings.folds or [fold])]
    candidates = _find_candidates(experiment, settings.base_model, folds)
    base_models, errors = {}, []
    for name in names:
        try:
            base_models[name] = {
                fold: _select_base(experiment, name, each) for fold, each in candidates.items()
            }
        except InputError as error:
            errors.append(error)
    if errors and (experiment.names_methods or not base_models):
        raise errors[0]
    inherited: Layer = {"folds": list(candidates)}
    for name, bases in base_models.items():
        inherited |= _build_inherited_layer(experiment, name, next(iter(bases.values())))
    return replace(experiment, base_models=base_models).inherit_settings(inherited)


def _find_candidates(
    experiment: Experiment, template: str, folds: Sequence[int]
) -> dict[int, list[_Candidate]]:
    """Returns, for each fold, the models whose classes are its base classes."""
    locations = {fold: template.replace("{fold}", str(fold)) for fold in folds}
    found = {
        location: _read_candidates(parse_location(location)) for location in dict.fromkeys(locations.values())
    }
    candidates, problems = {}, []
    for fold, location in locations.items():
        mismatches = [_explain_class_mismatch(experiment, fold, each.class_names) for each in found[location]]
        if matches := [
            each for each, mismatch in zip(found[location], mismatches, strict=True) if not mismatch
        ]:
            candidates[fold] = matches
        else:
            problems.append(f"--base-model {location} has no model for fold {fold}: {mismatches[0]}")
    if not candidates or (problems and (experiment.settings.folds or "{fold}" in template)):
        raise InputError(problems[0] if problems else f"{experiment.dataset_spec.title} has no such fold.")
    return candidates


def _explain_class_mismatch(
    experiment: Experiment, fold_index: int, class_names: Sequence[str]
) -> str | None:
    dataset_spec = experiment.dataset_spec
    fold = Fold(len(dataset_spec.classes), dataset_spec.folds[fold_index])
    actual = list(map(normalize_class_name, class_names))
    expected = [normalize_class_name(name) for name in dataset_spec.classes]
    if seen := [dataset_spec.classes[c] for c in fold.novel if expected[c] in actual]:
        return (
            f"it has seen the novel classes {', '.join(seen[:5])}{', …' * (len(seen) > 5)}. "
            "Use `popseg train --without` or `popseg extract --base`, or change --folds."
        )
    if actual != [expected[c] for c in fold.base]:
        return (
            f"its classes are {', '.join(class_names):.200}, but the fold's base classes are, in order, "
            f"{', '.join(dataset_spec.classes[c] for c in fold.base):.200}."
        )
    return None


def _read_candidates(location: Location) -> list[_Candidate]:
    if (location / "run.json").exists():
        return _read_run_candidates(RunDirectory(location))
    if not (isinstance(location, Path) and (location / "model.json").exists()):
        raise InputError(
            f"--base-model {location} is neither a local model nor a run directory: it has no model.json "
            "or run.json. Check the path."
        )
    try:
        stored = json.loads((location / "model.json").read_bytes())
        architecture = Architecture.model_validate(stored["architecture"])
        settings = _describe_architecture(architecture) | stored.get("base_settings", {})
        sha256 = hash_weights_file(location / "model.safetensors").removeprefix("sha256:")
        base = SuppliedBase(str(location), sha256, settings, is_standalone=True)
        return [_Candidate(base, [each["name"] for each in stored["classes"]], architecture.head.kind)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{location} is damaged ({type(error).__name__}). Copy it again.") from error


def _read_run_candidates(run_directory: RunDirectory) -> list[_Candidate]:
    """Returns the finished first-phase models of the directory's latest sweep."""
    run, finished_keys = run_directory.read_run(), run_directory.list_finished_keys("base")
    keys = sorted({trial["base_key"] for trial in run["trials"]} & finished_keys)
    jobs = {job.key: job for key in keys for job in read_base_job(run_directory, key).lineage}

    def describe_job(job: BaseJob) -> SuppliedBase:
        manifest = run_directory.read_manifest(job)
        children = [child for child in jobs.values() if child.parent and child.parent.key == job.key]
        return SuppliedBase(
            str(run_directory.path / job.kind / job.key),
            manifest["sha256"],
            _describe_architecture(job.architecture) | describe_base_training(job),
            seconds=manifest["seconds"],
            second_phases=tuple(
                replace(describe_job(child), description=child.description)
                for child in children
                if child.head.kind in BASE_SPECS
            ),
        )

    if not jobs:
        raise InputError(f"--base-model {run_directory.path} has no finished base model. Finish its sweep.")
    return [
        _Candidate(describe_job(job), [run["dataset"]["classes"][c] for c in job.fold.base], job.head.kind)
        for job in jobs.values()
        if not job.parent
    ]


def _describe_architecture(architecture: Architecture) -> Layer:
    tree: dict[str, Any] = architecture.model_dump(mode="json", include={"encoder", "views"})
    if not architecture.encoder.frozen:  # The model holds the backbone, so none is downloaded.
        tree["encoder"]["weights"] = "random"
    return flatten_settings(tree | {"head": architecture.head.options})


def _select_base(experiment: Experiment, name: str, candidates: Sequence[_Candidate]) -> SuppliedBase:
    """Returns the candidate that the method `name` can update, and that is closest to its own settings."""
    bases, errors = [], []
    for candidate in candidates:
        try:
            bases.append(_adapt_to_method(experiment, name, candidate))
        except InputError as error:
            errors.append((candidate.head_kind != experiment.methods[name].base.first_phase.name, error))
    if not bases:
        raise min(errors, key=lambda item: item[0])[1]
    values = dump_settings(experiment.resolve_method(name))
    best, *others = sorted(bases, key=lambda base: len(base.list_conflicts(values)))
    for other in others:
        is_tied = len(other.list_conflicts(values)) == len(best.list_conflicts(values))
        if is_tied and (keys := best.list_conflicts(other.settings)):
            raise InputError(
                f"--base-model has several models for {name}, which differ in {keys[0]}. Choose one with "
                f"--set {keys[0]}={best.settings[keys[0]]} or {other.settings[keys[0]]}."
            )
    return best


def _adapt_to_method(experiment: Experiment, name: str, candidate: _Candidate) -> SuppliedBase:
    """Returns the model with the settings that the method reads. Raises `InputError` if they conflict."""
    method, base = experiment.methods[name], candidate.base
    spec, read_keys = method.base.first_phase, list_read_settings(method)
    if candidate.head_kind != spec.name:
        raise InputError(
            f"{name} needs a base model with the head {spec.name}, but {base.location} has "
            f"{candidate.head_kind}. Change --methods or --base-model."
        )
    has_triplet = "triplet.base_weight" in base.settings
    if "base.lr" in base.settings and has_triplet != method.triplet:
        raise InputError(
            f"{base.location} was trained {'with' if has_triplet else 'without'} the triplet loss, unlike "
            f"the base model of {name}. Change --methods or --base-model."
        )
    # For a model that does not record its training, any departure from the recipe would have no effect.
    recipe_values = experiment.select_recipe().flatten_method_settings(name)
    settings = {k: v for k, v in recipe_values.items() if k.startswith("base.") and k != "base.filter_novel"}
    settings |= {re.sub(r"^head\b", spec.section, key): value for key, value in base.settings.items()}
    if (weights := settings["encoder.weights"]).startswith("sha256:"):
        if get_weights_identity(experiment.settings.encoder) != weights:
            raise InputError(
                f"{base.location} was trained on frozen weights from a file ({weights:.23}…). "
                "Give that file with --set encoder.weights=FILE."
            )
        del settings["encoder.weights"]
    base = replace(base, settings={key: value for key, value in settings.items() if key in read_keys})
    inheriting = experiment.inherit_settings(_build_inherited_layer(experiment, name, base))
    base.check_settings(name, dump_settings(inheriting.resolve_method(name)))
    return base


def _build_inherited_layer(experiment: Experiment, name: str, base: SuppliedBase) -> Layer:
    """Omits the settings that the protocol requires, so that a model that violates them is refused."""
    required = get_protocol_layer(experiment.settings.protocol, experiment.dataset_spec.family)
    shared_keys = () if experiment.methods[name].backbone else _SHARED_KEYS
    return {
        key if key in shared_keys else f"per_method.{name}.{key}": value
        for key, value in base.settings.items()
        if key not in required
    }
