"""Builds the table of a hyperparameter search, from scores on held-out training images."""

from typing import Any

from orchestrator.report.table import BLANK, Cell, Column, Table, build_number_cell, build_number_columns

_MAX_CANDIDATE_ROWS = 10


def format_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def list_setting_keys(search: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(key for row in search["candidates"] for key in row["settings"]))


def build_search_tables(run: dict[str, Any]) -> list[Table]:
    if not (search := run.get("search")):
        return []
    default, *candidates = search["candidates"]
    keys, complete = list_setting_keys(search), [row for row in candidates if row["state"] == "complete"]
    rows: list[list[Cell]] = []
    for row in sorted(
        [default, *sorted(complete, key=lambda row: -row["score"])[:_MAX_CANDIDATE_ROWS]],
        key=lambda row: -row["score"],
    ):
        name = (str(row["candidate"] or "Defaults")) + " (winner)" * (row["candidate"] == search["winner"])
        values = [format_value(row["settings"][key]) if row["settings"] else BLANK for key in keys]
        rows.append(
            [
                name,
                *values,
                build_number_cell(row["score"]),
                build_number_cell(row["score"] - default["score"], signed=True),
            ]
        )
    finished_count, planned_count = (
        sum(len(row["scores"]) for row in candidates),
        len(candidates) * default["planned"],
    )
    failed_count = sum(row["state"] == "failed" for row in candidates)
    notes = [
        f"{search['metric']} in percent on images held out of training: the mean of "
        f"{default['planned']} trials. The winner was chosen by it, so its own figure is optimistic. "
        "Scoring uses novel labels beyond the supports.",
        f"Of {len(candidates)} candidates, {len(complete)} ran to the end and {failed_count} failed. "
        f"They took {finished_count} of {planned_count} trials.",
    ]
    columns = [Column("Candidate"), *map(Column, keys), *build_number_columns("", ["Held out", "Gain"])]
    return [Table("search", f"The search ({search['metric']}, %)", columns, rows, notes)]
