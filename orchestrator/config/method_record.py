"""Method metadata that run.json stores, so that a report needs no method's code."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class MethodRecord(NamedTuple):
    label: str
    note: str = ""
    """The footnote of the main table that contains the method."""
    few_shot: bool = True
    lambda_setting: str | None = None
    """The dotted key of the regulariser weight that `--lambda` sets."""
    tables: Mapping[str, Sequence[bool]] = {}
    """Maps the name of a paper table to the method's ticks under that table's factors."""
    priority: int = 3
    """The method with the lowest value is the reference of paired differences and comes first in figures."""


def list_table_rows(table_name: str, methods: Mapping[str, MethodRecord]) -> list[str]:
    """Returns the names of the `methods` in table `table_name`, stably sorted by their reversed ticks."""
    members = [name for name, record in methods.items() if table_name in record.tables]
    return sorted(members, key=lambda name: tuple(reversed(methods[name].tables[table_name])))
