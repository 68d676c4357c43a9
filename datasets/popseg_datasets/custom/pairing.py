"""Pairs images with their masks or annotations."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from popseg_datasets.custom import file_names
from popseg_datasets.custom.annotations import Annotation, rasterize_annotation
from popseg_datasets.custom.class_names import IGNORE_LABEL, normalize_class_name
from popseg_datasets.custom.coco_json import read_coco
from popseg_datasets.custom.labelme import read_labelme
from popseg_datasets.custom.schema import DatasetDescription, SplitSource
from popseg_datasets.custom.yolo import read_yolo
from popseg_datasets.id_lists import read_ids
from popseg_datasets.loading import is_hidden_name, list_image_files
from popseg_datasets.source import IGNORE, DataError

RASTERIZATION_VERSION = 3
"""Part of the mask cache's key. Increment it when an annotation is rasterized differently."""

_MAX_SEPARATE_MESSAGES = 3
_YOLO_OTHER_FILES = ("classes", "labels", "train", "val", "valid", "test")


class Pair(NamedTuple):
    name: str
    image_file: Path
    label_file: Path
    rasterize: Callable[[], np.ndarray] | None = None
    """Returns the class indices of an annotated image. If None, `label_file` is a mask file."""
    annotation: Annotation | None = None


@dataclass
class PairingResult:
    """The pairs of one or more split sources, before their labels are mapped to classes."""

    pairs: list[Pair] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    """The names that COCO files declare, in their order."""


def list_pairs(
    description: DatasetDescription, split: str, root: Path, problems: list[str], warnings: list[str]
) -> Iterator[Pair]:
    """Yields the pairs of `split`, and appends to `problems` and `warnings`."""
    sources = description.sources[split]
    result = pair_sources(sources, root, f"Correct {split} in {description.file}.")
    class_by_label = _map_labels(description, result, is_yolo=any(source.yolo for source in sources))
    holdout = {unicodedata.normalize("NFC", name) for name in description.holdout}
    if not result.problems and (missing := holdout - {pair.name for pair in result.pairs}):
        result.problems.append(
            f"holdout names {min(missing)!r:.80}, which is not an image under train. Correct "
            f"{description.file}."
        )
    if not (holdout and split == "val"):  # Otherwise the training split has reported the same.
        problems += result.problems
        warnings += result.warnings
    for pair in result.pairs:
        if not holdout or (pair.name in holdout) == (split == "val"):
            rasterize = (
                partial(rasterize_annotation, pair.annotation, pair.image_file, class_by_label)
                if pair.annotation
                else None
            )
            yield pair._replace(name=f"{split}/{pair.name}", rasterize=rasterize)


def pair_sources(sources: Sequence[SplitSource], root: Path, remedy: str) -> PairingResult:
    """Returns the pairs of `sources`. With several sources, each name is prefixed by its image directory."""
    combined, failures = PairingResult(), []
    for source, prefix in zip(sources, _list_name_prefixes(sources, root), strict=True):
        result = _pair_source(source, root, remedy)
        combined.pairs += [pair._replace(name=prefix + pair.name) for pair in result.pairs]
        combined.warnings += result.warnings
        combined.categories += result.categories
        failures += [result.problems] * bool(result.problems)
    if len(failures) > _MAX_SEPARATE_MESSAGES:
        failures = [[f"{len(failures)} image directories have problems. The first: {failures[0][0]}"]]
    combined.problems = [problem for problems in failures for problem in problems]
    counts = Counter(pair.image_file for pair in combined.pairs)
    repeated = [
        f"{image_file} is listed twice. Remove one entry." for image_file in counts if counts[image_file] > 1
    ]
    combined.problems += _summarize_messages(repeated, "images are listed twice")
    combined.pairs = [pair for pair in combined.pairs if counts[pair.image_file] == 1]
    return combined


def _list_name_prefixes(sources: Sequence[SplitSource], root: Path) -> list[str]:
    """Returns each image directory without the leading components that all `sources` share."""
    paths = [(root / Path(source.images).expanduser()).resolve().parts for source in sources]
    shared_count = len(Path(os.path.commonpath([Path(*path) for path in paths])).parts)
    return [
        unicodedata.normalize("NFC", "".join(f"{name}/" for name in path[shared_count:])) for path in paths
    ]


def _pair_source(source: SplitSource, root: Path, remedy: str) -> PairingResult:
    image_directory, label_path = (
        root / Path(str(path)).expanduser()
        for path in (source.images, source.masks or source.annotations or source.labelme or source.yolo)
    )
    result = PairingResult()
    try:
        for directory in (image_directory,) if source.annotations else (image_directory, label_path):
            if not directory.is_dir():
                raise DataError(f"{directory} is not a directory. {remedy}")
        ids = read_ids(root / Path(source.ids).expanduser(), keep_directories=True) if source.ids else None
        images = list_image_files(image_directory)
        if source.masks:
            _pair_masks(
                images, image_directory, label_path, source.mask_suffix, result, report_unpaired=ids is None
            )
        elif source.annotations:
            _pair_coco(images, image_directory, label_path, result)
        else:
            (_pair_labelme if source.labelme else _pair_yolo)(images, image_directory, label_path, result)
        if ids is not None:
            _select_ids(ids, image_directory, root / str(source.ids), result)
        if not result.pairs and not result.problems:
            raise DataError(f"{image_directory} has no images{' with labels' * bool(images)}. {remedy}")
    except DataError as error:
        return PairingResult(problems=[str(error)])
    return result


def _summarize_messages(messages: list[str], summary: str) -> list[str]:
    """Replaces many messages of one kind by their count and the first."""
    if len(messages) <= _MAX_SEPARATE_MESSAGES:
        return messages
    return [f"{len(messages)} {summary}. The first: {messages[0]}"]


def _index_by_name(files: Sequence[Path], directory: Path, problems: list[str]) -> dict[str, Path]:
    groups = defaultdict(list)
    for file in files:
        groups[file_names.get_sample_name(file, directory)].append(file)
    messages = [
        f"{group[0]} and {group[1]} have one name. Rename or remove one."
        for group in groups.values()
        if len(group) > 1
    ]
    problems += _summarize_messages(messages, "names belong to several files")
    return {name: group[0] for name, group in groups.items()}


def select_adjacent_masks(files: Sequence[Path]) -> list[Path]:
    """Returns the masks among `files`, which also include their images.

    Masks have a conventional prefix or suffix, or else are the PNG files that share a stem with a JPEG file.
    """
    masks = [file for file in files if file.stem.endswith("_mask")] or [
        file
        for file in files
        if file_names.MASK_SUFFIX.search(file.stem) or file_names.MASK_PREFIX.match(file.stem)
    ]
    jpeg_stems = {file.with_suffix("") for file in files if file.suffix.lower() in (".jpg", ".jpeg")}
    return masks or [
        file for file in files if file.suffix.lower() == ".png" and file.with_suffix("") in jpeg_stems
    ]


def _pair_masks(
    image_files: Sequence[Path],
    image_directory: Path,
    mask_directory: Path,
    suffix: str | None,
    result: PairingResult,
    *,
    report_unpaired: bool,
) -> None:
    mask_files = [file for file in list_image_files(mask_directory) if file.stem.endswith(suffix or "")]
    if image_directory.resolve() == mask_directory.resolve():
        mask_files = mask_files if suffix else select_adjacent_masks(mask_files)
        excluded = {image_directory / file.relative_to(mask_directory) for file in mask_files}
        image_files = [file for file in image_files if file not in excluded]
    elif mask_directory.is_relative_to(image_directory):
        image_files = [file for file in image_files if not file.is_relative_to(mask_directory)]
    elif image_directory.is_relative_to(mask_directory):
        mask_files = [file for file in mask_files if not file.is_relative_to(image_directory)]
    images = _index_by_name(image_files, image_directory, result.problems)
    masks = _index_by_name(mask_files, mask_directory, result.problems)
    try:
        matches = file_names.match_names(images, masks)
    except file_names.AmbiguousSuffixError as error:
        first, second = error.args
        raise DataError(
            f"{mask_directory} has several masks for each image, ending in {first!r} and {second!r}. Keep "
            f"one kind, or choose it in a data set file with mask_suffix: {first or second}."
        ) from error
    result.pairs = [
        Pair(name, image_file, masks[matches[name]]) for name, image_file in images.items() if name in matches
    ]
    if not report_unpaired:
        return
    used_masks = set(matches.values())
    unpaired_images = [image_file for name, image_file in images.items() if name not in matches]
    unpaired_masks = [mask for name, mask in masks.items() if name not in used_masks]
    if min(len(unpaired_images), len(unpaired_masks)) > 1:
        result.problems.append(
            f"The names of {len(unpaired_images)} images in {image_directory} and {len(unpaired_masks)} "
            f"masks in {mask_directory} do not match: images are named like "
            f"{unpaired_images[0].relative_to(image_directory).as_posix()!r}, and masks like "
            f"{unpaired_masks[0].relative_to(mask_directory).as_posix()!r}. Give each mask its image's "
            "subdirectory and name, with or without a suffix such as _mask."
        )
        return
    result.problems += _summarize_messages(
        [
            f"{image_file} has no mask of its name in {mask_directory}. Add one, or remove the image."
            for image_file in unpaired_images
        ],
        "images have no mask",
    )
    result.problems += _summarize_messages(
        [
            f"{mask} has no image of its name in {image_directory}. Add it, or remove the mask."
            for mask in unpaired_masks
        ],
        "masks have no image",
    )


def _pair_coco(images: Sequence[Path], image_directory: Path, file: Path, result: PairingResult) -> None:
    lookup, missing = file_names.ImageLookup(images, image_directory), []
    result.categories, annotations = read_coco(file)
    name_counts = Counter(file_names.get_sample_name(image_file, image_directory) for image_file in images)
    for annotation in annotations:
        if image_file := lookup.find_image(annotation.file_name):
            name = file_names.get_sample_name(image_file, image_directory)
            result.pairs.append(
                Pair(name + image_file.suffix * (name_counts[name] > 1), image_file, file, None, annotation)
            )
        else:
            missing.append(
                f"{file} lists {annotation.file_name!r:.200}, which is not in {image_directory}, or not only "
                "once. Add the image, or export again with images."
            )
    result.problems += _summarize_messages(missing, "listed images are missing")


def _list_label_files(directory: Path, extension: str) -> dict[str, Path]:
    return {
        file_names.get_sample_name(file, directory): file
        for file in sorted(directory.rglob(f"*{extension}", case_sensitive=False, recurse_symlinks=True))
        if not any(map(is_hidden_name, file.relative_to(directory).parts))
    }


def _pair_labelme(
    images: Sequence[Path], image_directory: Path, label_directory: Path, result: PairingResult
) -> None:
    lookup, errors = file_names.ImageLookup(images, image_directory), []
    for name, file in _list_label_files(label_directory, ".json").items():
        try:
            if not (annotation := read_labelme(file)):
                continue
            # imagePath is stale after files are renamed, so the JSON file's name takes precedence.
            expected_name = name + Path(annotation.file_name or "image.jpg").suffix
            if not (
                image_file := lookup.find_image(expected_name) or lookup.find_image(annotation.file_name)
            ):
                raise DataError(
                    f"{file} has no image of its name in {image_directory}. Add it, or remove the file."
                )
            result.pairs.append(Pair(name, image_file, file, None, annotation))
        except DataError as error:
            errors.append(str(error))
    result.problems += _summarize_messages(errors, "labelme files cannot be used")
    if unlabelled := sorted(set(images) - {pair.image_file for pair in result.pairs}):
        result.warnings.append(
            f"Images without a labelme file are not used: {len(unlabelled)}, such as {unlabelled[0]}."
        )


def _pair_yolo(
    image_files: Sequence[Path], image_directory: Path, label_directory: Path, result: PairingResult
) -> None:
    files, errors, unlabelled = _list_label_files(label_directory, ".txt"), [], []
    for name, image_file in _index_by_name(image_files, image_directory, result.problems).items():
        try:
            if file := files.pop(name, None):
                result.pairs.append(Pair(name, image_file, file, None, read_yolo(file)))
            else:
                result.pairs.append(
                    Pair(name, image_file, image_file, None, Annotation(image_file.name, None, []))
                )
                unlabelled.append(image_file)
        except DataError as error:
            errors.append(str(error))
    result.problems += _summarize_messages(errors, "YOLO files cannot be used")
    result.problems += _summarize_messages(
        [
            f"{file} has no image of its name in {image_directory}. Add it, or remove the file."
            for name, file in files.items()
            if name.lower() not in _YOLO_OTHER_FILES and not name.lower().startswith("readme")
        ],
        "YOLO files have no image",
    )
    if unlabelled:
        result.warnings.append(
            f"Images without a YOLO file are all background: {len(unlabelled)}, such as {unlabelled[0]}."
        )


def _select_ids(ids: Sequence[str], image_directory: Path, file: Path, result: PairingResult) -> None:
    pair_by_image = {pair.image_file: pair for pair in result.pairs}
    lookup = file_names.ImageLookup(pair_by_image, image_directory)
    images = {image_id: lookup.find_image(f"{image_id}.") for image_id in ids}
    missing = [
        f"{file} lists {image_id!r:.80}, which is not an image with labels in {image_directory}. Correct the "
        "line."
        for image_id, image_file in images.items()
        if not image_file
    ]
    result.problems += _summarize_messages(missing, "listed images are missing")
    selected = set(images.values())
    result.pairs = [pair for pair in result.pairs if pair.image_file in selected]


def list_labels(pair: Pair) -> set[str]:
    return {region.label for region in pair.annotation.regions} if pair.annotation else set()


def _map_labels(
    description: DatasetDescription, result: PairingResult, *, is_yolo: bool
) -> Mapping[str, int]:
    """Returns the class index of each label that has one, and reports the others in `result`."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(description.classes)}
    index_by_name[IGNORE_LABEL] = IGNORE
    if is_yolo:
        index_by_name |= {
            str(value - 1): index for value, index in description.class_by_value.items() if value
        }
    example_files = {label: pair.label_file for pair in reversed(result.pairs) for label in list_labels(pair)}
    class_by_label = {
        label: index_by_name[key]
        for label in example_files
        if (key := normalize_class_name(label)) in index_by_name
    }
    if unknown := sorted(example_files.keys() - class_by_label.keys()):
        listed_labels = ", ".join(f"{label!r:.40}" for label in unknown[:10]) + ", ..." * (len(unknown) > 10)
        if is_yolo:
            result.problems.append(
                f"YOLO files such as {example_files[unknown[0]]} have class indices without a name: "
                f"{listed_labels}. Add them to the classes."
            )
        else:
            result.warnings.append(
                f"Labels that are not among the classes are not drawn: {listed_labels}, as in "
                f"{example_files[unknown[0]]}."
            )
    return class_by_label
