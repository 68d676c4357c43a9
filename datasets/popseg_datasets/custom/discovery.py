"""Infers the description of a directory without a dataset file, such as an annotation tool's export."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from popseg_datasets.builtin import voc
from popseg_datasets.custom.class_lists import ClassList, find_class_list
from popseg_datasets.custom.class_names import BACKGROUND, IGNORE_LABEL, normalize_class_name
from popseg_datasets.custom.file_tree import FileTree, build_tree, list_files
from popseg_datasets.custom.holdout import choose_holdout
from popseg_datasets.custom.layouts import LocatedSplitSource, find_layout
from popseg_datasets.custom.mask_classes import choose_mask_classes
from popseg_datasets.custom.masks import list_mask_values
from popseg_datasets.custom.pairing import Pair, list_labels, pair_sources
from popseg_datasets.custom.parsing import parse_description
from popseg_datasets.custom.schema import DatasetDescription, SplitSource
from popseg_datasets.source import DataError
from popseg_datasets.yaml_text import read_yaml

_VOC_DIRECTORIES = {f"VOC{year}" for year in range(2007, 2013)}


def discover_description(
    directory: Path, *, hold_out: bool, yolo_file: Path | None = None
) -> DatasetDescription:
    """Returns the description inferred from the files in `directory`.

    `yolo_file` is a YOLO configuration in `directory` that the user named. With `hold_out`, a dataset without
    a validation split gets one.
    """
    return _discover_cached(directory, list_files(directory), hold_out, yolo_file)


def is_yolo_config(document: Any) -> bool:
    return isinstance(document, dict) and "names" in document and "classes" not in document


@lru_cache(maxsize=4)
def _discover_cached(
    directory: Path, files: tuple[tuple[Path, int, int], ...], hold_out: bool, yolo_file: Path | None
) -> DatasetDescription:
    """Caches discovery, which a command runs several times. `files` invalidates the cache on any change."""
    tree = build_tree(directory, tuple(entry[0] for entry in files))
    yaml_files = [directory / file for file in tree.select_files(".yaml", ".yml")]
    shallow_files = [
        file for file in yaml_files if file.parent == directory or file.stem in ("data", "dataset")
    ]
    documents = {
        file: read_yaml(file, DataError, typed=False)
        for file in ([yolo_file] if yolo_file else shallow_files)
    }
    if description := _read_dataset_file(directory, documents, hold_out=hold_out):
        return description
    yolo_file = next((file for file in documents if is_yolo_config(documents[file])), None)
    layout, located_sources = find_layout(tree, documents[yolo_file] if yolo_file else None)
    sources, split_notes = _assign_splits(located_sources, hold_out=hold_out)

    results = {
        split: pair_sources(split_sources, directory, "Add it, or give the paths in a data set file.")
        for split, split_sources in sources.items()
    }
    pairs = [pair for result in results.values() for pair in result.pairs]
    if not pairs:
        raise DataError(next(problem for result in results.values() for problem in result.problems))
    label_sets: Sequence[set[Any]]
    if located_sources[0].source.masks:
        masks = [pair.label_file for pair in pairs]
        value_sets = list_mask_values(masks)
        document, class_note = choose_mask_classes(
            masks, value_sets, _find_mask_class_list(tree, located_sources[0].source)
        )
        has_instances = "instances" in document
        label_sets = [
            {min(value, 1) if has_instances else value for value in values} for values in value_sets
        ]
    elif located_sources[0].source.yolo:
        label_sets = [list_labels(pair) for pair in pairs]
        class_list = (
            _parse_yolo_names(yolo_file, documents[yolo_file]) if yolo_file else find_class_list(tree)
        )
        document, class_note = _choose_yolo_classes(pairs, class_list)
    else:
        label_sets = [set(map(normalize_class_name, list_labels(pair))) for pair in pairs]
        categories = [name for result in results.values() for name in result.categories]
        document, class_note = _choose_named_classes(pairs, categories), ""
    if len(document["classes"]) < 1 + isinstance(document["classes"], list):
        raise DataError(
            f"The labels in {directory}, such as {pairs[0].label_file}, have no region. Annotate some."
        )

    for split, split_sources in sources.items():
        document[split] = [source.build_document() for source in split_sources]
    if hold_out and "val" not in sources:
        labels_by_name = {pair.name: labels for pair, labels in zip(pairs, label_sets, strict=True)}
        holdout = choose_holdout(labels_by_name)
        document |= {"holdout": holdout} if holdout else {}
        split_notes.append(_describe_holdout(set(holdout), labels_by_name))
    notes = [f"Read as {layout}: {_describe_sources(sources)}", class_note, *split_notes]
    return replace(parse_description(document, directory), notes=tuple(filter(None, notes)))


def _read_dataset_file(
    directory: Path, documents: Mapping[Path, Any], *, hold_out: bool
) -> DatasetDescription | None:
    """Returns the description in the dataset file at the top of `directory`, or None if there is none."""
    files = [
        file
        for file, document in documents.items()
        if file.parent == directory
        and isinstance(document, dict)
        and "classes" in document
        and any(isinstance(document.get(split), dict | list) for split in ("train", "val"))
    ]
    if len(files) > 1:
        raise DataError(f"{directory} has the data set files {files[0].name} and {files[1].name}. Name one.")
    if not files:
        return None
    document = {key: value for key, value in documents[files[0]].items() if hold_out or key != "holdout"}
    description = parse_description(document, files[0])
    return replace(
        description, name=directory.resolve().name, notes=(f"Read as {files[0].name} describes it.",)
    )


def _assign_splits(
    located_sources: Sequence[LocatedSplitSource], *, hold_out: bool
) -> tuple[dict[str, list[SplitSource]], list[str]]:
    train, val, test = (
        [source for split, source in located_sources if split in names]
        for names in (("train", None), ("val",), ("test",))
    )
    if not hold_out:
        return {"train": train or val or test}, ["Only the training split is used."] * bool(
            train and (val or test)
        )
    if not train and not val:
        return {"train": test}, []
    notes = ["The test split is not used." if val else "The test split is the validation split."] * bool(test)
    return {split: sources for split, sources in (("train", train), ("val", val or test)) if sources}, notes


def _describe_sources(sources: Mapping[str, Sequence[SplitSource]]) -> str:
    return "; ".join(
        f"{split} has images in {first.images}/ and labels in "
        + (first.annotations or f"{first.masks or first.labelme or first.yolo}/")
        + f", as listed in {first.ids}" * bool(first.ids)
        + f", and {len(others)} more" * bool(others)
        for split, (first, *others) in sources.items()
    )


def _describe_holdout(holdout: Collection[str], labels_by_name: Mapping[str, Collection[Hashable]]) -> str:
    if not holdout:
        return "There is no validation split, and too few images to hold one out. Add some to evaluate."
    training_labels = {
        label for name, labels in labels_by_name.items() if name not in holdout for label in labels
    }
    loses_class = any(label not in training_labels for name in holdout for label in labels_by_name[name])
    return (
        f"There is no validation split, so {len(holdout)} of {len(labels_by_name)} images are held out as "
        "one, the same each time." + " A class is then in no training image: add images of it." * loses_class
    )


def _find_mask_class_list(tree: FileTree, source: SplitSource) -> ClassList | None:
    if class_list := find_class_list(tree):
        return class_list
    if (tree.root / source.images).resolve().parent.name in _VOC_DIRECTORIES:
        return ClassList("PASCAL VOC, as the directory's name suggests", dict(enumerate(voc.CLASSES)), True)
    return None


def _parse_yolo_names(file: Path, config: Mapping[str, Any]) -> ClassList:
    names = config["names"]
    names = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(key.isdecimal() and len(key) < 6 for key in names):
        raise DataError(f"{file}: names must be a list of class names, or map class indices to names.")
    return ClassList(file.name, {int(key): name for key, name in names.items()}, has_explicit_values=True)


def _choose_yolo_classes(pairs: Sequence[Pair], class_list: ClassList | None) -> tuple[dict[str, Any], str]:
    """Returns the `classes` key for the YOLO indices in `pairs`, and a note for the user.

    Classes without a polygon are omitted. `check` reports indices that `class_list` lacks.
    """
    indices = sorted({int(label) for pair in pairs for label in list_labels(pair)})
    if not class_list:
        note = "No data.yaml or classes.txt names the classes, so they are named by their indices."
        return {"classes": {str(index): f"class_{index}" for index in indices}}, note
    name_by_value = class_list.name_by_value
    named_indices = [index for index in indices if index in name_by_value] or (
        list(name_by_value) if indices else []
    )
    return {
        "classes": {str(index): name_by_value[index] for index in named_indices}
    }, f"Class names are from {class_list.origin}."


def _choose_named_classes(pairs: Sequence[Pair], categories: Sequence[str]) -> dict[str, Any]:
    """Returns the `classes` key for the labels in `pairs`: in the order of `categories`, or else sorted."""
    labels = {label for pair in pairs for label in list_labels(pair)}
    names = {BACKGROUND: BACKGROUND}
    for label in [*(name for name in categories if name in labels), *sorted(labels)]:
        names.setdefault(normalize_class_name(label), label)
    return {"classes": [name for key, name in names.items() if key != IGNORE_LABEL]}
