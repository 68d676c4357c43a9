"""The format-independent representation of a table."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

TICK, BLANK = "✓", "–"


@dataclass(frozen=True)
class Number:
    value: float
    spread: float = math.nan
    signed: bool = False
    best: bool = False

    @property
    def value_text(self) -> str:
        return f"{self.value:{'+' if self.signed else ''}z.2f}"

    @property
    def spread_text(self) -> str:
        return "" if math.isnan(self.spread) else f"{self.spread:.2f}"

    def __str__(self) -> str:
        return f"{self.value_text} ± {self.spread_text}" if self.spread_text else self.value_text


Cell = str | Number


def build_number_cell(value: float | None, spread: float = math.nan, *, signed: bool = False) -> Cell:
    return BLANK if value is None or math.isnan(value) else Number(value, spread, signed)


class Column(NamedTuple):
    name: str
    group: str = ""
    numeric: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.group} {self.name}".strip()


def build_number_columns(group: str, names: Sequence[str]) -> list[Column]:
    return [Column(name, group, numeric=True) for name in names]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    spread_name: str = "std"
    """The name of the statistic after the ± sign."""

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The upper header row as (text, column count) pairs. It is empty if no column has a group."""
        spans = [
            (group, len(list(columns))) for group, columns in itertools.groupby(c.group for c in self.columns)
        ]
        return spans if any(group for group, _ in spans) else []
