"""popseg compare"""

from typing import Annotated

from typer import Argument, Option

from orchestrator.commands.exit_status import translate_errors


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run directories, or s3://BUCKET/PREFIX.")],
    baseline: Annotated[
        str | None,
        Option(
            metavar="METHOD|RUN|RUN:METHOD",
            help="The row that differences are taken against. Default: the one nearest the paper's setting.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="DIR", help="Also write the comparison here, as Parquet, Markdown, CSV and LaTeX."),
    ] = None,
) -> None:
    """Print one table over run directories, with the settings that differ and paired differences."""
    with translate_errors():
        from orchestrator.report.compare import compare_runs

        print(compare_runs(runs, baseline, out))
