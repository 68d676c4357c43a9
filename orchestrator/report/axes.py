"""Grid axes: their Parquet columns, and their values in labels."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

NO_AXES = "{}"
_LABEL_DIGITS, _MAX_DIGITS = 3, 17


def encode_axes(axes: Mapping[str, Any]) -> str:
    """Returns `axes` as JSON, which is hashable and distinguishes a null value from an unread setting."""
    return json.dumps(axes, sort_keys=True, ensure_ascii=False)


def format_exact_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build_setting_column(values: Sequence[Any]) -> pd.Series:
    """Returns a nullable column of JSON `values`. Lists and values of mixed types become text."""
    types = {type(value) for value in values if value is not None}
    for allowed_types, dtype in (({bool}, "boolean"), ({int}, "Int64"), ({int, float}, "float64")):
        if types and types <= allowed_types:
            return pd.Series(values, dtype=dtype)
    return pd.Series([None if value is None else format_exact_value(value) for value in values], dtype="str")


def round_distinctly(values: Iterable[float]) -> dict[float, str]:
    """Maps each value to its text at 3 significant digits, or at the fewest that no other value shares."""
    texts, ambiguous = {}, set(values)
    for digit_count in range(_LABEL_DIGITS, _MAX_DIGITS + 1):
        groups = defaultdict(list)
        for value in ambiguous:
            groups[float(f"{value:.{digit_count}g}")].append(value)
        for rounded, group in groups.items():
            if len(group) == 1:
                texts[group[0]] = repr(rounded).removesuffix(".0")
                ambiguous.remove(group[0])
    return texts


class ValueFormatter:
    """Formats the values of settings for labels. Different values of one key get different texts."""

    def __init__(self, settings: Iterable[Mapping[str, Any]]) -> None:
        floats: dict[str, set[float]] = defaultdict(set)
        for values in settings:
            for key, value in values.items():
                items = value if isinstance(value, list) else [value]
                floats[key].update(item for item in items if isinstance(item, float))
        self._texts = {key: round_distinctly(values) for key, values in floats.items()}

    def format_value(self, key: str, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(self.format_value(key, item) for item in value)}]"
        return self._texts[key][value] if isinstance(value, float) else format_exact_value(value)

    def format_values(self, values: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={self.format_value(key, value)}" for key, value in values.items())
