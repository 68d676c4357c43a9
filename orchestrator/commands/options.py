"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from orchestrator import __version__


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"popseg {__version__}")
        raise Exit


Version = Annotated[
    bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
]
DataRoot = Annotated[
    Path | None, Option(metavar="DIR", help="The dataset's directory (read-only). Default: download it.")
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Any setting of docs/settings.md, such as update.lr=0.02. Repeatable.",
    ),
]
RunDirectoryOutput = Annotated[
    str | None,
    Option("--out", metavar="DIR", help="A directory or s3://BUCKET/PREFIX. Default: runs/DATASET-RECIPE."),
]
Address = Annotated[
    str | None, Option(help="A running Ray cluster, or auto on its head. Default: start one on this machine.")
]
Dataset = Annotated[str, Option(help="DIR, FILE.yaml, or shapes, voc, voc-10i, coco or ade20k.")]
SkipUnreadable = Annotated[
    str, Option(metavar="A,B", help="Unreadable files to skip, as the setting data.skip_unreadable does.")
]
MethodFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="The file of the outside method that made the model. It is executed."),
]
ModelInput = Annotated[Path, Argument(metavar="MODEL", help="A model directory.")]
ModelOutput = Annotated[Path, Option("--out", metavar="MODEL", help="A directory that does not exist yet.")]


def split_names(text: str) -> list[str]:
    return [name for name in text.split(",") if name.strip()]
