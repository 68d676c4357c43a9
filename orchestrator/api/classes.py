"""A model's classes: their names, their values in masks, and their colours."""

import colorsys
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from orchestrator.config.settings import Section
from orchestrator.errors import InputError, build_unknown_name_error
from popseg_datasets.custom.class_names import normalize_class_name
from popseg_datasets.custom.schema import COLOUR_OFFSET, MAX_CLASSES
from popseg_datasets.source import IGNORE, DatasetSpec


class ModelClass(Section):
    name: str
    value: Annotated[int, Field(ge=0, le=IGNORE)]
    """The class's value in predicted masks."""
    colour: Annotated[str, Field(pattern="^#[0-9a-f]{6}$")]


def append_classes(
    existing_classes: Sequence[ModelClass], dataset_spec: DatasetSpec, class_ids: Iterable[int]
) -> list[ModelClass]:
    """Returns `existing_classes` followed by the classes `class_ids` of `dataset_spec`.

    Each added class keeps its colour in the dataset's masks, and its mask value if that is unused.
    """
    classes, class_ids = list(existing_classes), list(class_ids)
    if len(classes) + len(class_ids) > MAX_CLASSES + 1:
        raise InputError(f"A model has at most {MAX_CLASSES} classes besides the background. Add fewer.")
    dataset_values = dataset_spec.mask_values or [
        class_id + dataset_spec.first_value for class_id in range(len(dataset_spec.classes))
    ]
    for class_id in class_ids:
        used_values, dataset_value = {other.value for other in classes}, dataset_values[class_id]
        rgb = _generate_colour(len(classes))
        if dataset_value is None:
            preferred_values = [IGNORE]
        elif dataset_value >= COLOUR_OFFSET:
            preferred_values, rgb = [class_id], dataset_value - COLOUR_OFFSET
        else:
            preferred_values = [dataset_value] if 0 <= dataset_value <= IGNORE else []
        reserved_values = {value for other, value in enumerate(dataset_values) if other != class_id}
        free_values = (value for value in range(IGNORE + 1) if value not in reserved_values)
        value = next(
            candidate
            for candidate in itertools.chain(preferred_values, free_values, range(IGNORE + 1))
            if candidate not in used_values
        )
        classes.append(ModelClass(name=dataset_spec.classes[class_id], value=value, colour=f"#{rgb:06x}"))
    return classes


def _generate_colour(class_index: int) -> int:
    """Returns 0xRRGGBB: black for index 0, then hues a golden angle apart, so that neighbours contrast."""
    hsv = (
        class_index * 0.618034 % 1,
        (0.9, 0.55)[class_index % 2],
        (1, 0.85, 0.65)[class_index % 3] * (class_index > 0),
    )
    return int.from_bytes(bytes(round(255 * component) for component in colorsys.hsv_to_rgb(*hsv)))


def build_palette(classes: Sequence[ModelClass]) -> np.ndarray:
    """Returns the RGB colours [256, 3], indexed by mask value."""
    colours = np.full((IGNORE + 1, 3), 255, np.uint8)
    for model_class in classes:
        colours[model_class.value] = list(bytes.fromhex(model_class.colour[1:]))
    return colours


def match_class_name(name: str, known_names: Sequence[str]) -> str | None:
    """Returns the entry of `known_names` equal to `name` up to case, spacing and Unicode form, or None."""
    if name in known_names:
        return name
    return next(
        (
            candidate
            for candidate in known_names
            if normalize_class_name(candidate) == normalize_class_name(name)
        ),
        None,
    )


def match_dataset_classes(dataset_spec: DatasetSpec, classes: Sequence[ModelClass]) -> DatasetSpec:
    """Returns `dataset_spec` with the model's spelling of each class name that is also in `classes`."""
    names = [model_class.name for model_class in classes]
    return replace(
        dataset_spec, classes=[match_class_name(name, names) or name for name in dataset_spec.classes]
    )


def find_class_ids(names: Iterable[str], dataset_spec: DatasetSpec) -> tuple[int, ...]:
    class_ids = set()
    for name in names:
        if (match := match_class_name(name, dataset_spec.classes)) is None:
            raise build_unknown_name_error("class", name.strip(), dataset_spec.classes)
        class_ids.add(dataset_spec.classes.index(match))
    return tuple(sorted(class_ids))
