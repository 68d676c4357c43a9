"""The command line. Each verb imports its work only when it runs, so that `--help` is immediate."""

import gc
from typing import Any

import typer

from orchestrator.commands.check import check
from orchestrator.commands.check_method import check_method
from orchestrator.commands.compare import compare
from orchestrator.commands.inference import evaluate, export, predict
from orchestrator.commands.models import adapt, extract, import_, train
from orchestrator.commands.options import Version
from orchestrator.commands.prepare import prepare
from orchestrator.commands.report import report
from orchestrator.commands.search import search
from orchestrator.commands.sweep import sweep

_OPTIONS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


def _declare_global_options(version: Version = False) -> None:
    """Declares the options that precede the verb. Their callbacks do the work."""


def build_application() -> typer.Typer:
    app = typer.Typer(
        help="Experiments in prototype-based semantic segmentation.", no_args_is_help=True, **_OPTIONS
    )
    app.callback()(_declare_global_options)
    for verb in (
        sweep,
        prepare,
        search,
        report,
        compare,
        check,
        check_method,
        train,
        adapt,
        evaluate,
        predict,
        export,
        extract,
        import_,
    ):
        app.command(verb.__name__.rstrip("_").replace("_", "-"))(verb)
    return app


def _reduce_garbage_collection() -> None:
    """PyTorch, pandas and matplotlib create about 300,000 long-lived objects, which collections scan."""
    gc.set_threshold(100_000)


def main() -> None:
    _reduce_garbage_collection()
    build_application()()


def run_sweep_command() -> None:
    _reduce_garbage_collection()
    app = typer.Typer(**_OPTIONS)
    app.command()(sweep)
    app()
