"""Selects the row that differences are taken against."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.report.compare.locations import normalize_location
from orchestrator.report.compare.rows import Row
from orchestrator.report.compare.sources import Source


def select_default_baseline(rows: Sequence[Row]) -> Row:
    """Returns the first row among those of the lowest `priority` that depart least from their recipe."""
    return min(
        rows, key=lambda row: (row.first_group.method_record.priority, row.first_group.departure_count)
    )


def filter_baseline_rows(rows: Sequence[Row], sources: Sequence[Source], text: str) -> list[Row]:
    """Returns the rows that match `text`: METHOD, RUN or RUN:METHOD. METHOD may be the method's file."""
    name_by_location = {str(source.directory.path): source.name for source in sources}

    def find_run_rows(location: str) -> list[Row]:
        is_valid = location and ("://" not in location or location.startswith("s3://"))
        name = name_by_location.get(str(normalize_location(location))) if is_valid else None
        return [row for row in rows if name in row.run_names]

    def find_method_rows(candidates: Sequence[Row], method: str) -> list[Row]:
        name = Path(method).stem if method.endswith(".py") else method
        return [row for row in candidates if row.method == name]

    def list_methods(candidates: Sequence[Row]) -> str:
        return ", ".join(dict.fromkeys(row.method for row in candidates))

    if matches := find_method_rows(rows, text) or find_run_rows(text):
        return matches
    location, _, method = text.rpartition(":")
    if not (run_rows := find_run_rows(location)):
        raise InputError(
            f"--baseline {text} is neither a compared method ({list_methods(rows)}), nor a compared run "
            "directory, nor RUN:METHOD."
        )
    if not (matches := find_method_rows(run_rows, method)):
        raise InputError(f"--baseline: {location} has no method {method!r}. It has {list_methods(run_rows)}.")
    return matches
