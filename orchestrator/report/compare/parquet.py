"""Renders a comparison's Parquet files."""

from typing import Any

import pandas as pd

from orchestrator.report.axes import build_setting_column
from orchestrator.report.compare.comparison import Comparison
from orchestrator.report.compare.statistics import list_incomparabilities
from orchestrator.report.table import Number


def _describe_cells(comparison: Comparison) -> pd.DataFrame:
    """Returns the labels, settings and paired differences of each row and shot."""
    records, rows = [], []
    metrics = {metric: None for section in comparison.sections for metric in section.metrics}
    for section in comparison.sections:
        for row, shot in section.list_cells():
            difference = section.differences.get((row.number, shot))
            record: dict[str, Any] = {
                "row": row.number,
                "shot": shot,
                "method": row.method,
                "runs": list(row.run_names),
                "fold_ids": row.folds,
                "is_baseline": row is section.baseline,
                "not_comparable": ", ".join(list_incomparabilities(row, section.baseline)) or None,
                "paired_seeds": difference.seed_count if difference else None,
                "unpaired_reason": (difference and difference.unpaired_reason) or None,
            }
            for metric in metrics:
                cell = difference.cells.get(metric) if difference else None
                values = (cell.value, cell.spread) if isinstance(cell, Number) else (float("nan"),) * 2
                record |= zip((f"{metric}_difference", f"{metric}_ci95"), values, strict=True)
            records.append(record)
            rows.append(row)
    dtypes = {"shot": "Int64", "paired_seeds": "Int64", "not_comparable": "str", "unpaired_reason": "str"}
    keys = dict.fromkeys(["dataset", "recipe", "protocol", *comparison.differing_keys])
    settings = pd.DataFrame(
        {key: build_setting_column([row.settings.get(key) for row in rows]) for key in keys}
    )
    return pd.concat([pd.DataFrame(records).astype(dtypes), settings], axis=1)


def render_parquet_files(comparison: Comparison) -> dict[str, bytes]:
    cells = _describe_cells(comparison).merge(comparison.summary, on=["row", "shot"])
    frames = {"comparison.parquet": cells, "comparison-trials.parquet": comparison.trials}
    return {name: frame.to_parquet(index=False) for name, frame in frames.items()}
