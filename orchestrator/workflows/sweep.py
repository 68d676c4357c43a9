"""The sweep workflow: plan, execute, report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.cluster.session import Session, open_session
from orchestrator.config.weights import find_timm_repository
from orchestrator.errors import InputError, OutputError
from orchestrator.experiment.experiment_file import render_experiment_file
from orchestrator.experiment.layers import EXPERIMENT_FILE
from orchestrator.experiment.resolve import Experiment
from orchestrator.planning.plan import Plan, check_trial_count
from orchestrator.planning.preview import describe_work
from orchestrator.progress import ProgressReporter
from orchestrator.report import open_digest_registry, start_run, write_report
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.changes import describe_changes
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.run_record import describe_run, merge_runs
from orchestrator.workflows import prepare
from orchestrator.workflows.base_import import import_base_models
from orchestrator.workflows.parts import split_experiment
from popseg_datasets.catalog import BUILTIN_DATASETS


class WorkflowResult(NamedTuple):
    text: str
    failures: list[str]
    """Empty only if every planned job is done."""


def run_sweep(
    experiment: Experiment, reporter: ProgressReporter, *, in_process: bool = False
) -> WorkflowResult:
    """With `in_process`, the jobs run in this process and Ray is not started."""
    if experiment.settings.search.space:
        raise InputError("A sweep does not search. Run `popseg search`, or leave out search.space.")
    if in_process and experiment.settings.address:
        raise InputError(
            "--in-process runs no job on a cluster. Leave out one of --in-process and --address."
        )
    parts = split_experiment(experiment)
    with open_session(experiment.settings) as session:
        return run_sweep_in_session(session, experiment, reporter, parts=parts, in_process=in_process)


def run_sweep_in_session(
    session: Session,
    experiment: Experiment,
    reporter: ProgressReporter,
    *,
    parts: Sequence[Experiment] = (),
    in_process: bool = False,
    repeated_search: Experiment | None = None,
    **extra_record: Any,
) -> WorkflowResult:
    """`parts` is the result of `split_experiment`. With `repeated_search`, experiment.yaml holds that."""
    run_directory, parts = prepare.open_run_directory(experiment), parts or split_experiment(experiment)
    check_default_directory(experiment, run_directory)
    plans, records, executions = [], [], []
    for part in parts:
        plan, index = prepare.plan_with_data(part, session.machine, run_directory, reporter)
        plans.append(plan)
        check_trial_count(sum(len(each.trials) for each in plans))
        records.append(describe_run(part, plan, index))
        if any(run_directory.find_pending_jobs(plan)):
            executions.append((part, plan, prepare.build_workspace(part, run_directory, index)))
    whole_plan = _join_plans(plans)
    # When a method is edited and rerun on stored base models, the figures would take longer than the jobs.
    is_edit_cycle = in_process and executions and all(map(run_directory.is_done, whole_plan.bases))
    with run_directory.acquire_lock():
        if changes := describe_changes(whole_plan.trials, run_directory):
            reporter.print_message("\n".join(changes))
        start_run(run_directory, merge_runs(records) | extra_record)
        precision = whole_plan.bases[0].precision
        content = render_experiment_file(
            repeated_search or experiment, precision, is_search=bool(repeated_search)
        )
        _write_experiment_file(content, run_directory, reporter)
        if executions:
            run_directory.clear_failures()
        for part, plan, workspace in executions:
            import_base_models(part, plan, workspace)
        for _, plan, workspace in executions:
            _execute_plan(plan, workspace, session, reporter, in_process=in_process)
        text = write_report(run_directory, skip_if_current=True, with_figures=not is_edit_cycle)
        return WorkflowResult(text, list_failures(whole_plan, run_directory))


def _join_plans(plans: Sequence[Plan]) -> Plan:
    return (
        Plan([trial for plan in plans for trial in plan.trials], plans[0].stored_keys)
        if plans[1:]
        else plans[0]
    )


def _write_experiment_file(content: bytes, run_directory: RunDirectory, reporter: ProgressReporter) -> None:
    with open_digest_registry(run_directory) as digest_registry:
        try:
            digest_registry.write_files({EXPERIMENT_FILE: content})
        except OutputError:
            reporter.print_message(
                f"{run_directory.path / EXPERIMENT_FILE} is yours or was edited, so it stays as it is. "
                "Move it to have this sweep's written."
            )


def preview_sweep(
    experiment: Experiment, reporter: ProgressReporter, *, plan_for: str | None = None
) -> WorkflowResult:
    """Describes what `run_sweep` would do. Validates the data that is present, and downloads nothing.

    `plan_for`, such as `8xH100`, replaces this machine, `address`, `resources.cpus` and `resources.gpus`.
    """
    previews = [_preview_part(part, reporter, plan_for) for part in split_experiment(experiment)]
    texts, plans = zip(*previews, strict=True)
    changes = []
    if not prepare.needs_download(experiment):  # Otherwise the keys are provisional.
        changes = describe_changes(_join_plans(plans).trials, prepare.open_run_directory(experiment))
    return WorkflowResult("\n".join(["\n\n---\n".join(texts), *changes]), [])


def _preview_part(
    experiment: Experiment, reporter: ProgressReporter, plan_for: str | None
) -> tuple[str, Plan]:
    from orchestrator.cluster.allocation import build_simulated_cluster
    from orchestrator.planning.rates import parse_gpu_target

    settings = experiment.settings
    machine, gpu_model = (None, None) if plan_for is None else parse_gpu_target(plan_for, settings)
    run_directory, download = prepare.open_run_directory(experiment), prepare.needs_download(experiment)
    if machine is None:
        if settings.encoder.backbone not in ("tiny", "mit-b0", experiment.layers[0]["encoder.backbone"]):
            find_timm_repository(settings.encoder.backbone)  # Imports timm and PyTorch to validate the name.
        with open_session(settings) as session:
            machine = session.machine
    if download:
        plan, sizes = prepare.plan_without_data(experiment, machine), experiment.dataset_spec.sizes
    else:
        plan, index = prepare.plan_with_data(experiment, machine, run_directory, reporter, warn=False)
        sizes = len(index.train), len(index.val)
    cluster = build_simulated_cluster(plan.bases, machine, settings.resources, sizes[0], gpu_model)
    pending_jobs = run_directory.find_pending_jobs(plan)
    return describe_work(
        experiment, plan, pending_jobs, machine, sizes, download=download, cluster=cluster
    ), plan


def check_default_directory(experiment: Experiment, run_directory: RunDirectory) -> None:
    """Raises `InputError` if the default run directory belongs to another data set of the same name."""
    if experiment.settings.out or not (run_directory.path / "run.json").exists():
        return
    recorded, requested = run_directory.read_run()["settings"]["dataset"], experiment.settings.dataset
    if Path(recorded).resolve() != Path(requested).resolve() and (
        recorded in BUILTIN_DATASETS or Path(recorded).exists()
    ):
        raise InputError(
            f"{run_directory.path} holds the results of {recorded}, not of {requested}. Pass --out."
        )


def _execute_plan(
    plan: Plan, workspace: Workspace, session: Session, reporter: ProgressReporter, *, in_process: bool
) -> None:
    run_directory = workspace.run_directory
    pending = run_directory.find_pending_jobs(plan)
    if not any(pending):  # An earlier part had the same jobs.
        return
    summary = (
        f"To do on {session.machine}: {len(pending.bases)} base model(s), {len(pending.updates)} update(s), "
        f"{len(pending.scores)} evaluation(s)."
    )
    if in_process:
        from orchestrator.execution.in_process import execute_in_process
        from orchestrator.runtime.device import aggregate_progress

        reporter.print_message(summary)
        report = aggregate_progress(reporter.report_progress)
        execute_in_process(pending, plan.names, workspace, session.machine, report)
        return
    session.start(run_directory.log_file)
    reporter.print_message(f"{summary} Ray's output goes to {session.log_file}.")
    from orchestrator.cluster.execute import execute_on_ray  # Ray reads its environment on import.

    execute_on_ray(pending, plan, workspace, session, reporter)
    run_directory.publish_directory("logs")


def list_failures(plan: Plan, run_directory: RunDirectory) -> list[str]:
    pending = run_directory.find_pending_jobs(plan)
    stages = {"base training": pending.bases, "update": pending.updates, "evaluation": pending.scores}
    reasons = [
        f"{stage} {plan.names[job.key]}: {reason.rstrip('.')}. "
        f"See {run_directory.get_job_file(job, 'failure.txt')}."
        for stage, jobs in stages.items()
        for job in jobs
        if (reason := run_directory.read_failure(job))
    ]
    return reasons or [f"evaluation {plan.names[job.key]}: it did not finish." for job in pending.scores]
