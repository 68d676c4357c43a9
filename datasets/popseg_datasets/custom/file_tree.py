"""Lists the files of a dataset directory, and infers splits from directory names."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePath

from popseg_datasets.loading import is_hidden_name, list_image_files
from popseg_datasets.source import DataError

MAX_DEPTH = 10
MAX_FILES = 1_000_000

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training", "trainval", "trainaug", "trainannot"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "valannot"], "val"),
    **dict.fromkeys(["test", "testing", "testannot"], "test"),
}


@dataclass(frozen=True)
class FileTree:
    """All paths are relative to `root`."""

    root: Path
    files: tuple[Path, ...]
    """All files, sorted by depth."""
    images: dict[Path, list[Path]]
    """The image files of each directory that has some."""

    def select_files(self, *extensions: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in extensions]


def list_files(root: Path) -> tuple[tuple[Path, int, int], ...]:
    """Returns the relative path, size and modification time of each file that is not hidden."""
    files, visited = [], set()
    for parent, directories, names in os.walk(root, followlinks=True):
        directory, target = Path(parent).relative_to(root), Path(parent).resolve()
        if target in visited or len(directory.parts) > MAX_DEPTH:
            directories.clear()
            continue
        visited.add(target)
        directories[:] = sorted(name for name in directories if not is_hidden_name(name))
        for name in names:
            if not is_hidden_name(name) and (file := Path(parent, name)).is_file():
                status = file.stat()
                files.append((directory / name, status.st_size, status.st_mtime_ns))
        if len(files) > MAX_FILES:
            raise DataError(f"{root} has over {MAX_FILES:,} files. Name a subdirectory or a data set file.")
    return tuple(sorted(files, key=lambda entry: (len(entry[0].parts), entry[0].parts)))


def build_tree(root: Path, files: tuple[Path, ...]) -> FileTree:
    images = defaultdict(list)
    for image in list_image_files(root):
        images[image.parent.relative_to(root)].append(image.relative_to(root))
    return FileTree(root, files, dict(images))


def split_words(name: str) -> list[str]:
    """Returns the words of `name` in lower case: train2017_GroundTruth gives train, ground and truth."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def get_split(path: PurePath) -> str | None:
    """Returns train, val or test, from the last component of `path` that names exactly one of them."""
    for name in reversed(path.parts):
        if len(splits := {_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD}) == 1:
            return splits.pop()
    return None


def is_split_name(name: str) -> bool:
    """Returns whether `name` consists only of a split name, such as train or val2017."""
    words = [word for word in split_words(name) if word not in ("set", "data")]
    return len(words) == 1 and words[0] in _SPLIT_BY_WORD
