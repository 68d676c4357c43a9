"""Reads support lists in the format of POP's release: one image id per line, grouped by class."""

from pathlib import Path

from orchestrator.errors import InputError
from popseg_datasets.id_lists import read_lines


def format_list_name(fold: int, shot: int, seed: int) -> str:
    return f"fold{fold}_{shot}shot_seed{seed}.txt"


def read_supports(directory: Path, fold: int, shot: int, seed: int, novel_classes: int) -> tuple[str, ...]:
    """Reads the list in `directory`, or else in its subdirectory foldF, where the release writes it."""
    directory, filename = directory.expanduser(), format_list_name(fold, shot, seed)
    candidates = [directory / filename, directory / f"fold{fold}" / filename]
    if not (file := next(filter(Path.is_file, candidates), None)):
        raise InputError(
            f"data.support_lists has no {candidates[0]}, nor fold{fold}/{filename}. "
            "Add it, or change --folds, --shots or --seeds."
        )
    image_ids = tuple(read_lines(file))
    if len(image_ids) != shot * novel_classes:
        raise InputError(
            f"{file} lists {len(image_ids)} images. "
            f"Give {shot} for each of {novel_classes} novel classes in turn."
        )
    return image_ids
