"""What `--dry-run` prints."""

import yaml

from orchestrator.config.directories import get_feature_cache_budget_gb, get_feature_cache_directory
from orchestrator.config.machine import Machine
from orchestrator.config.method_settings import SET_BY_METHODS
from orchestrator.experiment.external_methods import get_method_name
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.estimate import Estimate, estimate_fold_cache_bytes, estimate_work
from orchestrator.planning.plan import PendingJobs, Plan
from orchestrator.planning.projection import describe_projection
from orchestrator.planning.simulation import SimulatedCluster
from orchestrator.progress import format_duration

_CPU_WARNING_SECONDS = 12 * 3600


def build_slow_run_warning(experiment: Experiment, expected: Estimate, machine: Machine) -> str | None:
    if machine.gpus or expected.total_seconds < _CPU_WARNING_SECONDS:
        return None
    remedy = "fewer trials" if experiment.settings.recipe == "lite" else "--recipe lite"
    return (
        f"Warning: with no GPU this will take about {format_duration(expected.total_seconds)} on {machine}. "
        f"For results on a CPU, press Ctrl-C and use {remedy}."
    )


def _describe_cpu_time(expected: Estimate, machine: Machine) -> str:
    stages = ", ".join(
        f"{name} {format_duration(seconds)}" for name, seconds in expected.seconds.items() if seconds
    )
    total = f"Time, roughly, on {machine}: {format_duration(expected.total_seconds)}"
    return f"{total} ({stages})" if stages else total


def _describe_disk(experiment: Experiment, expected: Estimate, fold_cache_bytes: float) -> list[str]:
    resources = experiment.settings.resources
    budget_gb, total_gb, fold_gb = (
        get_feature_cache_budget_gb(resources),
        expected.cache_bytes / 1e9,
        fold_cache_bytes / 1e9,
    )
    lines = [
        f"Disk, projected: {expected.run_directory_bytes / 1e9:.2f} GB in {experiment.out}, and "
        f"{min(total_gb, budget_gb):.2f} GB of features in {get_feature_cache_directory(resources)}"
    ]
    if total_gb > budget_gb:
        lines.append(
            f"  The features total {total_gb:,.1f} GB, and {fold_gb:,.1f} GB for the largest fold. Beyond "
            f"resources.bank_gb ({budget_gb:g}), they are evicted or encoded again, which the times omit."
        )
    return lines


def describe_work(
    experiment: Experiment,
    plan: Plan,
    pending_jobs: PendingJobs,
    machine: Machine,
    sizes: tuple[int, int],
    *,
    download: bool,
    cluster: SimulatedCluster | None = None,
) -> str:
    """With `cluster`, the time and memory are projected by simulating the sweep on its GPUs."""
    settings, dataset_spec = experiment.settings, experiment.dataset_spec
    shared = settings.model_dump(mode="json", by_alias=True, exclude={"search"})
    for section, name in (key.split(".") for key in SET_BY_METHODS):
        del shared[section][name]
    trials, entries = plan.trials, {get_method_name(entry): entry for entry in settings.methods or ()}
    shared |= {
        "out": experiment.out,
        "precision": plan.bases[0].precision,
        "methods": [entries.get(name, name) for name in plan.method_names],
        "tables": None,
        "folds": sorted({trial.fold for trial in trials if trial.fold is not None}) or None,
        "shots": sorted({trial.shot for trial in trials if trial.shot is not None}) or None,
    }
    shared["per_method"] = {name: experiment.describe_method_settings(name) for name in plan.method_names}
    shared |= {"grid": experiment.grid} if experiment.grid else {}
    expected = estimate_work(pending_jobs, machine, *sizes)
    jobs = {
        "base models": (len(plan.bases), len(pending_jobs.bases)),
        "novel updates": (len(plan.updates), len(pending_jobs.updates)),
        "evaluations": (len(plan.scores), len(pending_jobs.scores)),
    }
    lines = [
        yaml.safe_dump(shared, sort_keys=False, default_flow_style=None, width=110),
        f"Data: {dataset_spec.title}, {sizes[0]:,} training and {sizes[1]:,} validation images"
        + (
            f"; about {sum(a.size for a in dataset_spec.archives) / 1e9:.1f} GB to download"
            if download
            else ""
        ),
        f"Trials: {len(trials):,}",
        *(
            f"  {name}: {total - pending:,} done, {pending:,} to do"
            for name, (total, pending) in jobs.items()
        ),
        *(
            describe_projection(plan, pending_jobs, cluster, settings.resources, sizes)
            if cluster
            else [_describe_cpu_time(expected, machine)]
        ),
        *_describe_disk(experiment, expected, estimate_fold_cache_bytes(pending_jobs, *sizes)),
        build_slow_run_warning(experiment, expected, machine) or "",
    ]
    return "\n".join(lines).rstrip()
