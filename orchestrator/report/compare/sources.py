"""Reads the trials of a run directory, in groups that are known to share their settings."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.config.method_record import MethodRecord
from orchestrator.errors import InputError
from orchestrator.report.compare.settings import (
    RecordedSettings,
    SettingValues,
    get_declared_settings,
    read_recorded_settings,
)
from orchestrator.report.frames import Results, load_results
from orchestrator.report.notes import build_caveat
from orchestrator.report.summary import BASE_BEFORE_COLUMN, MIOU_COLUMNS
from orchestrator.report.variants import SummaryIndex, Variant, get_shot
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.threads import map_files

SCORE_COLUMNS = [*MIOU_COLUMNS, "harmonic_miou", "macc", BASE_BEFORE_COLUMN]


class TrialIndex(NamedTuple):
    """Identifies a trial within a row. `fold` and `shot` are None if the method is fully supervised."""

    fold: int | None
    shot: int | None
    seed: int


class Trial(NamedTuple):
    key: str
    run_name: str
    scores: tuple[float, ...] | None
    """The values of `SCORE_COLUMNS`, or None if the trial is not finished."""
    support_ids: tuple[str, ...]


@dataclass(frozen=True)
class TrialGroup:
    """The planned trials of one variant and fold in one run directory."""

    run_name: str
    variant: Variant
    method_record: MethodRecord
    fold: int | None
    trials: dict[TrialIndex, Trial]
    declared: SettingValues
    recorded: RecordedSettings | None
    """None if no trial is finished."""
    departure_count: int
    method_default_keys: frozenset[str]
    """The settings whose values come from the method or its recipe entry, not from the user."""


class Source(NamedTuple):
    name: str
    directory: RunDirectory
    caveat: str
    """Without the departures, which a comparison lists once for all runs."""
    departures: set[str]
    groups: list[TrialGroup]


def read_source(name: str, directory: RunDirectory) -> Source:
    try:
        results = load_results(directory)
        caveat = build_caveat(replace(results, run=results.run | {"departures": {}}))
        departures = {key for keys in results.run["departures"].values() for key in keys}
        return Source(name, directory, caveat, departures, _read_groups(name, results))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(
            f"{directory.path} has a damaged run.json or manifest ({type(error).__name__}: {error}). "
            "Run its sweep again."
        ) from error


def _get_fold(row: Any) -> int | None:
    return None if pd.isna(row.fold) else int(row.fold)


def _collect_trials(name: str, results: Results) -> dict[tuple[Variant, int | None], dict[TrialIndex, Trial]]:
    """Returns the last step of each trial, by variant and fold."""
    finished = results.trials.drop_duplicates("key").set_index("key")
    scores = dict(zip(finished.index, map(tuple, finished[SCORE_COLUMNS].to_numpy().tolist()), strict=True))
    support_ids = finished["support_ids"].to_dict()
    groups: defaultdict[tuple[Variant, int | None], dict[TrialIndex, Trial]] = defaultdict(dict)
    for row in results.planned[results.planned["is_last_step"]].itertuples():
        index = TrialIndex(_get_fold(row), get_shot(row), int(row.seed))
        trial = Trial(row.key, name, scores.get(row.key), tuple(support_ids.get(row.key, ())))
        groups[Variant.from_row(row), index.fold][index] = trial
    return groups


def _count_departures(results: Results, summary: SummaryIndex, variant: Variant) -> int:
    """`departures` covers all variants of a method, so the keys that vary are counted for each variant."""
    varying_keys = {*results.axis_keys}
    if "recipe_values" in results.run:
        varying_keys |= {results.methods[variant.method].lambda_setting or "", "contrast.tau"}
    constant_departures = set(results.run["departures"][variant.method]) - varying_keys
    return len(constant_departures) + summary.count_recipe_departures(variant)


def _read_groups(name: str, results: Results) -> list[TrialGroup]:
    run, summary = results.run, SummaryIndex(results)
    declared = {variant: get_declared_settings(results, variant) for variant in summary.variants}
    default_keys = {
        method: frozenset(run.get("method_settings", {}).get(method, ())) - {*departures}
        for method, departures in run["departures"].items()
    }

    def read_group(item: tuple[tuple[Variant, int | None], dict[TrialIndex, Trial]]) -> TrialGroup:
        (variant, fold), trials = item
        key = next((trial.key for trial in trials.values() if trial.scores), None)
        return TrialGroup(
            name,
            variant,
            results.methods[variant.method],
            fold,
            trials,
            declared[variant],
            read_recorded_settings(results, variant.method, key, declared[variant]) if key else None,
            _count_departures(results, summary, variant),
            default_keys[variant.method],
        )

    return list(map_files(read_group, list(_collect_trials(name, results).items()), "", lambda *_: None))
