"""Report rows: a method at one value of lambda, tau and each grid axis."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.report.axes import NO_AXES, ValueFormatter
from orchestrator.report.frames import Results
from orchestrator.report.summary import CELL_COLUMNS, HARMONIC_OF_MEANS_COLUMN
from orchestrator.report.table import BLANK, Cell, build_number_cell

FEW_SHOT_METRICS = {"base_miou": "Base", "novel_miou": "Novel", "total_miou": "Total"}
INCREMENTAL_METRICS = {"base_miou": "Base", "novel_miou": "Novel", HARMONIC_OF_MEANS_COLUMN: "HM"}
SUPERVISED_METRICS = {"total_miou": "mIoU", "macc": "mAcc"}
LAMBDA, TAU = "λ", "τ"

_TAU_SETTING = "contrast.tau"


class Variant(NamedTuple):
    method: str
    lam: float | None
    tau: float | None
    axes: str = NO_AXES
    """The values of the grid axes that the method reads, from `encode_axes`."""

    @classmethod
    def from_row(cls, row: Any) -> Variant:
        lam, tau = (None if pd.isna(value) else float(value) for value in (row.lam, row.tau))
        return cls(row.method, lam, tau, row.axes)


type CellKey = tuple[Variant, int | None]
"""A variant and its shot count, which is None if the variant is fully supervised."""


class SummaryIndex:
    """Indexes the rows of summary.parquet by variant and shot, and labels the variants."""

    def __init__(self, results: Results) -> None:
        self._run, self.methods = results.run, results.methods
        self._axis_keys, self.seed_count = results.axis_keys, results.planned["seed"].nunique()
        self._rows: dict[Variant, dict[int | None, Any]] = defaultdict(dict)
        for row in results.summary.itertuples():
            self._rows[Variant.from_row(row)][get_shot(row)] = row
        self.variants = list(self._rows)
        self.few_shot_metrics = INCREMENTAL_METRICS if results.is_incremental else FEW_SHOT_METRICS
        self._method_variants: dict[str, list[Variant]] = defaultdict(list)
        for variant in self.variants:
            self._method_variants[variant.method].append(variant)
        self._has_explicit_lambda_or_tau = any(results.run["settings"][axis] for axis in ("lambda", "tau"))
        self.varying_keys = {method: self._list_varying_keys(method) for method in self._method_variants}
        """The keys of `get_values` in which the variants of each method differ."""
        self.formatter = ValueFormatter(map(self.get_values, self.variants))

    def get_row(self, variant: Variant, shot: int | None) -> Any:
        return self._rows.get(variant, {}).get(shot)

    def is_complete(self, variant: Variant, shot: int | None) -> bool:
        return (row := self.get_row(variant, shot)) is not None and row.complete

    def is_few_shot(self, variant: Variant) -> bool:
        return self.methods[variant.method].few_shot

    def get_metrics(self, *, few_shot: bool) -> dict[str, str]:
        """Returns the header of each summary column that the main tables show."""
        return self.few_shot_metrics if few_shot else SUPERVISED_METRICS

    def list_shots(self, variants: Sequence[Variant]) -> list[int]:
        return sorted({shot for v in variants for shot in self._rows.get(v, ()) if shot is not None})

    def list_shots_or_none(self, variants: Sequence[Variant]) -> Sequence[int | None]:
        return self.list_shots(variants) or [None]

    def select_variants(self, methods: Sequence[str]) -> list[Variant]:
        return [variant for method in methods for variant in self._method_variants.get(method, ())]

    def get_values(self, variant: Variant) -> dict[str, Any]:
        """Returns λ, τ and the axis values of `variant`. A λ or τ that is a grid axis appears once."""
        axes = json.loads(variant.axes)
        settings = {key.removeprefix(f"per_method.{variant.method}.") for key in axes}
        weights = (
            (LAMBDA, variant.lam, self.methods[variant.method].lambda_setting),
            (TAU, variant.tau, _TAU_SETTING),
        )
        values = {name: value for name, value, key in weights if value is not None and key not in settings}
        return values | {key: axes[key] for key in self._axis_keys if key in axes}

    def _list_varying_keys(self, method: str) -> list[str]:
        distinct_values = defaultdict(set)
        for variant in self._method_variants[method]:
            for key, value in self.get_values(variant).items():
                distinct_values[key].add(repr(value))
        return [key for key, values in distinct_values.items() if len(values) > 1]

    def get_label_values(self, variant: Variant) -> dict[str, Any]:
        """Returns `get_values`, without λ and τ if the command neither gives nor varies them."""
        values = self.get_values(variant)
        if self._has_explicit_lambda_or_tau or {LAMBDA, TAU} & {*self.varying_keys[variant.method]}:
            return values
        return {key: value for key, value in values.items() if key not in (LAMBDA, TAU)}

    def format_values(self, variant: Variant) -> str:
        return self.formatter.format_values(self.get_label_values(variant))

    def format_label(self, variant: Variant) -> str:
        label, values_text = self.methods[variant.method].label, self.format_values(variant)
        return f"{label} ({values_text})" if values_text else label

    def count_recipe_departures(self, variant: Variant) -> int:
        """Returns how many of the variant's λ, τ and axis values are not the recipe's."""
        recipe_values = self._run.get("recipe_values", {}).get(variant.method) or self._get_settings(variant)
        values = {"lam": variant.lam, "tau": variant.tau} | json.loads(variant.axes)
        return sum(value != recipe_values.get(key) for key, value in values.items())

    def _get_settings(self, variant: Variant) -> dict[str, Any]:
        """Returns the λ and τ of the run's settings, for a run.json that has no `recipe_values`."""
        overrides = self._run.get("method_settings", {}).get(variant.method, {})

        def get_setting(key: str) -> Any:
            section, _, name = key.partition(".")
            return overrides.get(key, self._run["settings"].get(section, {}).get(name))

        lambda_setting = self.methods[variant.method].lambda_setting
        return {
            "lam": lambda_setting and get_setting(lambda_setting),
            "tau": variant.tau and get_setting(_TAU_SETTING),
        }

    def select_reference_variants(self, variants: Iterable[Variant]) -> dict[str, Variant]:
        """Maps each method to its variant with the most values of the recipe. Ties go to the first."""
        candidates = defaultdict(list)
        for variant in variants:
            candidates[variant.method].append(variant)
        return {method: min(group, key=self.count_recipe_departures) for method, group in candidates.items()}

    def limit_variants(self, variants: Sequence[Variant], max_count: int) -> list[Variant]:
        """Returns at most `max_count` of `variants`, in order, preferring each method's reference."""
        references = set(self.select_reference_variants(variants).values())
        kept = set(sorted(variants, key=lambda variant: variant not in references)[:max_count])
        return [variant for variant in variants if variant in kept]

    def format_scores(self, variant: Variant, shot: int | None, metrics: Sequence[str]) -> list[Cell]:
        return format_summary_row(self.get_row(variant, shot), metrics)


def format_summary_row(row: Any, metrics: Sequence[str]) -> list[Cell]:
    if row is None:
        return [BLANK] * len(metrics)
    if not row.complete:
        return [f"incomplete ({row.trials}/{row.planned})"] * len(metrics)
    return [build_number_cell(getattr(row, name), getattr(row, f"{name}_std")) for name in metrics]


def get_shot(row: Any) -> int | None:
    return None if pd.isna(row.shot) else int(row.shot)


def list_cell_keys(frame: pd.DataFrame) -> list[CellKey]:
    """Returns the cell of each row of `frame`."""
    return [(Variant.from_row(row), get_shot(row)) for row in frame[CELL_COLUMNS].itertuples()]


def group_by_cell(frame: pd.DataFrame) -> dict[CellKey, pd.DataFrame]:
    """Returns the trials of each cell. Of an incremental trial, only the last step is included."""
    frame = frame[frame["is_last_step"]]
    row_indices = defaultdict(list)
    for row_index, cell in enumerate(list_cell_keys(frame)):
        row_indices[cell].append(row_index)
    return {cell: frame.take(indices) for cell, indices in row_indices.items()}
