"""Finds a method's components by the names that keys and stored models use, and builds heads from them.

An external component is found only after `load_method` has run in this process: no name triggers an import.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from popseg_models.external.source import MethodError
from popseg_models.methods.table import METHODS
from popseg_models.spec import BaseSpec, Factory, MethodSpec, UpdateSpec, load_factory

if TYPE_CHECKING:
    from popseg_models.head import Head, HeadInputSpec

BASE_SPECS: dict[str, BaseSpec] = {}
UPDATE_SPECS: dict[str, UpdateSpec] = {}
EXTERNAL_BACKBONES: dict[str, Factory] = {}


def register_components(method: MethodSpec) -> None:
    BASE_SPECS.update({base.name: base for base in (method.base, method.base.first_phase)})
    if method.update and method.update.name:
        UPDATE_SPECS[method.update.name] = method.update


for _method in METHODS.values():
    register_components(_method)


def is_external_name(name: str) -> bool:
    return "@" in name


def find_component[T](components: Mapping[str, T], name: str) -> T:
    if name not in components:
        method_name, _, digest = name.partition("@")
        version = f", unchanged since it was used (source digest {digest[:16]})" * bool(digest)
        raise MethodError(f"it needs the code of the method {method_name}{version}")
    return components[name]


def build_base_head(name: str, input_spec: HeadInputSpec, options: Mapping[str, Any]) -> Head:
    spec = find_component(BASE_SPECS, name)
    head: Head = load_factory(spec.build)(
        input_spec, **{key: options[key] for key in spec.options.model_fields}
    )
    head.input_spec = input_spec
    return head


def build_update_head(
    base: Head, novel_count: int, shot_count: int, name: str | None, options: Mapping[str, Any]
) -> Head:
    """Returns a copy of `base` with untrained rows for the novel classes. `name` is that of an update."""
    head = copy.deepcopy(base)
    if name and (adapt := find_component(UPDATE_SPECS, name).adapt):
        return load_factory(adapt)(head, novel_count, shot_count, **options)
    head.add_classes(novel_count)
    return head
