"""Pools the trials of all run directories into rows: one for each method and set of settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orchestrator.config.method_settings import SET_BY_METHODS
from orchestrator.planning.jobs import compute_digest
from orchestrator.report.compare.settings import (
    BASE_MODEL,
    DESCRIPTIVE_KEYS,
    METHOD_SOURCE,
    SUPPORT_LISTS,
    SettingValues,
)
from orchestrator.report.compare.sources import Trial, TrialGroup, TrialIndex
from orchestrator.report.summary import MIOU_COLUMNS


@dataclass(eq=False)
class Row:
    """The cached properties must not be read before `pool_groups` returns."""

    first_group: TrialGroup
    number: int = 0
    trials: dict[TrialIndex, Trial] = field(default_factory=dict)
    run_names: dict[str, None] = field(default_factory=dict)
    """An ordered set."""
    base_model_digests: dict[int | None, str] = field(default_factory=dict)
    """By fold, if `--base-model` supplied the models."""
    shares_trained_bases: bool = False
    """Whether its supplied models are exactly those that one of the compared sweeps trained."""
    inconsistent_trials: set[TrialIndex] = field(default_factory=set)
    """The trials that several directories hold with different scores."""

    @property
    def method(self) -> str:
        return self.first_group.variant.method

    @property
    def is_few_shot(self) -> bool:
        return self.first_group.fold is not None

    @cached_property
    def folds(self) -> list[int]:
        return sorted({index.fold for index in self.trials if index.fold is not None})

    @cached_property
    def seeds_by_shot(self) -> dict[int | None, list[int]]:
        seeds = defaultdict(set)
        for index in self.trials:
            seeds[index.shot].add(index.seed)
        return {shot: sorted(seeds[shot]) for shot in sorted(seeds, key=lambda shot: shot or 0)}

    @cached_property
    def settings(self) -> SettingValues:
        recorded = self.first_group.recorded
        values = dict(recorded.values if recorded else self.first_group.declared)
        if self.shares_trained_bases:
            values[BASE_MODEL] = "trained"
        elif digests := self.base_model_digests:
            values[BASE_MODEL] = "+".join(digests[f][:8] for f in sorted(digests, key=lambda f: f or 0))
        if values.get(SUPPORT_LISTS):
            values[SUPPORT_LISTS] = compute_digest(sorted((i, t.support_ids) for i, t in self.trials.items()))
        return values

    def can_include(self, group: TrialGroup) -> bool:
        """Checks the inputs that differ between the trials of a row: base models and support lists."""
        if recorded := group.recorded:
            digest = recorded.imported_sha256
            if self.base_model_digests.get(group.fold, digest) != digest:
                return False
            if not recorded.values.get(SUPPORT_LISTS):
                return True
        return all(self.trials.get(index, trial).key == trial.key for index, trial in group.trials.items())

    def include(self, group: TrialGroup) -> None:
        """Adds the trials of `group`. Of two finished copies of a trial, the first is kept."""
        self.run_names[group.run_name] = None
        miou_count = len(MIOU_COLUMNS)
        if group.recorded and group.recorded.imported_sha256:
            self.base_model_digests[group.fold] = group.recorded.imported_sha256
        for index, trial in group.trials.items():
            kept = self.trials.get(index)
            if kept is None or kept.scores is None:
                self.trials[index] = trial
            elif trial.scores and not np.array_equal(
                kept.scores[:miou_count], trial.scores[:miou_count], equal_nan=True
            ):
                self.inconsistent_trials.add(index)


def _compute_identity(group: TrialGroup, values: SettingValues) -> str:
    deciding_values = {key: value for key, value in values.items() if key not in DESCRIPTIVE_KEYS}
    return compute_digest([group.variant.method, deciding_values])


def pool_groups(groups: Sequence[TrialGroup]) -> list[Row]:
    """Returns the rows in the order of `groups`, numbered from 1.

    A group without a finished trial has no manifests. It joins a row that has the same run.json settings,
    preferably from its own directory, so that the row is reported as incomplete.
    """
    candidates: defaultdict[object, dict[Row, None]] = defaultdict(dict)
    row_by_group_index: dict[int, Row] = {}
    for group_index, group in sorted(enumerate(groups), key=lambda item: item[1].recorded is None):
        declared_identity = compute_digest([group.variant.method, group.declared])
        identities: list[object] = [(group.run_name, group.variant), declared_identity]
        if group.recorded:
            identities.insert(0, _compute_identity(group, group.recorded.values))
        searched = identities[:1] if group.recorded else identities
        matches = (row for identity in searched for row in candidates[identity] if row.can_include(group))
        row = row_by_group_index[group_index] = next(matches, None) or Row(group)
        row.include(group)
        for identity in identities:
            candidates[identity][row] = None
    rows = list(dict.fromkeys(row_by_group_index[index] for index in range(len(groups))))
    trained_digests = {
        g.recorded.base_sha256 for g in groups if g.recorded and not g.recorded.imported_sha256
    }
    for number, row in enumerate(rows, 1):
        digests = set(row.base_model_digests.values())
        row.number, row.shares_trained_bases = number, bool(digests) and digests <= trained_digests
    return rows


def list_differing_keys(rows: Sequence[Row]) -> list[str]:
    """Returns the keys that have several values. A method's own defaults count only within that method."""
    values: defaultdict[tuple[str, str | None], set[str]] = defaultdict(set)
    for row in rows:
        for key, value in row.settings.items():
            values[key, row.method].add(repr(value))
            if key not in row.first_group.method_default_keys and key not in (METHOD_SOURCE, *SET_BY_METHODS):
                values[key, None].add(repr(value))
    differing = {key for (key, _), distinct in values.items() if len(distinct) > 1}
    if "training_images" in differing:  # The supports are drawn from them.
        differing.discard("support_pool")
    return [key for key in dict.fromkeys(key for key, _ in values) if key in differing]
