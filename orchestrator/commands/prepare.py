"""popseg prepare"""

from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.commands.exit_status import translate_errors
from orchestrator.commands.notes import print_dataset_notes
from orchestrator.commands.sweep_options import SweepOptions, add_sweep_options


@add_sweep_options
def prepare(
    options: SweepOptions,
    archives: Annotated[
        Path | None,
        Option(metavar="DIR", help="The dataset's official archives, if you have them (read-only)."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the archives to download, with their URLs; download nothing.")
    ] = False,
) -> None:
    """Download and index a sweep's data and weights, so that it can run without internet access.

    Takes the options of sweep. It needs no GPU, and ignores --out, --address and --in-process.
    """
    with translate_errors():
        from orchestrator.progress import ProgressReporter
        from orchestrator.workflows.prefetch import prefetch_inputs, preview_prefetch

        experiment = options.resolve_experiment()
        archive_directory = archives and archives.expanduser().absolute()
        print_dataset_notes(experiment.settings.dataset)
        with ProgressReporter() as reporter:
            text = (
                preview_prefetch(experiment, archive_directory)
                if dry_run
                else prefetch_inputs(experiment, reporter, archive_directory)
            )
        print(text)
