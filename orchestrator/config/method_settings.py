"""Which settings a method has, and which of them its jobs read."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from orchestrator.config.settings import PerMethodSettings, SecondPhaseSettings, Settings, UpdateSettings
from orchestrator.errors import InputError
from popseg_models.spec import BaseSpec, MethodSpec, Section, UpdateSpec

SET_BY_METHODS = ("encoder.rectified", "encoder.stages")
_SHARED_BY_METHODS = ("encoder.backbone", "encoder.weights")
_BASE_IMAGE_FIELDS = {"resample", "distinct", "pool_images", "base_views"}
_TRAINING_SET_FIELDS = _BASE_IMAGE_FIELDS | {"support_views"}


def build_settings_class(method: MethodSpec) -> type[Settings]:
    """Returns `Settings` with the sections of `method` added."""
    return _build_settings_class(method.base, method.update)


@cache
def _build_settings_class(base: BaseSpec, update: UpdateSpec | None) -> type[Settings]:
    sections: list[tuple[str, Any]] = [(base.first_phase.section, base.first_phase.options)]
    if base.parent:
        sections.append((base.section, create_model("Phase", __base__=(SecondPhaseSettings, base.options))))
    if update and update.options:
        sections.append((update.section, update.options))
    fields: dict[str, Any] = {}
    for name, options in sections:
        if name in fields or hasattr(Settings, name) or name in Settings.model_fields:
            raise InputError(f"A method's settings section {name!r} is already in use. Rename the method.")
        fields[name] = (options, ...)
    return create_model("MethodSettings", __base__=Settings, **fields)


def list_added_sections(settings_class: type[Settings]) -> list[str]:
    return [name for name in settings_class.model_fields if name not in Settings.model_fields]


def _list_fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _list_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field.annotation


@cache
def get_setting_types(settings_class: type[BaseModel]) -> dict[str, Any]:
    """Returns the annotation of each setting, by dotted key."""
    return dict(_list_fields(settings_class))


def collect_setting_types(methods: Iterable[MethodSpec], *, per_method: bool = False) -> dict[str, Any]:
    """Returns the settings that a user may give. With `per_method`, only those that may differ by method."""
    types = {k: v for method in methods for k, v in get_setting_types(build_settings_class(method)).items()}
    excluded = set(SET_BY_METHODS)
    if per_method:
        excluded |= {
            *_SHARED_BY_METHODS,
            *get_setting_types(Settings).keys() - get_setting_types(PerMethodSettings),
        }
    return {key: annotation for key, annotation in types.items() if key not in excluded}


def list_unread_base_fields(base: BaseSpec) -> set[str]:
    """Returns the fields of `BaseTrainingSettings` that cannot affect the training of `base`."""
    return ({"orthogonality"} - base.objective_settings) | (set() if base.episodic else {"episode_area"})


def list_unread_update_fields(
    base: BaseSpec, update: UpdateSpec | None, *, rehearsal: bool = True
) -> set[str]:
    """Returns the fields of `UpdateSettings` that cannot affect `update`."""
    if update is None or update.kind == "fit":
        return UpdateSettings.model_fields.keys() - ({"min_area"} if update else set())
    unread = set() if update.adapt else {"orthogonality", "relabel"} - base.objective_settings
    if not rehearsal:
        unread |= _BASE_IMAGE_FIELDS | {"relabel"}
    return unread | (_TRAINING_SET_FIELDS if update.initialize_from_replay else set())


def list_read_settings(method: MethodSpec) -> set[str]:
    """Returns the dotted keys of the settings that the jobs of `method` read."""
    unread = {f"base.{name}" for name in list_unread_base_fields(method.base.first_phase)}
    unread |= {f"update.{name}" for name in list_unread_update_fields(method.base, method.update)}
    if method.base.parent:
        unread |= {f"{method.base.section}.{name}" for name in list_unread_base_fields(method.base)}
    unread_sections = ("contrast.",) * (not method.contrast) + ("triplet.",) * (not method.triplet)
    keys = get_setting_types(build_settings_class(method)).keys() - unread
    return {key for key in keys if not key.startswith(unread_sections)}
