"""Sources of settings, each flattened to dotted keys: recipes, experiment files and `--set`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.method_settings import collect_setting_types
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.config.settings import split_list
from orchestrator.errors import InputError, build_unknown_name_error
from orchestrator.experiment.external_methods import is_method_file
from popseg_datasets.catalog import is_custom_dataset
from popseg_datasets.yaml_text import parse_yaml, read_yaml
from popseg_models.spec import MethodSpec

Layer = dict[str, Any]

RECIPES = ("paper", "released", "lite", "smoke", "shapes")
_RECIPE_DIRECTORY = Path(__file__).parents[1] / "config" / "recipes"
_EXCLUSIVE_PAIRS = [("epochs", "steps"), ("steps", "epochs"), ("methods", "tables"), ("tables", "methods")]
GRID_PREFIX = "grid."
EXPERIMENT_FILE = "experiment.yaml"
"""In a run directory, it repeats the latest sweep there."""
_PATH_KEYS = ("data_root", "out", "base_model", "encoder.weights", "data.train_ids", "data.support_lists")


def _list_entries(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if (
            isinstance(value, Mapping)
            and key != "search.space"
            and key.removeprefix(GRID_PREFIX).count(".") < 3
        ):
            yield from _list_entries(value, f"{key}.")
        else:
            yield key, value


def flatten_settings(tree: Mapping[Any, Any], prefix: str = "") -> Layer:
    return dict(_list_entries(tree, prefix))


def _flatten_user_input(tree: Mapping[Any, Any], origin: str) -> Layer:
    """Raises `InputError` if a setting is given both by its dotted key and in its section."""
    counts = Counter(key for key, _ in _list_entries(tree))
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise InputError(
            f"The setting {repeated[0]:.80} is given twice{origin}, in two spellings. Remove one."
        )
    return flatten_settings(tree)


def nest_settings(layer: Layer) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in layer.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def merge_layers(*layers: Layer) -> Layer:
    """Later layers take precedence. One that sets `steps` also removes an earlier `epochs`, and so on.

    A single value also removes an earlier grid axis of the same setting.
    """
    merged: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            merged.pop(GRID_PREFIX + key, None)
            for given, excluded in _EXCLUSIVE_PAIRS:
                if value is not None and key.rpartition(".")[2] == given:
                    merged.pop(key.removesuffix(given) + excluded, None)
        merged |= layer
    return merged


def collapse_layers(*layers: Layer) -> Layer:
    """As `merge_layers`, but a setting also removes the earlier `per_method` values that it overrides."""
    merged: Layer = {}
    for layer in layers:
        for name in {key.split(".")[1] for key in merged if key.startswith("per_method.")}:
            shadows = {f"per_method.{name}.{key}": value for key, value in layer.items()}
            merged = {k: v for k, v in merge_layers(merged, shadows).items() if k not in shadows}
        merged = merge_layers(merged, layer)
    return merged


def split_by_method(layer: Layer, method_name: str | None) -> tuple[Layer, Layer]:
    """Returns the settings of `layer` for all methods, and those under `per_method` for this one."""
    prefix = f"per_method.{method_name}."
    return (
        {key: value for key, value in layer.items() if not key.startswith("per_method.")},
        {key.removeprefix(prefix): value for key, value in layer.items() if key.startswith(prefix)},
    )


def read_recipe_layer(name: str, dataset: str, protocol: str, methods: Mapping[str, MethodSpec]) -> Layer:
    """Returns a recipe, with the defaults that each of `methods` has for it under `per_method`."""
    if name not in RECIPES:
        raise build_unknown_name_error("recipe", name, RECIPES)
    recipe = read_yaml(_RECIPE_DIRECTORY / f"{name}.yaml", InputError, typed=True)
    layers = []
    if "extends" in recipe:
        layers.append(read_recipe_layer(recipe.pop("extends"), dataset, protocol, methods))
    trees = {f"per_method.{key}.": dict(method.recipes.get(name, {})) for key, method in methods.items()}
    for prefix, tree in ({"": recipe} | trees).items():
        for_dataset = tree.pop("per_dataset", {}).get(dataset, {})
        for_protocol = tree.pop("per_protocol", {}).get(protocol, {})
        layers += [flatten_settings(part, prefix) for part in (tree, for_dataset, for_protocol)]
    return merge_layers(*layers)


def get_protocol_layer(protocol: str, dataset: str) -> Layer:
    tree = dict(PROTOCOLS[protocol].defaults) if protocol in PROTOCOLS else {}
    for_dataset = tree.pop("per_dataset", {}).get(dataset, {})
    return tree | for_dataset


def read_file_layer(file: Path) -> Layer:
    """Reads an experiment file. Its paths are relative to its directory."""
    tree = read_yaml(file, InputError, typed=True)
    if not isinstance(tree, dict):
        raise InputError(f"{file} holds no settings. Write them one on a line, such as 'dataset: voc'.")
    layer = _flatten_user_input(tree, f" in {file}")
    for key in ("lambda", "tau", *(key for key in layer if key.startswith(GRID_PREFIX))):
        if re.fullmatch(r"0,\d+", text := str(layer.get(key))):
            raise InputError(
                f"Cannot set {key} in {file} to {text:.40}: the comma may be a decimal separator. "
                f"Write {text.replace(',', '.'):.40}, or the list [{text.replace(',', ', '):.40}]."
            )
    for key, value in layer.items():
        if key.startswith(GRID_PREFIX):
            layer[key] = _list_axis_values(value, f"{key} in {file}")
    if file.name == EXPERIMENT_FILE and (file.parent / "run.json").exists():
        layer.setdefault("out", ".")
    return resolve_paths(layer, file.parent)


def resolve_paths(layer: Layer, directory: Path = Path()) -> Layer:
    """Returns `layer` with its relative paths joined to `directory`."""

    def resolve_path(value: str | Path) -> str:
        return str((directory / Path(value).expanduser()).absolute())

    def resolve_value(key: str, value: Any) -> Any:
        if key.startswith(GRID_PREFIX) and value:
            return [resolve_value(key.removeprefix(GRID_PREFIX), item) for item in value]
        if key == "methods" and any(is_method_file(str(entry)) for entry in split_list(value)):
            return [resolve_path(e) if is_method_file(str(e)) else e for e in split_list(value)]
        is_keyword = key == "encoder.weights" and value in ("pretrained", "random")
        is_path = key in _PATH_KEYS or (key == "dataset" and is_custom_dataset(str(value), directory))
        if is_path and isinstance(value, str | Path) and not is_keyword and "://" not in str(value):
            return resolve_path(value)
        return value

    return {key: resolve_value(key, value) for key, value in layer.items()}


def parse_assignment(assignment: str) -> Layer:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f"--set {assignment} has no value. Write it as --set {key}=VALUE.")
    if key.strip().startswith(GRID_PREFIX) and text.strip() != "null":
        return parse_axis(assignment.strip().removeprefix(GRID_PREFIX))
    value = parse_yaml(text, f"--set {key}", InputError, typed=True)
    if re.search(r"(^|\s)#", text) and "#" not in str(value):
        raise InputError(f"--set {key}: the text from # on is read as a comment. Put the value in quotes.")
    return _flatten_user_input({key.strip(): value}, "")


def parse_axis(assignment: str) -> Layer:
    key, _, text = (part.strip() for part in assignment.partition("="))
    if not text:
        raise InputError(f"--grid {assignment} has no values. Write it as --grid {key}=A,B.")
    if not key.endswith(".scale") and re.fullmatch(r"\[[^][]*\]", text):  # Only a scale is itself a list.
        text = text[1:-1]
    return {GRID_PREFIX + key: _list_axis_values(text, f"--grid {key}")}


def _list_axis_values(given: Any, origin: str) -> list[Any] | None:
    """Returns the values of a grid axis, from a list, one value, or text with commas. None removes it."""
    if isinstance(given, str):
        has_braces = "{" in given  # YAML would read the {fold} of a path as a mapping.
        given = split_list(given) if has_braces else parse_yaml(f"[{given}]", origin, InputError, typed=True)
    if given == []:
        raise InputError(f"{origin} has no values. Give at least one, or remove it.")
    return given if given is None or isinstance(given, list) else [given]


def validate_keys(layer: Layer, origin: str, methods: Mapping[str, MethodSpec]) -> Layer:
    """Returns `layer` without empty sections. Raises `InputError` for a key that no method has."""
    general_types = collect_setting_types(methods.values())
    per_method_types = collect_setting_types(methods.values(), per_method=True)
    sections = {key.partition(".")[0] for key in general_types if "." in key} | {"per_method", "grid"}
    layer = {key: value for key, value in layer.items() if not (key in sections and value is None)}
    entries = [
        (key.removeprefix(GRID_PREFIX), item)
        for key, value in layer.items()
        for item in (value if key.startswith(GRID_PREFIX) and value else [value])
    ]
    for key, value in entries:
        types, prefix = general_types, ""
        if key.startswith("per_method."):
            method_name = key.split(".")[1]
            if method_name not in methods:
                raise build_unknown_name_error(f"method under per_method{origin}:", method_name, methods)
            types, prefix = per_method_types, f"per_method.{method_name}."
        if key.removeprefix(prefix) not in types:
            raise build_unknown_name_error(f"setting{origin}", key, [prefix + name for name in types])
        if isinstance(value, bool) and types[key.removeprefix(prefix)] is not bool:  # It would be 0 or 1.
            raise InputError(
                f"Cannot set {key}{origin} to {str(value).lower()}. Give a value, or null for none."
            )
    return layer
