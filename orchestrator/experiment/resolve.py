"""An experiment: each method's settings from the recipe, then the experiment file, then the options."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.config.method_settings import (
    build_settings_class,
    collect_setting_types,
    get_setting_types,
    list_added_sections,
    list_read_settings,
)
from orchestrator.config.settings import Settings, split_list
from orchestrator.errors import InputError, build_unknown_name_error
from orchestrator.experiment import layers
from orchestrator.experiment.external_methods import load_external_methods
from orchestrator.experiment.layers import Layer
from orchestrator.experiment.supplied_base import SuppliedBase
from popseg_datasets.catalog import BUILTIN_DATASETS, is_custom_dataset
from popseg_datasets.custom.description import read_description
from popseg_datasets.custom.listing import build_dataset_spec
from popseg_datasets.source import DatasetSpec
from popseg_datasets.yaml_text import GROUPED_NUMBER
from popseg_models.external.loading import load_method
from popseg_models.external.source import MethodSource
from popseg_models.methods.table import METHODS
from popseg_models.spec import MethodSpec


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    """The settings that apply to all methods."""
    layers: Sequence[Layer]
    """The recipe, and then the user's layers."""
    method_sources: tuple[MethodSource, ...] = ()
    base_models: Mapping[str, Mapping[int, SuppliedBase]] = field(default_factory=dict)
    """The models that `base_model` supplies, by method and fold."""
    inherited: Layer = field(default_factory=dict)
    """The settings that `base_models` were trained with. They override only the recipe."""

    @cached_property
    def user_layer(self) -> Layer:
        return layers.collapse_layers(*self.layers[1:])

    @property
    def names_methods(self) -> bool:
        return bool(self.user_layer.get("methods") or self.user_layer.get("tables"))

    @cached_property
    def grid(self) -> dict[str, list[Any]]:
        """The values of each `--grid` axis, by the key of its setting."""
        return {
            key.removeprefix(layers.GRID_PREFIX): values
            for key, values in self.user_layer.items()
            if key.startswith(layers.GRID_PREFIX) and values
        }

    @property
    def methods(self) -> Mapping[str, MethodSpec]:
        """The built-in and the external methods, by name."""
        return _collect_methods(self.method_sources)

    @cached_property
    def dataset_spec(self) -> DatasetSpec:
        return find_dataset_spec(self.settings.dataset)

    @property
    def out(self) -> str:
        return self.settings.out or f"runs/{self.dataset_spec.name}-{self.settings.recipe}"

    @property
    def data_root(self) -> Path | None:
        return self.settings.data_root and self.settings.data_root.expanduser().absolute()

    def _list_layers(self) -> list[Layer]:
        return [self.layers[0], self.inherited, *self.layers[1:]]

    def resolve_method(self, name: str, overrides: Layer | None = None) -> Settings:
        """Returns the settings of one method, with the sections that its spec adds."""
        method = self.methods[name]
        parts = [part for layer in self._list_layers() for part in layers.split_by_method(layer, name)]
        merged = layers.merge_layers(*parts, overrides or {}, dict(method.settings))
        return _validate_settings(merged, build_settings_class(method))

    def flatten_method_settings(self, name: str) -> Layer:
        """Returns the values of the settings that the method reads, by dotted key."""
        values = dump_settings(self.resolve_method(name))
        read_keys = list_read_settings(self.methods[name])
        return {key: value for key, value in values.items() if key in read_keys}

    def describe_method_settings(self, name: str) -> Layer:
        """Returns what `per_method` would have to add to `settings` for this method."""
        general = dump_settings(self.settings)
        keys = collect_setting_types([self.methods[name]], per_method=True)
        values = self.flatten_method_settings(name).items()
        return {key: value for key, value in values if key in keys and value != general.get(key, ...)}

    def apply_overrides(self, layer: Layer) -> Experiment:
        return replace(self, layers=[*self.layers, layer])._revalidate()

    def inherit_settings(self, layer: Layer) -> Experiment:
        return replace(self, inherited=layer)._revalidate()

    def _revalidate(self) -> Experiment:
        return replace(self, settings=_validate_general_settings(self._list_layers()))

    def select_recipe(self) -> Experiment:
        """Returns the experiment without the user's settings and those of `base_models`."""
        names = {"dataset": self.settings.dataset, "recipe": self.settings.recipe}
        return replace(self, layers=[self.layers[0], names], inherited={})

    def list_changed_settings(self, name: str) -> list[str]:
        """Returns the keys that decide this method's results and differ from the recipe's."""
        actual, default = (each.flatten_method_settings(name) for each in (self, self.select_recipe()))
        neutral = ("resources.", "search.", "update.snapshots", "data.support_lists")
        return [k for k in actual if "." in k and not k.startswith(neutral) and actual[k] != default.get(k)]

    def check_settings_are_read(self, names: Collection[str]) -> None:
        """Raises `InputError` if the user changed a setting that none of the methods `names` reads."""
        merged = layers.merge_layers(*self.layers[1:])
        given = {key: value for key, value in merged.items() if not key.startswith(layers.GRID_PREFIX)}
        scopes = [(names, layers.split_by_method(given, None)[0])]
        scopes += [([name], layers.split_by_method(given, name)[1]) for name in names]
        for scope, layer in scopes:
            read_keys = {key for name in scope for key in list_read_settings(self.methods[name])}
            for key in (key for key in layer if key not in read_keys):
                readers = [name for name, method in self.methods.items() if key in list_read_settings(method)]
                # The output of --dry-run is an experiment file that repeats the recipe's values.
                if not readers or self._differs_from_recipe(readers[0], key, layer[key]):
                    raise InputError(
                        f"None of {', '.join(scope)} reads the setting {key}. Remove it, or move it under "
                        f"per_method for one of {', '.join(readers)}."
                    )

    def _differs_from_recipe(self, name: str, key: str, value: Any) -> bool:
        general, specific = layers.split_by_method(self.layers[0], name)
        settings_class, recipe = build_settings_class(self.methods[name]), self.select_recipe()
        for recipe_layers in ([specific, general], [general, specific]):  # Either value is the recipe's.
            base = layers.merge_layers(*recipe_layers, recipe.layers[1])
            changed = layers.merge_layers(base, {key: value})
            if _validate_settings(base, settings_class) == _validate_settings(changed, settings_class):
                return False
        return True


def dump_settings(settings: Settings) -> Layer:
    """Returns the JSON value of each setting, by dotted key."""
    return layers.flatten_settings(settings.model_dump(mode="json", by_alias=True))


def _collect_methods(sources: Sequence[MethodSource]) -> Mapping[str, MethodSpec]:
    return METHODS | {source.name: load_method(source) for source in sources}


def find_dataset_spec(dataset: str, *, hold_out: bool = True) -> DatasetSpec:
    """If `hold_out` is set, a directory without a validation split gets one."""
    if is_custom_dataset(dataset):
        return build_dataset_spec(read_description(Path(dataset).expanduser().absolute(), hold_out=hold_out))
    if dataset not in BUILTIN_DATASETS:
        raise build_unknown_name_error("data set", dataset, [*BUILTIN_DATASETS, "FILE.yaml", "DIR"])
    return BUILTIN_DATASETS[dataset]


def resolve(
    file: Path | None = None, assignments: Sequence[str] = (), axes: Sequence[str] = (), **options: Any
) -> Experiment:
    """`axes` are as for `--grid`. `options` are top-level settings, where None means not given.

    External methods are executed.
    """
    origins = [(layers.read_file_layer(file), f" in {file}")] if file else []
    origins.append(({key: value for key, value in options.items() if value is not None}, ""))
    origins += [(layers.parse_assignment(assignment), "") for assignment in assignments]
    axis_layers = [layers.parse_axis(axis) for axis in axes]
    if repeated := [key for key, count in Counter(chain(*axis_layers)).items() if count > 1]:
        raise InputError(f"--grid gives {repeated[0].removeprefix('grid.'):.80} twice. List all values once.")
    origins += [(layer, "") for layer in axis_layers]
    entries = [str(e) for layer, _ in origins for e in split_list(layer.get("methods") or [])]
    method_sources = load_external_methods(entries)
    methods = _collect_methods(method_sources)
    given = [layers.validate_keys(layer, origin, methods) for layer, origin in origins]

    chosen = layers.merge_layers(*given)
    if empty := [key for key in ("dataset", "recipe") if chosen.get(key, "") is None]:
        raise InputError(f"The setting {empty[0]} is empty. Give a name, or leave it out.")
    dataset = str(chosen.get("dataset", "shapes"))
    family = find_dataset_spec(dataset).family
    if is_custom_dataset(dataset):
        dataset = str(Path(dataset).expanduser().absolute())
    recipe = str(chosen.get("recipe", {"shapes": "shapes", "own": "lite"}.get(family, "paper")))
    protocol = str(chosen.get("protocol"))
    recipe_layer = layers.collapse_layers(
        layers.read_recipe_layer(recipe, family, protocol, methods),
        layers.get_protocol_layer(protocol, family),
    )
    all_layers = [recipe_layer, *given, {"dataset": dataset, "recipe": recipe}]
    return Experiment(_validate_general_settings(all_layers), all_layers, method_sources)


def _validate_general_settings(all_layers: Sequence[Layer]) -> Settings:
    general = layers.merge_layers(*(layers.split_by_method(layer, None)[0] for layer in all_layers))
    return _validate_settings(general, Settings)


def _validate_settings(layer: Layer, settings_class: type[Settings]) -> Settings:
    """Ignores the keys of `layer` that belong to other methods."""
    layer = {key: value for key, value in layer.items() if key in get_setting_types(settings_class)}
    sections: dict[str, Any] = {name: {} for name in list_added_sections(settings_class)}
    try:
        settings = settings_class.model_validate(sections | layers.nest_settings(layer))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        value = "" if isinstance(problem["input"], dict) else f" to {problem['input']!r:.60}"
        has_separator = value and re.fullmatch(r"[-+]?\d+([,'\s.]\d+)+(e-?\d+)?", str(problem["input"]))
        remedy = " Write a decimal point and no thousands separator." * bool(
            has_separator and problem["type"].endswith("_parsing")
        )
        raise InputError(
            f"Cannot set {key}{value}: {problem['msg'].removeprefix('Value error, ')}.{remedy}"
        ) from error
    _check_separators(layer, settings)
    return settings


def _check_separators(layer: Layer, settings: Settings) -> None:
    """Raises `InputError` for a number that validation accepted, but whose separator is a locale's."""
    parsed = layers.flatten_settings(settings.model_dump(by_alias=True))
    for key, value in layer.items():
        result = parsed.get(key)
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, bool) or not isinstance(first, int | float):
            continue
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        for text in texts:
            is_grouped = any(GROUPED_NUMBER.fullmatch(item.strip()) for item in text.split(","))
            if (is_grouped and isinstance(first, int)) or re.search(r"\d,0\d", text):
                raise InputError(
                    f"Cannot set {key} to {text:.60}: it is ambiguous, since a thousands separator or a "
                    "decimal comma would change its value. Write numbers as 10000 or 0.001."
                )
