"""The variants of a method: one for each combination of `--grid`, `--lambda` and `--tau` values."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from orchestrator.config.method_settings import collect_setting_types, list_read_settings
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.config.settings import IncrementalSettings, Settings
from orchestrator.errors import InputError
from orchestrator.experiment.external_methods import get_method_name
from orchestrator.experiment.layers import Layer, split_by_method
from orchestrator.experiment.resolve import Experiment, dump_settings

_OPTION_AXES = ("methods", "tables", "folds", "shots", "seeds", "lambda", "tau")
_INCOMPARABLE_KEYS = ("dataset", "data_root", "recipe", "protocol", "data.holdout", "data.val_images")
_NEUTRAL_KEYS = ("out", "address", "baseline", "resources.", "search.", "data.skip_unreadable")


class Variant(NamedTuple):
    lam: float | None
    tau: float | None
    axes: dict[str, Any]
    """The validated JSON value of each `--grid` setting that the method reads."""
    settings: Settings


def _map_axes_to_settings(experiment: Experiment, name: str) -> dict[str, str]:
    """Returns the setting's key for each grid axis that the method `name` reads and does not fix."""
    method = experiment.methods[name]
    variable_keys = list_read_settings(method) - method.settings.keys()
    general, specific = split_by_method({axis: axis for axis in experiment.grid}, name)
    return {axis: key for key, axis in (general | specific).items() if key in variable_keys}


def count_variants(experiment: Experiment, name: str) -> int:
    """Returns an upper bound, without validating any variant."""
    method, settings = experiment.methods[name], experiment.settings
    axes = [experiment.grid[axis] for axis in _map_axes_to_settings(experiment, name)]
    option_axes = [method.lambda_setting and settings.lam, method.contrast and settings.tau]
    return math.prod(len(values) for values in (*axes, *option_axes) if values)


def list_variants(experiment: Experiment, name: str) -> Iterator[Variant]:
    method, key_by_axis = experiment.methods[name], _map_axes_to_settings(experiment, name)
    values_by_key: dict[str, Sequence[Any]] = {
        key: experiment.grid[axis] for axis, key in key_by_axis.items()
    }
    tau_key = "contrast.tau" if method.lambda_setting and method.contrast else None
    for option, key, values in (
        ("lambda", method.lambda_setting, experiment.settings.lam),
        ("tau", tau_key, experiment.settings.tau),
    ):
        if key and values:
            if key in values_by_key:
                raise InputError(f"Both --{option} and --grid set {key} of {name}. Leave out one of them.")
            values_by_key[key] = values
    seen = set()
    for combination in itertools.product(*values_by_key.values()):
        settings = experiment.resolve_method(name, dict(zip(values_by_key, combination, strict=True)))
        if settings.incremental != IncrementalSettings() and not PROTOCOLS[settings.protocol].incremental:
            raise InputError("The incremental settings need protocol=incremental. Set that, or remove them.")
        lam, tau = (
            operator.attrgetter(key)(settings) if key else None for key in (method.lambda_setting, tau_key)
        )
        dumped = dump_settings(settings) if key_by_axis else {}
        axes = {axis: dumped[key] for axis, key in key_by_axis.items()}
        if (identity := repr((lam, tau, axes))) not in seen:  # 0.001 and 1e-3 are one value.
            seen.add(identity)
            yield Variant(lam, tau, axes, settings)


def describe_recipe_values(experiment: Experiment, name: str) -> Layer:
    """Returns the recipe's value of `lam`, `tau` and each grid axis of the method `name`."""
    method, values = experiment.methods[name], dump_settings(experiment.select_recipe().resolve_method(name))
    return {
        "lam": values.get(method.lambda_setting or ""),
        "tau": values["contrast.tau"] if method.contrast else None,
        **{axis: values[key] for axis, key in _map_axes_to_settings(experiment, name).items()},
    }


def list_shared_axes(experiment: Experiment) -> list[str]:
    """Returns the grid axes that select the data, backbone or base models, which one plan has one of."""
    per_method_keys = collect_setting_types(experiment.methods.values(), per_method=True)
    for axis in experiment.grid:
        if axis in _OPTION_AXES:
            raise InputError(f"{axis} is an axis already. Write --{axis} A,B instead of --grid.")
        if axis in _INCOMPARABLE_KEYS:
            raise InputError(
                f"The rows of one table must share {axis}, so it cannot be in --grid. "
                "Run a sweep for each value, and join them with `popseg compare`."
            )
        if axis.startswith(_NEUTRAL_KEYS) and axis not in per_method_keys:
            raise InputError(f"{axis} changes no result. Use --set instead of --grid.")
    return [
        axis for axis in experiment.grid if not (axis in per_method_keys or axis.startswith("per_method."))
    ]


def check_axes(experiment: Experiment, names: Sequence[str]) -> None:
    settings, dataset_spec = experiment.settings, experiment.dataset_spec
    methods = [experiment.methods[name] for name in names]
    few_shot = [name for name in names if experiment.methods[name].few_shot]
    if few_shot and not dataset_spec.folds:
        supervised = ", ".join(name for name, method in experiment.methods.items() if not method.few_shot)
        raise InputError(
            f"{few_shot[0]} needs folds, and {dataset_spec.title} has none. Choose from {supervised}."
        )
    used = {
        "folds": bool(few_shot),
        "shots": bool(few_shot),
        "lambda": any(method.lambda_setting for method in methods),
        "tau": any(method.contrast for method in methods),
    }
    for axis, is_used in used.items():
        if not is_used and any(layer.get(axis) is not None for layer in experiment.layers[1:]):
            raise InputError(f"None of {', '.join(names)} has a use for --{axis}. Leave it out.")
    for fold in settings.folds or ():
        if few_shot and fold >= len(dataset_spec.folds):
            raise InputError(
                f"{dataset_spec.title} has no fold {fold}. "
                f"Choose --folds from 0 to {len(dataset_spec.folds) - 1}."
            )
    if settings.baseline and get_method_name(settings.baseline) not in names:
        raise InputError(
            f"--baseline {settings.baseline} is not in the sweep. Choose from {', '.join(names)}."
        )
