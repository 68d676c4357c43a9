"""Detects the directory layouts that annotation tools and dataset authors use."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from popseg_datasets.custom.annotations import read_json
from popseg_datasets.custom.file_tree import FileTree, get_split, is_split_name, split_words
from popseg_datasets.custom.labelme import is_labelme
from popseg_datasets.custom.pairing import select_adjacent_masks
from popseg_datasets.custom.schema import SplitSource
from popseg_datasets.source import DataError

_IMAGE_WORDS = {"image", "images", "img", "imgs", "photo", "photos", "jpegimages", "input", "inputs"}
_IMAGE_WORDS |= {"frames", "pictures", "original", "originals", "raw"}
_MASK_WORDS = {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anns", "annot", "gt"}
_MASK_WORDS |= {"gts", "groundtruth", "truth", "seg", "segs", "segmentation", "segmentations", "manual"}
_MASK_WORDS |= {"trainannot", "valannot", "testannot", "defaultannot", "target", "targets", "trimaps"}
_PREVIEW_WORDS = {"visualization", "visualisation", "viz", "vis", "overlay", "overlays", "preview"}
_PREFERRED_MASK_DIRECTORIES = (
    "SegmentationClassAug",
    "SegmentationClassPNG",
    "SegmentationClass",
    "1st_manual",
)
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_MAX_SAMPLED_FILES = 50


class LocatedSplitSource(NamedTuple):
    split: str | None
    """train, val, test, or None if the path names no split."""
    source: SplitSource


def find_layout(tree: FileTree, yolo_config: dict[str, Any] | None) -> tuple[str, list[LocatedSplitSource]]:
    """Returns the name and the split sources of the first layout that matches `tree`."""
    coco_files, box_files, labelme_directories, errors = _classify_json(tree)
    if errors and coco_files:
        raise errors[0]
    if coco_files:
        return "COCO JSON", _locate_coco_splits(tree, coco_files)
    if labelme_directories:
        return "labelme", _locate_labelme(tree, labelme_directories)
    if yolo_config and (sources := list(_locate_configured_yolo(tree, yolo_config))):
        return "YOLO polygons", sources
    if sources := list(_locate_parallel_masks(tree)) or list(_locate_adjacent_masks(tree)):
        return "images with masks", sources
    if sources := list(_locate_yolo(tree)):
        return "YOLO polygons", sources
    if errors:
        raise errors[0]
    if box_files or (tree.images and tree.select_files(".xml")):
        example = tree.root / (box_files or tree.select_files(".xml"))[0]
        raise DataError(
            f"{tree.root} has no masks or outlines that popseg reads, only files such as {example}. "
            "Export segmentation, not detection, as COCO JSON, YOLO, labelme or PNG masks."
        )
    if not tree.images:
        raise DataError(f"{tree.root} has no images. Name the directory of an unpacked data set.")
    directories = ", ".join(directory.as_posix() for directory in list(tree.images)[:5])
    raise DataError(
        f"{tree.root} has images (in {directories}), but no COCO JSON, labelme or YOLO files, and no masks "
        "under a usual name. Put them in images/ and masks/, or give their paths in a data set file."
    )


def _classify_json(tree: FileTree) -> tuple[dict[Path, list[str]], list[Path], list[Path], list[DataError]]:
    """Returns COCO files with their image names, those without outlines, labelme directories, and errors."""
    coco_files: dict[Path, list[str]] = {}
    box_files, errors = [], []
    labelme_directories: dict[Path, None] = {}
    counts: Counter[Path] = Counter()
    for file in tree.select_files(".json"):
        counts[file.parent] += 1
        is_classified = file.parent in labelme_directories or counts[file.parent] > _MAX_SAMPLED_FILES
        if is_classified or file.name.startswith(_OTHER_COCO_TASKS):
            continue
        try:
            document = read_json(tree.root / file)
        except DataError as error:
            errors.append(error)
            continue
        if is_labelme(document):
            labelme_directories[file.parent] = None
        elif isinstance(document, dict) and all(
            isinstance(document.get(key), list) for key in ("images", "annotations")
        ):
            if any(
                isinstance(entry, dict) and entry.get("segmentation") for entry in document["annotations"]
            ):
                images = [image for image in document["images"] if isinstance(image, dict)]
                coco_files[file] = [str(image.get("file_name")).replace("\\", "/") for image in images]
            else:
                box_files.append(file)
    return coco_files, box_files, list(labelme_directories), errors


def _rank_directory(directory: Path, labels: Path) -> tuple[bool, bool, int]:
    """Returns a sort key that is higher if `directory` is more likely to contain the images of `labels`."""
    return (
        not _is_mask_name(directory.name) and not _is_preview_name(directory.name),
        get_split(directory) == get_split(labels),
        len(Path(os.path.commonpath([directory, labels])).parts),
    )


def _locate_coco_splits(tree: FileTree, coco_files: dict[Path, list[str]]) -> list[LocatedSplitSource]:
    """Returns a source for each of `coco_files`, except a file that is the union of the splits."""
    source_by_file = {file: _locate_coco(tree, file, names) for file, names in coco_files.items()}
    split_names = {name for file, names in coco_files.items() if source_by_file[file].split for name in names}
    return [
        source_by_file[file]
        for file, names in coco_files.items()
        if source_by_file[file].split or set(names) != split_names
    ]


def _locate_coco(tree: FileTree, file: Path, file_names: list[str]) -> LocatedSplitSource:
    """Returns the source for `file`, with the deepest directory that contains all of `file_names`."""
    images_by_stem = defaultdict(list)
    for images in tree.images.values():
        for image in images:
            images_by_stem[image.stem.casefold()].append(image)
    directories = set()
    for path in map(PurePosixPath, file_names):
        candidates = images_by_stem.get(path.stem.casefold()) or images_by_stem.get(
            unquote(path.stem).casefold(), []
        )
        if ranked := [
            (
                _count_common_suffix(image.parent, path.parent),
                _rank_directory(image.parent, file),
                image.parent,
            )
            for image in candidates
        ]:
            directories.add(max(ranked)[2])
    if not directories and file_names:
        raise DataError(
            f"{tree.root / file} lists images such as {file_names[0]!r:.200}, which are not under "
            f"{tree.root}. Export again with images, or copy them there."
        )
    directory = Path(os.path.commonpath(directories)) if directories else file.parent
    return LocatedSplitSource(
        get_split(file) or get_split(directory),
        SplitSource(directory.as_posix(), annotations=file.as_posix()),
    )


def _count_common_suffix(first: Path, second: PurePath) -> int:
    names = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return next(
        (index for index, (a, b) in enumerate(names) if a != b), min(len(first.parts), len(second.parts))
    )


def _find_image_directory(tree: FileTree, labels: Path, extension: str) -> Path | None:
    """Returns the directory whose images have the stems of the label files in `labels`."""
    stems = {file.stem for file in (tree.root / labels).glob(f"*{extension}", case_sensitive=False)}
    ranked = [
        (
            _rank_directory(directory, labels),
            directory == labels,
            _count_common_suffix(directory, labels),
            directory,
        )
        for directory, images in tree.images.items()
        if any(image.stem in stems for image in images)
    ]
    return max(ranked)[-1] if ranked else None


def _select_top_directories(directories: list[Path]) -> list[Path]:
    """Returns the `directories` that are not inside another, since a source includes its subdirectories."""
    directory_set = set(directories)
    return [directory for directory in directories if directory_set.isdisjoint(directory.parents)]


def _locate_labelme(tree: FileTree, directories: list[Path]) -> list[LocatedSplitSource]:
    return [
        LocatedSplitSource(
            get_split(labels),
            SplitSource(
                (_find_image_directory(tree, labels, ".json") or labels).as_posix(), labelme=labels.as_posix()
            ),
        )
        for labels in _select_top_directories(directories)
    ]


def _locate_yolo(tree: FileTree) -> Iterator[LocatedSplitSource]:
    images_by_label_directory = {
        labels: images
        for labels in dict.fromkeys(file.parent for file in tree.select_files(".txt"))
        if (labels in tree.images or any(map(_is_mask_name, labels.parts)))
        and (images := _find_image_directory(tree, labels, ".txt"))
    }
    for labels in _select_top_directories(list(images_by_label_directory)):
        yield LocatedSplitSource(
            get_split(labels),
            SplitSource(images_by_label_directory[labels].as_posix(), yolo=labels.as_posix()),
        )


def _locate_configured_yolo(tree: FileTree, config: dict[str, Any]) -> Iterator[LocatedSplitSource]:
    """Yields the splits of `config`, matching path suffixes because its paths may be another machine's."""
    paths = {
        split: PurePosixPath(*(name for name in re.split(r"[/\\]", path) if name != ".."))
        for split in ("train", "val", "test")
        if isinstance(path := config.get(split), str) and path.strip("./")
    }
    list_files = {
        split: file
        for file in reversed(tree.select_files(".txt"))
        for split, path in paths.items()
        if file.name == path.name
    }
    for named_split, source in _locate_yolo(tree):
        images = Path(source.images)
        if named_split is None and "train" in list_files:
            for split, file in list_files.items():
                if split == "train" or file != list_files["train"]:
                    yield LocatedSplitSource(split, replace(source, ids=file.as_posix()))
            continue
        splits = [
            split
            for split, path in paths.items()
            if _count_common_suffix(images, path) == min(len(path.parts), len(images.parts))
        ]
        yield LocatedSplitSource(splits[0] if len(splits) == 1 else named_split, source)


def _is_mask_name(name: str) -> bool:
    words = split_words(name)
    return not _MASK_WORDS.isdisjoint(words) and not _is_preview_name(name)


def _is_preview_name(name: str) -> bool:
    return not _PREVIEW_WORDS.isdisjoint(split_words(name))


def _is_image_name(name: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(split_words(name)) and not _is_mask_name(name)


def _locate_parallel_masks(tree: FileTree) -> Iterator[LocatedSplitSource]:
    children: dict[Path, set[Path]] = defaultdict(set)
    mask_directories: dict[Path, None] = {}
    for directory in tree.images:
        ancestors = [directory, *directory.parents][:-1]
        for ancestor in ancestors:
            children[ancestor.parent].add(ancestor)
        named_ancestor = next(
            (parent for parent in ancestors if _is_mask_name(parent.name) or _is_image_name(parent.name)),
            None,
        )
        if named_ancestor and _is_mask_name(named_ancestor.name):
            mask_directories[named_ancestor] = None
    candidates = defaultdict(list)
    for masks in mask_directories:
        if images := _find_parallel_images(tree, masks, sorted(children[masks.parent])):
            candidates[images].append(masks)
    for images, alternatives in candidates.items():
        masks = _choose_masks(tree, images, alternatives)
        subdirectories = sorted(child.name for child in children[masks] if is_split_name(child.name))
        if listed_sources := list(_locate_listed_splits(tree, images, masks)):
            yield from listed_sources
        elif subdirectories and masks not in tree.images:
            for name in subdirectories:
                yield LocatedSplitSource(
                    get_split(Path(name)), SplitSource((images / name).as_posix(), (masks / name).as_posix())
                )
        else:
            yield LocatedSplitSource(get_split(masks), SplitSource(images.as_posix(), masks.as_posix()))


def _find_parallel_images(tree: FileTree, masks: Path, siblings: list[Path]) -> Path | None:
    split = get_split(Path(masks.name))
    siblings = [
        sibling
        for sibling in siblings
        if not _is_mask_name(sibling.name)
        and not _is_preview_name(sibling.name)
        and get_split(Path(sibling.name)) == split
    ]
    matching = [sibling for sibling in siblings if _is_image_name(sibling.name)] or siblings
    if len(matching) > 1:
        matching = [
            sibling for sibling in matching if sibling.name.lower() in ("images", "jpegimages")
        ] or matching
    if len(matching) > 1:
        raise DataError(
            f"The images of {tree.root / masks} could be in {matching[0].name} or in {matching[1].name}. "
            "Name the right one images, or give both paths in a data set file."
        )
    return matching[0] if matching else masks.parent if masks.parent in tree.images else None


def _choose_masks(tree: FileTree, images: Path, alternatives: list[Path]) -> Path:
    for name in _PREFERRED_MASK_DIRECTORIES:
        if preferred := [masks for masks in alternatives if masks.name == name]:
            return preferred[0]
    if len(alternatives) > 1:
        raise DataError(
            f"The masks of {tree.root / images} could be in {alternatives[0].name} or in "
            f"{alternatives[1].name}. Move one away, or give the paths in a data set file: "
            "train: {images: DIR, masks: DIR}."
        )
    return alternatives[0]


def _locate_listed_splits(tree: FileTree, images: Path, masks: Path) -> Iterator[LocatedSplitSource]:
    """Yields the splits that id lists give, as in VOC's ImageSets/Segmentation."""
    augmented = ["trainaug", "train_aug"] * (masks.name == "SegmentationClassAug")
    list_names_by_split = {
        "train": [*augmented, "train", "training"],
        "val": ["val", "valid", "validation"],
        "test": ["test"],
    }
    for directory in ("ImageSets/Segmentation", "ImageSets", "splits", "."):
        candidates = (tree.root / masks.parent / directory).glob("*.txt")
        files = {file.stem.lower(): file.relative_to(tree.root) for file in candidates if file.stat().st_size}
        list_files = {
            split: files[matches[0]]
            for split, names in list_names_by_split.items()
            if (matches := [name for name in names if name in files])
        }
        if not list_files and "trainval" in files:
            list_files = {"train": files["trainval"]}
        if "train" in list_files:
            for split, file in list_files.items():
                yield LocatedSplitSource(
                    split, SplitSource(images.as_posix(), masks.as_posix(), ids=file.as_posix())
                )
            return


def _locate_adjacent_masks(tree: FileTree) -> Iterator[LocatedSplitSource]:
    directories = [
        directory
        for directory, images in tree.images.items()
        if 0 < len(select_adjacent_masks(images)) < len(images)
    ]
    for directory in _select_top_directories(directories):
        yield LocatedSplitSource(
            get_split(directory), SplitSource(directory.as_posix(), directory.as_posix())
        )
