"""Infers the classes of masks that have no dataset file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from popseg_datasets.custom.class_lists import ClassList
from popseg_datasets.custom.class_names import BACKGROUND, IGNORE_LABEL, normalize_class_name
from popseg_datasets.custom.masks import decode_mask
from popseg_datasets.custom.schema import COLOUR_OFFSET, MAX_CLASSES, format_mask_value
from popseg_datasets.source import IGNORE, DataError

FOREGROUND = "foreground"

_MAX_CLASSES_IN_ONE_MASK = 64
_MIN_INSTANCE_COUNT = 20
_MAX_INDEX_GAP = 32
"""Values are indices, not grey levels, if the largest exceeds their count by at most this."""
_VOC_VOID = COLOUR_OFFSET + 0xE0E0C0
_RENAMING_HINT = "To name or change them, edit the file that `popseg check --save FILE.yaml` writes."


def choose_mask_classes(
    masks: Sequence[Path], value_sets: Sequence[frozenset[int]], class_list: ClassList | None
) -> tuple[dict[str, Any], str]:
    """Returns the keys of a dataset file that give the values' meaning, and a note for the user."""
    values = frozenset().union(*value_sets)
    if not values - {0, COLOUR_OFFSET}:
        state = "holds only the background" if values else "cannot be read as a mask"
        raise DataError(
            f"{masks[0]} {state}, and no other mask shows a class. Export the masks again as PNG."
        )
    most_varied_mask, most_varied_values = max(
        zip(masks, value_sets, strict=True), key=lambda item: len(item[1])
    )
    if class_list:
        return _apply_class_list(
            class_list, values, most_varied_mask
        ), f"Class names are from {class_list.origin}."
    ignored_values = {value for value in values if value < 0 or value == 0xFFFF} if len(values) > 2 else set()
    foreground = sorted(values - ignored_values - {0, COLOUR_OFFSET})
    if (
        foreground
        and foreground[-1] < COLOUR_OFFSET
        and _has_instance_ids(most_varied_mask, most_varied_values, value_sets)
    ):
        note = f"Mask values are instance ids, so each but 0 is the class {FOREGROUND}. {_RENAMING_HINT}"
        return {
            "classes": [BACKGROUND, FOREGROUND],
            "instances": "true",
            **_build_ignore(ignored_values),
        }, note
    if len(most_varied_values) > _MAX_CLASSES_IN_ONE_MASK or len(foreground) > MAX_CLASSES:
        raise DataError(
            f"The masks hold {len(values)} values, {len(most_varied_values)} of them in {most_varied_mask}: "
            "too many for classes. If they were smoothed or compressed with loss, export them again "
            "as PNG. If they are instance ids, write a data set file with instances: true."
        )
    if foreground in ([1], [IGNORE], [1, IGNORE]):  # The mask reader decides what 255 means beside 1.
        note = f"The masks have one class, named {FOREGROUND}. {_RENAMING_HINT}"
        return {"classes": [BACKGROUND, FOREGROUND], **_build_ignore(ignored_values)}, note
    indices = [value for value in foreground if value != IGNORE]
    if IGNORE in foreground and indices[-1] <= len(indices) + _MAX_INDEX_GAP:
        foreground, ignored_values = indices, ignored_values | {IGNORE}
    names = {
        format_mask_value(value): f"class_{format_mask_value(value).lstrip('#')}" for value in foreground
    }
    names = dict.fromkeys(names, FOREGROUND) if len(names) == 1 else names
    background_value = format_mask_value(COLOUR_OFFSET if max(values) >= COLOUR_OFFSET else 0)
    ignored = f", and {', '.join(map(format_mask_value, sorted(ignored_values)))} is ignored" * bool(
        ignored_values
    )
    note = (
        f"Each mask value is an unnamed class, but {background_value} is the background{ignored}. "
        f"{_RENAMING_HINT}"
    )
    return {"classes": {background_value: BACKGROUND, **names}, **_build_ignore(ignored_values)}, note


def _build_ignore(values: Collection[int]) -> dict[str, list[str]]:
    return {"ignore": [format_mask_value(value) for value in sorted(values)]} if values else {}


def _has_instance_ids(mask: Path, values: frozenset[int], value_sets: Sequence[frozenset[int]]) -> bool:
    """Returns whether `mask` contains instance ids: many `values`, most of them one connected region."""
    is_consecutive = all(max(mask_values, default=0) <= len(mask_values) for mask_values in value_sets)
    if len(values) <= (_MIN_INSTANCE_COUNT if is_consecutive else _MAX_CLASSES_IN_ONE_MASK):
        return False
    pixels = decode_mask(mask).values
    sample = [value for value in np.unique(pixels) if value > 0][:_MAX_CLASSES_IN_ONE_MASK]
    regions = ((pixels == value).view(np.uint8) for value in sample)
    object_count = sum(region.sum() >= 4 and cv2.connectedComponents(region)[0] == 2 for region in regions)
    return bool(object_count >= 0.8 * len(sample))


def _apply_class_list(class_list: ClassList, values: frozenset[int], mask: Path) -> dict[str, Any]:
    """Returns the `classes` and `ignore` keys that `class_list` gives for the mask `values`.

    Classes that no mask contains are omitted. `check` reports values that the list lacks.
    """
    name_by_value = class_list.name_by_value
    if (
        min(name_by_value) >= COLOUR_OFFSET and max(values) < COLOUR_OFFSET
    ):  # Palette or grey masks, read by their colours.
        has_palette = decode_mask(mask).kind == "palette"
        if has_palette or any(COLOUR_OFFSET + value * 0x010101 in name_by_value for value in values if value):
            classes = {format_mask_value(value): name for value, name in name_by_value.items()}
            return {"classes": classes, **_build_ignore({_VOC_VOID} - name_by_value.keys())}
        name_by_value = dict(enumerate(name_by_value.values()))
    if min(name_by_value) < COLOUR_OFFSET <= max(values):
        raise DataError(
            f"{class_list.origin} numbers the classes, but masks such as {mask} hold colours. "
            'Give the classes by colour in a data set file, as "#800000": car.'
        )
    foreground_names = [
        name
        for name in name_by_value.values()
        if normalize_class_name(name) not in (BACKGROUND, IGNORE_LABEL)
    ]
    is_binary = len(foreground_names) == 1 and values <= {0, 1, IGNORE} and IGNORE not in name_by_value
    if is_binary and (not class_list.has_explicit_values or name_by_value.get(1) == foreground_names[0]):
        return {"classes": [BACKGROUND, foreground_names[0]]}
    if (
        not class_list.has_explicit_values
        and len(foreground_names) == len(name_by_value)
        and len(name_by_value) in values
    ):
        if 0 in values:
            raise DataError(
                f"{class_list.origin} lists {len(name_by_value)} classes, but the masks hold the values 0 to "
                f"{len(name_by_value)}. Add a first line 'background' if 0 is the background, or a last line "
                f"'{IGNORE_LABEL}' if {len(name_by_value)} marks unlabelled pixels."
            )
        name_by_value = {value + 1: name for value, name in name_by_value.items()}
    ignored_values = {
        value for value in values - name_by_value.keys() if value < 0 or value in (IGNORE, _VOC_VOID)
    }
    classes = {format_mask_value(value): name for value, name in name_by_value.items() if value in values}
    if not classes.keys() - {"0", "#000000"}:
        classes = {format_mask_value(value): name for value, name in name_by_value.items()}
    return {"classes": classes, **_build_ignore(ignored_values)}
