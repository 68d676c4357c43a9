"""Decides once what the mask values of a whole dataset mean, and converts masks to class indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from popseg_datasets.custom import masks
from popseg_datasets.custom.masks import WHITE, MaskSummary
from popseg_datasets.custom.schema import COLOUR_OFFSET, DatasetDescription, format_mask_value
from popseg_datasets.source import IGNORE, DataError

_MAX_LISTED_VALUES = 5
_WHITE_LEVELS = (WHITE, 65535)
_BILEVEL_KINDS = ("bilevel", "lossy")


@dataclass
class MaskEncoding:
    description: DatasetDescription
    class_by_value: dict[int, int]
    uses_alpha: bool = False
    uses_displayed_values: bool = False
    """Whether palette masks are read by their palette entries instead of their indices."""
    present_values: frozenset[int] = frozenset()
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def uses_colours(self) -> bool:
        return max(self.class_by_value) >= COLOUR_OFFSET

    @property
    def has_one_class(self) -> bool:
        return len(self.description.classes) == 2

    @property
    def accepts_white(self) -> bool:
        """Whether the one class, declared as 1, may be white in the masks instead."""
        ignores_white = self.description.has_ignore_key and WHITE in self.description.class_by_value
        return self.has_one_class and self.class_by_value.get(1) == 1 and not ignores_white

    @property
    def bilevel_value(self) -> int:
        """The value that white has in a 1-bit or thresholded mask."""
        is_declared = self.uses_colours or self.class_by_value.get(WHITE, IGNORE) != IGNORE
        class_values = [value for value, index in self.class_by_value.items() if index == 1]
        return WHITE if is_declared else class_values[0] if self.has_one_class else 1

    def list_class_values(self) -> list[int | None]:
        """Returns each class's first value, preferring one that the masks hold."""
        ordered = sorted(self.class_by_value, key=lambda value: value not in self.present_values)
        first_values = {self.class_by_value[value]: value for value in reversed(ordered)}
        if self.description.instances:
            first_values[1] = WHITE if self.present_values - {0} == {WHITE} else 1
        return [first_values.get(index) for index in range(len(self.description.classes))]


def decide_encoding(
    description: DatasetDescription, summary_by_file: Mapping[Path, MaskSummary]
) -> MaskEncoding:
    encoding = MaskEncoding(description, dict(description.class_by_value))
    files, summaries = list(summary_by_file), list(summary_by_file.values())
    if not files:
        return encoding
    if description.instances and not description.has_ignore_key:
        encoding.class_by_value.pop(IGNORE, None)
    encoding.uses_alpha = not encoding.uses_colours and masks.is_stored_in_alpha(summaries)
    if encoding.uses_alpha:
        encoding.notes.append("Masks are read from their alpha channel: opaque is 255, transparent is 0.")
    if any(summary.kind == "lossy" for summary in summaries) and encoding.has_one_class:
        encoding.notes.append("Masks with lossy compression are thresholded to black and white.")
    if any(summary.palette for summary in summaries):
        _decide_palette_interpretation(encoding, files, summaries)

    def get_values(summary: MaskSummary) -> frozenset[int]:
        if encoding.uses_alpha and summary.opacities:
            return summary.opacities
        return summary.displayed_values if encoding.uses_displayed_values else summary.values

    values_by_file = {
        file: get_values(summary)
        for file, summary in summary_by_file.items()
        if summary.kind not in _BILEVEL_KINDS
    }
    encoding.present_values = frozenset().union(*values_by_file.values())
    if not values_by_file:
        encoding.present_values = frozenset({0, WHITE if encoding.accepts_white else encoding.bilevel_value})
    if encoding.accepts_white and not description.instances:
        _decide_white_class(encoding, values_by_file)
    encoding.notes.append(_describe_values(encoding))
    return encoding


def _decide_palette_interpretation(
    encoding: MaskEncoding, files: Sequence[Path], summaries: Sequence[MaskSummary]
) -> None:
    conflict = masks.find_palette_conflict(summaries)
    if encoding.uses_colours:
        encoding.uses_displayed_values = True
    elif masks.has_grey_palettes(summaries):
        encoding.uses_displayed_values = bool(conflict) or _are_grey_levels_classes(encoding, summaries)
    elif conflict and encoding.description.instances:
        encoding.uses_displayed_values = True
    elif conflict:
        encoding.problems.append(
            f"{files[conflict[0]]} and {files[conflict[1]]} display one colour with different palette "
            'indices, so an index does not identify a class. Give the classes by colour, as "#800000": car.'
        )
    interpretation = (
        "colour" if encoding.uses_colours else "grey level" if encoding.uses_displayed_values else "index"
    )
    encoding.notes.append(f"Palette masks are read by {interpretation}.")


def _are_grey_levels_classes(encoding: MaskEncoding, summaries: Sequence[MaskSummary]) -> bool:
    """Returns whether the grey levels include a class, and fit the declared values no worse than indices."""
    palette_summaries = [summary for summary in summaries if summary.palette]
    levels = frozenset().union(*(summary.displayed_values for summary in palette_summaries)) - {0}
    if encoding.description.instances:
        return bool(levels)
    class_by_value = encoding.class_by_value | dict.fromkeys(
        _WHITE_LEVELS if encoding.accepts_white else (), 1
    )
    level_errors = sum(not summary.displayed_values <= class_by_value.keys() for summary in palette_summaries)
    index_errors = sum(not summary.values <= class_by_value.keys() for summary in palette_summaries)
    return level_errors <= index_errors and any(
        class_by_value.get(level) not in (0, IGNORE, None) for level in levels
    )


def _decide_white_class(encoding: MaskEncoding, values_by_file: Mapping[Path, frozenset[int]]) -> None:
    """Maps white to the class if no mask contains 1. Otherwise 255 is ignored, if a mask contains both."""
    if 1 not in encoding.present_values:
        for level in encoding.present_values.intersection(_WHITE_LEVELS):
            if not encoding.description.has_ignore_key and encoding.class_by_value.get(level) == IGNORE:
                del encoding.class_by_value[level]
            encoding.class_by_value.setdefault(level, 1)
    elif encoding.class_by_value.get(WHITE) == IGNORE:
        files_with_one, files_with_white = (
            [file for file, values in values_by_file.items() if value in values] for value in (1, WHITE)
        )
        if files_with_white and set(files_with_one).isdisjoint(files_with_white):
            name = encoding.description.classes[1]
            encoding.problems.append(
                f"{files_with_one[0]} holds 1 and {files_with_white[0]} holds 255, and no mask holds both, "
                f"so 255 may be void or {name}. Write ignore: 255, or classes: {{1: {name}, 255: {name}}}."
            )


def _describe_values(encoding: MaskEncoding) -> str:
    names = dict(enumerate(encoding.description.classes)) | {IGNORE: "ignored"}
    if encoding.description.instances:
        return f"Mask values: 0 is background, and every other value that is not ignored is {names[1]}."
    present = encoding.present_values
    if encoding.uses_colours:
        present = frozenset(masks.convert_to_colours(np.array(list(present))).tolist())
    meanings = [
        f"{format_mask_value(value)} is {names[class_id]}"
        for value, class_id in sorted(encoding.class_by_value.items())
        if value in present
    ]
    return f"Mask values: {', '.join(meanings) or 'none is declared'}."


def read_labels(file: Path, encoding: MaskEncoding) -> np.ndarray:
    """Returns class indices [H, W] as uint8."""
    mask, class_by_value = masks.decode_mask(file), encoding.class_by_value
    values = mask.values
    if mask.kind == "lossy" and not encoding.has_one_class:
        raise DataError(masks.describe_lossy_mask(file))
    if mask.kind == "colours" and not (encoding.uses_colours or encoding.description.instances):
        raise DataError(f'{file} holds colours, not numbers. Give the classes by colour, as "#800000": car.')
    if mask.kind in _BILEVEL_KINDS:
        values = np.where(values, encoding.bilevel_value, 0)
    elif mask.palette is not None and encoding.uses_displayed_values:
        values = mask.palette[values]
    elif mask.opaque is not None and encoding.uses_alpha:
        values = mask.opaque * np.uint8(WHITE)
    if encoding.uses_colours:
        values = masks.convert_to_colours(values)
    distinct = masks.list_distinct_values(values)
    if encoding.description.instances:
        class_by_value = dict.fromkeys(distinct, 1) | {COLOUR_OFFSET: 0} | class_by_value
    if unknown := [value for value in distinct if value not in class_by_value]:
        raise DataError(_describe_unknown_values(file, unknown, encoding))
    return np.array([class_by_value[value] for value in distinct], np.uint8)[
        np.searchsorted(distinct, values)
    ]


def _describe_unknown_values(file: Path, unknown: Sequence[int], encoding: MaskEncoding) -> str:
    listed = ", ".join(map(format_mask_value, unknown[:_MAX_LISTED_VALUES]))
    remedy = "Add each to classes or to ignore."
    if len(unknown) > _MAX_LISTED_VALUES:
        listed += f" and {len(unknown) - _MAX_LISTED_VALUES} more"
        remedy = "Was it resized or compressed with loss?"
    if encoding.has_one_class:
        remedy += " If the values are instance ids, write instances: true."
    return f"{file} holds unknown values: {listed}. {remedy}"
