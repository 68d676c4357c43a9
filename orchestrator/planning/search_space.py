"""A search's ranges of settings, and the trials that score one candidate."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_args

from pydantic import TypeAdapter, ValidationError

from orchestrator.config.method_settings import collect_setting_types
from orchestrator.config.settings import SearchSettings
from orchestrator.errors import InputError, build_unknown_name_error
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.job_builder import JobInputs
from orchestrator.planning.plan import Trial, build_plan

Candidate = dict[str, Any]
"""A value for each setting that is searched. An empty one stands for the settings as they are."""


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False
    is_integer: bool = False


@dataclass(frozen=True)
class SearchSpace:
    experiment: Experiment
    inputs: JobInputs

    @property
    def settings(self) -> SearchSettings:
        return self.experiment.settings.search

    @cached_property
    def ranges(self) -> dict[str, Range | list[Any]]:
        types = {"lambda": float, "tau": float} | collect_setting_types(
            self.experiment.methods.values(), per_method=True
        )
        entries = _list_entries(self.settings.space or {}, "", types.keys())
        return {key: _parse_range(key, given, types[key]) for key, given in entries}

    def plan_trials(self, candidate: Candidate) -> list[Trial]:
        """Returns the trials in one order for all candidates. Folds differ most, so they vary fastest."""
        plan = build_plan(self.experiment.apply_overrides(candidate), self.inputs)
        trials = [trial for trial in plan.trials if trial.is_last_step]
        seeds = self.experiment.settings.seeds
        return sorted(trials, key=lambda trial: (seeds.index(trial.seed), trial.shot or 0))

    def contains_candidate(self, candidate: Candidate) -> bool:
        return candidate.keys() == self.ranges.keys() and all(
            value in values
            if isinstance(values := self.ranges[key], list)
            else values.low <= value <= values.high
            for key, value in candidate.items()
        )

    def check_ranges(self) -> None:
        """Raises `InputError` unless both bounds of each range are valid and give different jobs."""
        if not self.ranges:
            raise InputError("There is nothing to search. Give ranges of settings under search.space.")
        if len({(t.method, t.lam, t.tau) for t in self.plan_trials({})}) > 1:
            raise InputError(
                "A search tunes one method. Give one under methods, and at most one lambda and tau."
            )
        for key, values in self.ranges.items():
            ends = values if isinstance(values, list) else [values.low, values.high]
            if len({self.plan_trials({key: value})[0].score.key for value in ends}) < 2:
                method = self.plan_trials({})[0].method
                raise InputError(
                    f"{key} makes no difference to {method} over its range. Take it out of search.space."
                )


def _list_entries(
    tree: dict[str, Any], prefix: str, searchable_keys: Collection[str]
) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (
            not prefix
            and isinstance(value, dict)
            and any(key.startswith(f"{name}.") for key in searchable_keys)
        ):
            yield from _list_entries(value, f"{name}.", searchable_keys)
        elif prefix + name not in searchable_keys:
            raise build_unknown_name_error("setting in search.space", prefix + name, searchable_keys)
        else:
            yield prefix + name, value


def _parse_range(key: str, given: Any, annotation: Any) -> Range | list[Any]:
    if isinstance(given, list) and given and not any(isinstance(value, list | dict) for value in given):
        return [_parse_number(value) for value in given]
    try:
        if not isinstance(given, dict) or "is_integer" in given:
            raise ValueError
        values = TypeAdapter(Range).validate_python(given)
        if not (values.low > 0 or not values.log) or not values.low < values.high < float("inf"):
            raise ValueError
    except (ValueError, ValidationError) as error:
        raise InputError(
            f"Cannot search {key} over {given!r:.60}. Give a list of single values, or "
            "{low: 0.1, high: 10, log: true} with low below high, and above 0 if log."
        ) from error
    return values._replace(is_integer=_is_integer_type(annotation))


def _parse_number(value: Any) -> Any:
    """Converts a numeric string, since YAML reads 1e-3 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _is_integer_type(annotation: Any) -> bool:
    return annotation is int or any(map(_is_integer_type, get_args(annotation)))
