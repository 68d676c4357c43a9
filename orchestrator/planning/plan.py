"""The grid of trials, and the distinct jobs behind it."""

import itertools
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.config.method_record import list_table_rows
from orchestrator.config.methods import TABLES, describe_builtin_methods
from orchestrator.config.protocols import PROTOCOLS
from orchestrator.errors import InputError, build_unknown_name_error
from orchestrator.experiment.external_methods import get_method_name
from orchestrator.experiment.resolve import Experiment, dump_settings
from orchestrator.planning.axes import Variant, check_axes, count_variants, list_variants
from orchestrator.planning.job_builder import JobBuilder, JobInputs, check_model
from orchestrator.planning.jobs import BaseJob, Job, ScoreJob, UpdateJob

MAX_TRIALS = 200_000
_DEFAULT_SHOTS = (1, 5, 10)


class Trial(NamedTuple):
    method: str
    fold: int | None
    shot: int | None
    seed: int
    lam: float | None
    tau: float | None
    score: ScoreJob
    base_score: ScoreJob
    axes: Mapping[str, Any] = {}
    """The value of each `--grid` setting that the method reads."""
    step: int | None = None
    """The incremental step, from 1."""
    is_last_step: bool = True


@dataclass(frozen=True)
class Plan:
    trials: Sequence[Trial]
    stored_keys: Mapping[str, str]
    """As in `JobInputs`."""

    @cached_property
    def method_names(self) -> list[str]:
        return list(dict.fromkeys(trial.method for trial in self.trials))

    @cached_property
    def scores(self) -> list[ScoreJob]:
        return deduplicate_jobs(job for trial in self.trials for job in (trial.base_score, trial.score))

    @cached_property
    def updates(self) -> list[UpdateJob]:
        return deduplicate_jobs(job.update for job in self.scores if job.update)

    @cached_property
    def bases(self) -> list[BaseJob]:
        return deduplicate_jobs(base for job in self.scores for base in job.base.lineage)

    @cached_property
    def names(self) -> dict[str, str]:
        """A display name for each job's key, from the first trial that needs the job."""
        names: dict[str, str] = {}
        for t in reversed(self.trials):
            axes = {
                "fold": t.fold,
                "shot": t.shot,
                "seed": t.seed,
                "lambda": t.lam,
                "tau": t.tau,
                "step": t.step,
            }
            name = "-".join([t.method, *(f"{axis}{v:.10g}" for axis, v in axes.items() if v is not None)])
            name += "".join(
                re.sub(r"[^\w.=-]", "_", f"-{key}={value}")[-40:] for key, value in t.axes.items()
            )[:120]
            base_name = f"{t.method}-fold{t.fold}" if t.score.update else name
            if t.score.base.parent:
                names[t.score.base.parent.key] = base_name
                base_name += f"-shot{t.shot}"
            names |= {t.score.base.key: base_name, t.base_score.key: base_name, t.score.key: name}
            if t.score.update:
                names[t.score.update.key] = name
        return names


class PendingJobs(NamedTuple):
    """The jobs that a sweep still has to do."""

    bases: Sequence[BaseJob]
    updates: Sequence[UpdateJob]
    scores: Sequence[ScoreJob]


def deduplicate_jobs[J: Job](jobs: Iterable[J]) -> list[J]:
    return list({job.key: job for job in jobs}.values())


def list_unfinished_updates(scores: Iterable[ScoreJob], finished_keys: Container[str]) -> list[UpdateJob]:
    """Returns the updates that `scores` need, each after its earlier steps."""
    steps = (step for score in scores if score.update for step in score.update.lineage)
    return deduplicate_jobs(step for step in steps if step.key not in finished_keys)


def build_plan(experiment: Experiment, inputs: JobInputs) -> Plan:
    settings, dataset_spec = experiment.settings, experiment.dataset_spec
    shots_by_method = select_methods(experiment)
    check_axes(experiment, list(shots_by_method))
    folds = settings.folds or range(len(dataset_spec.folds))
    check_trial_count(
        len(settings.seeds)
        * sum(
            count_variants(experiment, name) * (len(folds) * len(shots) or 1)
            for name, shots in shots_by_method.items()
        )
    )

    trials: list[Trial] = []
    for name, shots in shots_by_method.items():
        method, supplied_bases = experiment.methods[name], experiment.base_models.get(name, {})
        assert supplied_bases or not settings.base_model, "load_base_models must precede planning"
        for variant in list_variants(experiment, name):
            check_model(name, method, variant.settings, len(dataset_spec.classes))
            for supplied in supplied_bases.values():
                supplied.check_settings(name, dump_settings(variant.settings))
            builder = JobBuilder(method, variant.settings, dataset_spec, inputs, supplied_bases)
            trials += _build_trials(name, variant, builder, folds, shots)
            check_trial_count(len(trials))
    _check_axes_have_effect(experiment, trials)
    return Plan(trials, inputs.stored_keys)


def check_trial_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise InputError(
            f"The grid has {count:,} trials; the limit is {MAX_TRIALS:,}. Split it into several."
        )


def _build_trials(
    name: str, variant: Variant, builder: JobBuilder, folds: Sequence[int], shots: Sequence[int]
) -> Iterator[Trial]:
    lam, tau, axes, settings = variant
    if not builder.method.few_shot:
        for seed in settings.seeds:
            score = builder.build_score_job(builder.build_supervised_job(seed))
            yield Trial(name, None, None, seed, lam, tau, score, score, axes)
        return
    is_incremental = PROTOCOLS[settings.protocol].incremental
    for fold in folds:
        base_scores = {shot: builder.build_score_job(builder.build_base_job(fold, shot)) for shot in shots}
        for seed, shot in itertools.product(settings.seeds, shots):
            steps = builder.build_update_steps(base_scores[shot].base, fold, shot, seed)
            for number, update in enumerate(steps, start=1):
                score, step = builder.build_score_job(update.base, update), number if is_incremental else None
                yield Trial(
                    name,
                    fold,
                    shot,
                    seed,
                    lam,
                    tau,
                    score,
                    base_scores[shot],
                    axes,
                    step,
                    number == len(steps),
                )


def _check_axes_have_effect(experiment: Experiment, trials: Sequence[Trial]) -> None:
    """Raises `InputError` for a grid axis that no method reads, or whose values all give the same jobs."""
    for axis in experiment.grid:
        keys_by_value: dict[str, set[str]] = defaultdict(set)
        for trial in (trial for trial in trials if axis in trial.axes):
            keys_by_value[repr(trial.axes[axis])].add(trial.score.key)
        if len(keys_by_value) != 1 and len(set(map(frozenset, keys_by_value.values()))) < 2:
            names = ", ".join(dict.fromkeys(trial.method for trial in trials))
            raise InputError(f"--grid {axis} makes no difference to {names}. Remove it, or change --methods.")


def select_methods(experiment: Experiment) -> dict[str, Sequence[int]]:
    """Returns the names of the methods to run, each with its shot counts.

    A method that cannot run in the experiment is omitted from a default selection, and otherwise refused.
    """
    settings = experiment.settings
    if settings.methods and settings.tables:
        raise InputError("Both methods and tables are given. Choose the rows by one of them.")
    shots_by_method: dict[str, Sequence[int]] = dict.fromkeys(
        map(get_method_name, settings.methods or ()), _DEFAULT_SHOTS
    )
    default_tables = [
        name for name, table in TABLES.items() if experiment.dataset_spec.family in table.default_for
    ]
    if experiment.dataset_spec.family == "own":
        default_tables = ["1" if experiment.dataset_spec.folds else "fixed-1"]
    for name in () if settings.methods else settings.tables or default_tables:
        if name not in TABLES:
            raise build_unknown_name_error("table", name, TABLES)
        if not TABLES[name].factors and name not in default_tables:
            raise InputError(
                f"Table {name} is not one of {experiment.dataset_spec.title}'s. "
                f"Use --tables {','.join(default_tables)}, or --dataset {TABLES[name].default_for[0]}."
            )
        for method in list_table_rows(name, describe_builtin_methods()):
            shots_by_method[method] = sorted({*shots_by_method.get(method, ()), *TABLES[name].shots})
    for method in shots_by_method:
        if method not in experiment.methods:
            raise build_unknown_name_error("method", method, experiment.methods)
    reasons = {name: _explain_unsupported(experiment, name) for name in shots_by_method}
    supported = [name for name, reason in reasons.items() if not reason]
    if not supported or (experiment.names_methods and len(supported) < len(reasons)):
        name, reason = next(item for item in reasons.items() if item[1])
        raise InputError(f"{name} {reason}. Choose other --methods.")
    return {
        name: (settings.shots or shots_by_method[name]) if experiment.methods[name].few_shot else ()
        for name in supported
    }


def _explain_unsupported(experiment: Experiment, name: str) -> str | None:
    update = experiment.methods[name].update
    if PROTOCOLS[experiment.settings.protocol].incremental and not (update and update.incremental):
        return "cannot run under protocol=incremental, as its update cannot start from an earlier update"
    if experiment.dataset_spec.transfer and not update:
        return f"cannot run on {experiment.dataset_spec.name}, as it has no novel update"
    if experiment.base_models and name not in experiment.base_models:
        return "has no model in --base-model"
    return None
