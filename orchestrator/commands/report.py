"""popseg report"""

from typing import Annotated

from typer import Argument, Option

from orchestrator.commands.exit_status import translate_errors


def report(
    directory: Annotated[str, Argument(metavar="DIR", help="A run directory, or s3://BUCKET/PREFIX.")],
    copy_to: Annotated[
        str | None,
        Option(metavar="DIR", help="Copy the finished jobs to this directory, and write the report there."),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="METHOD", help="The method that paired differences are taken against."),
    ] = None,
) -> None:
    """Write the Parquet files, tables, figures and report.html of a sweep, even one still running."""
    with translate_errors():
        from orchestrator.report import copy_run, write_report
        from orchestrator.storage.files import parse_location
        from orchestrator.storage.run_directory import RunDirectory

        run_directory = RunDirectory(parse_location(directory))
        if copy_to:
            run_directory, source_directory = RunDirectory(parse_location(copy_to)), run_directory
            copy_run(source_directory, run_directory)
        print(write_report(run_directory, baseline=baseline))
