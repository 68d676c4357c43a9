"""popseg search"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from orchestrator.commands.exit_status import exit_if_failed, translate_errors
from orchestrator.commands.options import Address, Assignments, DataRoot, RunDirectoryOutput


def search(
    file: Annotated[
        Path, Argument(metavar="EXPERIMENT.yaml", help="Settings, with ranges under search.space.")
    ],
    data_root: DataRoot = None,
    assignments: Assignments = None,
    out: RunDirectoryOutput = None,
    address: Address = None,
) -> None:
    """Choose settings on images held out of training, and evaluate only the winner on the validation set.

    The same command resumes a search, and a higher search.trials extends it.
    """
    with translate_errors():
        from orchestrator.experiment.resolve import resolve
        from orchestrator.progress import ProgressReporter
        from orchestrator.workflows.search import run_search

        experiment = resolve(file, assignments or (), data_root=data_root, out=out, address=address)
        with ProgressReporter() as reporter:
            text, failures = run_search(experiment, reporter)
        print(text)
    exit_if_failed(failures)
