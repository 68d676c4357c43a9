"""The papers' tables, and what a report records of a method. Each method lists the tables that it is in."""

from dataclasses import dataclass

from orchestrator.config.method_record import MethodRecord
from orchestrator.errors import InputError
from popseg_models.methods.table import METHODS
from popseg_models.spec import MethodSpec


@dataclass(frozen=True)
class PaperTable:
    file: str
    title: str
    shots: tuple[int, ...]
    default_for: tuple[str, ...]
    """The data sets whose default sweep includes the table."""
    factors: tuple[str, ...] = ()
    """The columns of an ablation, in which each row has a tick or a blank."""


_COMPARISON_TITLE = "Generalized few-shot segmentation"
TABLES = {
    "1": PaperTable("table1", _COMPARISON_TITLE, (1, 5, 10), ("voc", "shapes")),
    "2": PaperTable("table2", _COMPARISON_TITLE, (1, 5, 10), ("coco",)),
    "3": PaperTable(
        "table3", "Projection, orthogonality and residual background", (1, 5), ("voc",), ("PRO", "ORT", "RES")
    ),
    "4": PaperTable("table4", "Relabelling and resampling", (1, 5), ("voc",), ("RL", "RS")),
    "fixed-1": PaperTable(
        "fixed-table1", "Fixed orthogonal prototypes and their regulariser", (), ("ade20k",), ("OP", "RT")
    ),
}


def describe_method(method: MethodSpec) -> MethodRecord:
    """Raises `InputError` unless each of the method's tables exists, and has a factor for each tick."""
    for name, ticks in method.tables.items():
        if name not in TABLES or len(ticks) != len(TABLES[name].factors):
            raise InputError(
                f"{method.label} has {len(ticks)} ticks in table {name!r}, which has no such row."
            )
    record = MethodRecord(*(getattr(method, field) for field in MethodRecord._fields))
    return record._replace(tables={name: list(ticks) for name, ticks in method.tables.items()})


def describe_builtin_methods() -> dict[str, MethodRecord]:
    return {name: describe_method(method) for name, method in METHODS.items()}
