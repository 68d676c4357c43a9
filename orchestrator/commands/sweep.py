"""popseg sweep"""

from typing import Annotated

from typer import Option

from orchestrator.commands.exit_status import exit_if_failed, translate_errors
from orchestrator.commands.notes import print_dataset_notes
from orchestrator.commands.options import Version
from orchestrator.commands.sweep_options import SweepOptions, add_sweep_options
from orchestrator.errors import InputError


@add_sweep_options
def sweep(
    options: SweepOptions,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the settings, jobs, time and disk; run nothing.")
    ] = False,
    plan_for: Annotated[
        str | None,
        Option(metavar="NxGPU", help="With --dry-run: project for other hardware, such as 8xH100."),
    ] = None,
    version: Version = False,
) -> None:
    """Train base models, run novel updates, evaluate them and write the tables.

    Finished jobs are kept, so the same command resumes a sweep and a wider one extends it.
    """
    with translate_errors():
        if plan_for is not None and not dry_run:
            raise InputError("--plan-for only projects a sweep. Add --dry-run, or leave out --plan-for.")
        from orchestrator.progress import ProgressReporter
        from orchestrator.workflows.sweep import preview_sweep, run_sweep

        experiment = options.resolve_experiment()
        print_dataset_notes(experiment.settings.dataset)
        with ProgressReporter(live=not options.in_process) as reporter:
            text, failures = (
                preview_sweep(experiment, reporter, plan_for=plan_for)
                if dry_run
                else run_sweep(experiment, reporter, in_process=options.in_process)
            )
        print(text)
    exit_if_failed(failures)
