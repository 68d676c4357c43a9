"""Formats the projected GPU-hours, wall time and memory of a sweep for `--dry-run`."""

from collections import defaultdict

from orchestrator.config.settings import ResourceSettings
from orchestrator.planning.jobs import Job
from orchestrator.planning.memory import RESIDENT_VIEW_FRACTION, estimate_memory
from orchestrator.planning.plan import PendingJobs, Plan
from orchestrator.planning.rates import H100
from orchestrator.planning.simulation import SimulatedCluster, SimulationResult, simulate_sweep
from orchestrator.progress import format_duration

_COLUMN_TITLES = {"base": "Base models", "updates": "Updates", "scores": "Evaluation"}


def attribute_gpu_seconds(plan: Plan, result: SimulationResult) -> dict[str, dict[str, float]]:
    """Returns GPU seconds by method and job kind. A job is divided equally among the methods that need it."""
    methods_by_job: dict[tuple[str, str], set[str]] = defaultdict(set)
    for trial in plan.trials:
        jobs: list[Job | None] = [
            *trial.score.base.lineage,
            trial.score.update,
            trial.score,
            trial.base_score,
        ]
        for job in filter(None, jobs):
            methods_by_job[job.kind, job.key].add(trial.method)
    seconds = {method: dict.fromkeys(_COLUMN_TITLES, 0.0) for method in plan.method_names}
    for (kind, key), methods in methods_by_job.items():
        for method in methods:
            seconds[method][kind] += result.gpu_seconds_by_key.get(key, 0) / len(methods)
    return seconds


def describe_projection(
    plan: Plan,
    pending_jobs: PendingJobs,
    cluster: SimulatedCluster,
    resources: ResourceSettings,
    sizes: tuple[int, int],
) -> list[str]:
    """Returns the lines that describe `pending_jobs` on `cluster`."""
    result, gpu_model = simulate_sweep(pending_jobs, cluster, resources, sizes), cluster.gpu_model or H100
    gpu_count, gpu_seconds = cluster.machine.gpus, sum(result.gpu_seconds_by_key.values())
    rate_source = (
        "Rates: measured on one H100 with a prototype of POP's steps, and scaled by operation counts."
    )
    if cluster.gpu_model is None:
        rate_source += (
            f"\nThe GPUs are taken to be H100s. For others, pass --plan-for, such as {gpu_count}xA10G."
        )
    elif gpu_model != H100:
        rate_source += (
            f"\nNo {gpu_model.name} was measured: by its specifications, "
            f"it is taken to be {gpu_model.slowdown:.1f} times slower."
        )
    utilization = gpu_seconds / (gpu_count * result.wall_seconds) if result.wall_seconds else 0
    return [
        f"Projection for {gpu_count}x{gpu_model.name}. No figure below is a measurement of this sweep.",
        rate_source,
        "Projected GPU-hours, with each shared base model divided equally among the methods that use it:",
        *_format_table(attribute_gpu_seconds(plan, result)),
        f"Projected wall time: {format_duration(result.wall_seconds)}, with {utilization:.0%} of GPU time in "
        f"use and {cluster.workers_per_trainer} GPU(s) per base model. Data loading may add to it.",
        *_describe_memory(pending_jobs, cluster, sizes[0]),
    ]


def _format_table(seconds_by_method: dict[str, dict[str, float]]) -> list[str]:
    rows = [(method, list(seconds.values())) for method, seconds in seconds_by_method.items()]
    rows.append(("Total", [sum(column) for column in zip(*(values for _, values in rows), strict=True)]))
    width = max(len("Method"), *(len(name) for name, _ in rows))
    header = f"  {'Method':{width}}" + "".join(
        f"{title:>13}" for title in (*_COLUMN_TITLES.values(), "Total")
    )
    return [header] + [
        f"  {name:{width}}" + "".join(f"{seconds / 3600:13,.2f}" for seconds in (*values, sum(values)))
        for name, values in rows
    ]


def _describe_memory(pending_jobs: PendingJobs, cluster: SimulatedCluster, train_count: int) -> list[str]:
    memory = estimate_memory(
        pending_jobs,
        train_count,
        gpu_count=cluster.usable_gpu_count,
        workers_per_trainer=cluster.workers_per_trainer,
    )
    capacity_bytes = (cluster.gpu_model or H100).memory_bytes
    lines = [
        f"Projected GPU memory, of {capacity_bytes / 1e9:.0f} GB: "
        f"base training {memory.base_bytes / 1e9:.0f} GB, "
        f"the largest update's views {memory.view_bytes / 1e9:.0f} GB, "
        f"evaluation {memory.evaluation_bytes / 1e9:.0f} GB"
    ]
    if memory.base_bytes > capacity_bytes:
        lines.append(
            "  Warning: base training may run out of GPU memory. Lower its batch size or views.size."
        )
    if memory.view_bytes > (resident_bytes := RESIDENT_VIEW_FRACTION * capacity_bytes):
        lines.append(
            f"  Views beyond {resident_bytes / 1e9:.0f} GB are read from disk at each use, "
            "which the projected times omit."
        )
    return [*lines, f"Projected host memory: {memory.host_bytes / 1e9:.0f} GB over all nodes"]
