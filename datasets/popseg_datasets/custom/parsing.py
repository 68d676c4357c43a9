"""Validates the YAML document of a dataset file and converts it to a `DatasetDescription`."""

import difflib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from popseg_datasets.custom.class_names import BACKGROUND, IGNORE_LABEL, normalize_class_name
from popseg_datasets.custom.schema import (
    COLOUR_OFFSET,
    LABEL_KEYS,
    MAX_CLASSES,
    SPLITS,
    DatasetDescription,
    SplitSource,
    format_mask_value,
)
from popseg_datasets.source import IGNORE, DataError

_NULL_VALUES: tuple[object, ...] = ("", "null", "Null", "NULL", "~", [], {})
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_MESSAGE_BY_KEY = {
    "classes": 'give classes as [background, car], {{0: sky, 8: car}} or {{"#800000": car}}, '
    "with colours in quotes",
    **dict.fromkeys(
        SPLITS,
        "{key} needs the path of its images, and that of either masks or annotations (COCO JSON), "
        "or of labelme or yolo files",
    ),
    "holdout": "holdout must list names of training images, such as [img_004, img_017]",
    "folds": "folds must be a list, and each fold a list of class names, such as [[car], [tree, sign]]",
    "bands": "bands is {value!r:.40}. Give one or three band numbers from 1, such as [3, 2, 1]",
    "instances": "instances is {value!r:.40}. Give true or false",
}
"""The error message for a top-level key whose value has the wrong structure."""


def _normalize_source(source: SplitSource) -> SplitSource:
    entry = source.build_document()
    if len(entry.keys() & LABEL_KEYS) != 1 or not all(text and "\0" not in text for text in entry.values()):
        raise ValueError("expected one label key, and non-empty paths")
    return SplitSource(**{key: text.replace("\\", "/") for key, text in entry.items()})


def _check_band_count(bands: list[str]) -> list[str]:
    if len(bands) not in (1, 3):
        raise ValueError("expected one or three bands")
    return bands


type _OneOrMany[Item] = Annotated[
    list[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
type _Sources = _OneOrMany[Annotated[SplitSource, AfterValidator(_normalize_source)]]
type _Bands = _OneOrMany[Annotated[str, Field(pattern="^[1-9][0-9]{0,3}$")]]


class _DatasetFile(BaseModel, extra="forbid"):
    """The structure of a dataset file. The functions below check the constraints between its keys."""

    classes: list[Any] | dict[str, Any]
    ignore: _OneOrMany[Any] = []
    train: _Sources = []
    val: _Sources = []
    holdout: list[str] = []
    folds: list[list[str]] = []
    bands: Annotated[_Bands, AfterValidator(_check_band_count)] = []
    instances: Annotated[bool, BeforeValidator(lambda value: _BOOLEANS.get(str(value).lower()))] = False


def parse_description(document: Any, path: Path) -> DatasetDescription:
    """Returns the description in `document`, whose scalars are all strings.

    Raises `DataError` if it is invalid. `path` is the dataset's file or directory.
    """
    try:
        return _build_description(_validate_structure(document), document, path)
    except ValueError as error:
        raise DataError(f"{path}: {error}.") from error


def _validate_structure(document: Any) -> _DatasetFile:
    """Raises `ValueError` for an unknown key, or else for the first value with the wrong structure."""
    keys = list(_DatasetFile.model_fields)
    if not isinstance(document, dict):
        raise ValueError(f"the file must have keys, from {', '.join(keys)}")
    non_null = {key: value for key, value in document.items() if key not in keys or value not in _NULL_VALUES}
    try:
        return _DatasetFile.model_validate(non_null)
    except ValidationError as error:
        details = error.errors()
    source_keys = [field.name for field in fields(SplitSource)]
    for detail in details:
        match detail["type"], detail["loc"]:
            case "extra_forbidden", (str(key),):
                raise ValueError(_describe_unknown_key("the file", key, keys))
            case "unexpected_keyword_argument", (str(split), _, str(key)):
                raise ValueError(_describe_unknown_key(split, key, source_keys))
            case "dataclass_type", (split, _):
                raise ValueError(f"{split} must have keys, from {', '.join(source_keys)}")
            case _, ():
                raise ValueError(f"the file has an invalid key ({detail['msg']})")
    key = str(details[0]["loc"][0])
    raise ValueError(_MESSAGE_BY_KEY[key].format(key=key, value=document.get(key)))


def _describe_unknown_key(location: str, key: str, valid_keys: Sequence[str]) -> str:
    matches = difflib.get_close_matches(key[:40].lower(), valid_keys, n=1, cutoff=0.5)
    remedy = f"Did you mean {matches[0]!r}" if matches else f"Its keys are {', '.join(valid_keys)}"
    return f"{location} has the unknown key {key[:40]!r}. {remedy}"


def _build_description(content: _DatasetFile, document: Mapping[str, Any], path: Path) -> DatasetDescription:
    all_sources = content.train + content.val
    if not all_sources:
        raise ValueError("it names no images. Add train: {images: DIR, masks: DIR}")
    if content.holdout and content.val:
        raise ValueError("it has both holdout and val. Remove one")
    sources = {"train": content.train, "val": content.train if content.holdout else content.val}
    for split in SPLITS:
        if any(source.mask_suffix and not source.masks for source in sources[split]):
            raise ValueError(f"{split} has mask_suffix without masks. Remove it")
    is_yolo = any(source.yolo for source in all_sources)
    if is_yolo and any(source.masks for source in all_sources):
        raise ValueError("it has both yolo and masks, which number classes differently. Use one of them")

    name_by_value = _parse_classes(content.classes, is_yolo=is_yolo)
    classes = tuple(
        name for name in dict.fromkeys([BACKGROUND, *name_by_value.values()]) if name != IGNORE_LABEL
    )
    if not 1 < len(classes) <= MAX_CLASSES + 1:
        raise ValueError(f"it has {len(classes) - 1} classes besides the background. Give 1 to {MAX_CLASSES}")
    if content.instances and len(classes) != 2:
        raise ValueError(f"instances needs one class besides the background, not {len(classes) - 1}")
    class_by_value = _map_values(name_by_value, classes, content.ignore)
    if is_yolo:
        class_by_value = {0: 0} | {value + 1: index for value, index in class_by_value.items() if value >= 0}
    elif all(value < COLOUR_OFFSET for value in name_by_value):
        class_by_value = {0: 0} | ({} if "ignore" in document else {IGNORE: IGNORE}) | class_by_value
    else:
        class_by_value = {COLOUR_OFFSET: 0} | class_by_value
    is_directory = path.is_dir()
    return DatasetDescription(
        file=path,
        classes=classes,
        has_background=0 in class_by_value.values() or any(not source.masks for source in all_sources),
        class_by_value=class_by_value,
        has_ignore_key="ignore" in document,
        sources={split: tuple(sources[split]) for split in SPLITS if sources[split]},
        folds=[_parse_fold(names, classes) for names in content.folds],
        name=path.resolve().name if is_directory else path.stem,
        root=path if is_directory else path.parent,
        bands=tuple(map(int, content.bands)) or None,
        instances=content.instances,
        holdout=tuple(content.holdout),
        document=document,
    )


def _parse_classes(classes: list[Any] | dict[str, Any], *, is_yolo: bool) -> dict[int, str]:
    """Returns the name of each value. Equivalent names get the first one's spelling."""
    names = list(classes.values()) if isinstance(classes, dict) else classes
    for name in names:
        if not _is_valid_name(name):
            raise ValueError(f"each class needs a name, on one line, not {name!r:.40}")
    keys = [normalize_class_name(name) for name in names]
    if isinstance(classes, dict):
        values = [_parse_value(text) for text in classes]
    elif len(set(keys)) < len(keys):
        raise ValueError(
            "classes lists a name twice (case and spacing do not count). "
            "To merge values, write {1: car, 2: car}"
        )
    else:
        # labelme gives a leading __ignore__ the index -1. A single class lies on a background.
        first_value = -1 if keys[0] == IGNORE_LABEL else 0
        values = list(range(first_value, first_value + len(names)))
        if values[-1] == 0 and not is_yolo:
            values[-1] = 1
    if len({value >= COLOUR_OFFSET for value in values}) > 1 or len(set(values)) < len(values):
        raise ValueError("the classes' values must be all numbers or all colours, each given once")
    spellings = {BACKGROUND: BACKGROUND, IGNORE_LABEL: IGNORE_LABEL}
    return {
        value: spellings.setdefault(key, " ".join(name.split()))
        for value, key, name in zip(values, keys, names, strict=True)
    }


def _is_valid_name(name: Any) -> bool:
    if not isinstance(name, str) or len(name.strip().splitlines()) != 1:
        return False
    return all(unicodedata.category(character) not in ("Cc", "Cs") for character in "".join(name.split()))


def _map_values(
    name_by_value: Mapping[int, str], classes: Sequence[str], ignored: list[Any]
) -> dict[int, int]:
    index_by_name = {name: index for index, name in enumerate(classes)} | {IGNORE_LABEL: IGNORE}
    class_by_value = {value: index_by_name[name] for value, name in name_by_value.items()}
    for value in map(_parse_value, ignored):
        if class_by_value.setdefault(value, IGNORE) != IGNORE:
            raise ValueError(
                f"{format_mask_value(value)} is both ignored and the class {name_by_value[value]}. Choose one"
            )
    return class_by_value


def _parse_value(text: Any) -> int:
    if isinstance(text, str) and re.fullmatch("#[0-9a-fA-F]{6}", text):
        return COLOUR_OFFSET + int(text[1:], 16)
    if isinstance(text, str) and re.fullmatch(r"-?\d{1,10}", text) and -(1 << 31) <= int(text) < 1 << 16:
        return int(text)
    raise ValueError(
        f'{text!r:.40} is not a mask value. Write the value first, as an integer up to 65535 or as "#rrggbb"'
    )


def _parse_fold(names: Sequence[str], classes: Sequence[str]) -> tuple[int, ...]:
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(classes)}
    novel = set()
    for name in names:
        if not (index := index_by_name.get(normalize_class_name(name))):
            raise ValueError(f"folds names {name!r:.40}, which is not among the classes. Correct it")
        novel.add(index)
    if not 0 < len(novel) < len(classes) - 1:
        raise ValueError("each fold needs a novel class, and must leave a base class besides the background")
    return tuple(sorted(novel))
