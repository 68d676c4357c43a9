"""Text files that list image ids."""

import re
from pathlib import Path

from popseg_datasets.source import DataError

_MAX_BYTES = 64 << 20
_IMAGE_PATH_PATTERN = re.compile(r"(.+?)\.(?:jpe?g|png|tiff?|bmp|webp|gif)(?=$|[\"']?[\s,;])", re.IGNORECASE)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} is over the limit of 64 MB for a text file. Check the path.")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path} ({error}). Provide it as UTF-8 text.") from error
    if "\0" in text:
        raise DataError(f"{path} contains null bytes, as UTF-16 does. Provide it as UTF-8 text.")
    return text


def read_ids(path: Path, *, keep_directories: bool = False) -> list[str]:
    """Returns the distinct ids in the file `path`, in order of first occurrence."""
    return list(dict.fromkeys(read_lines(path, keep_directories=keep_directories)))


def read_lines(path: Path, *, keep_directories: bool = False) -> list[str]:
    """Returns the id on each line: `ID`, `IMAGE_PATH` or `IMAGE_PATH MASK_PATH`.

    The id of a path is its stem, or with `keep_directories` all but its extension. Lines that start
    with `#` are comments. A spreadsheet's quotes and empty columns are removed.
    """
    ids = []
    for text in read_text(path).splitlines():
        line = text.strip().strip(",;").strip().replace("\\", "/")
        if image_path := _IMAGE_PATH_PATTERN.match(line.lstrip("\"'")):
            image_id = image_path[1] if keep_directories else image_path[1].rpartition("/")[2]
        else:
            image_id = line[1:-1].strip() if line[:1] == line[-1:] == '"' else line
        if image_id and not line.startswith("#"):
            ids.append(image_id)
    return ids
