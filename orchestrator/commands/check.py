"""popseg check"""

from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.commands.exit_status import exit_with_message, report_progress
from orchestrator.commands.options import DataRoot, Dataset, SkipUnreadable, split_names

_COLUMN_TITLES = ("Train images", "Pixels", "Supports", "Val images", "Pixels")


def check(
    dataset: Dataset,
    data_root: DataRoot = None,
    sheet: Annotated[
        Path | None,
        Option(metavar="FILE.png", help="Output file for the overlays. Default: runs/DATASET-check.png."),
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Write the inferred description to this new file.")
    ] = None,
    skip_unreadable: SkipUnreadable = "",
) -> None:
    """Count a dataset's classes, list all its problems, and draw sample masks over their images."""
    sheet = (sheet or Path("runs", f"{Path(dataset).resolve().stem}-check.png")).expanduser()
    with report_progress() as progress:
        from orchestrator import api

        skipped_names = [name.strip() for name in split_names(skip_unreadable)]
        findings = api.check(
            dataset,
            data_root=data_root,
            sheet=sheet,
            save=save,
            skip_unreadable=skipped_names,
            progress=progress,
        )
    for note in findings.notes:
        print(note)
    print(f"{findings.train_images} training and {findings.val_images} validation images are valid.\n")
    print("".join(f"{title:>15}" for title in _COLUMN_TITLES) + "  Class")
    for name, *counts in findings.classes:
        print("".join(f"{count:>15,}" for count in counts) + f"  {name}")
    print("\nSupports: images large enough in the class for a sweep to prefer them.")
    for file in findings.written:
        print(f"{'Masks over images' if file == sheet else 'Data set file'}: {file}")
    for warning in findings.warnings:
        print(f"Warning: {warning}")
    errors = [f"Problem: {text}" for text in findings.problems] + [
        f"Error: {text}" for text in findings.output_errors
    ]
    if errors:
        exit_with_message("\n".join(errors), 2)
