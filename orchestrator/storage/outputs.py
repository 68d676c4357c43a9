"""Writes user-facing output files, replacing only files that popseg wrote and that are unmodified.

A SHA-256 digest identifies such a file. A standalone PNG or JSON file ends with its digest, so it needs no
sidecar file. The formats in a run directory cannot embed one, so `Ledger` stores their digests in one file.
"""

import errno
import hashlib
import io
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import OutputError
from orchestrator.storage.files import Location, write_atomically

if TYPE_CHECKING:
    from PIL import Image

DIGEST_REGISTRY_NAME = ".popseg-files.json"
_PATH_ERRORS = (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"

type _BuildTrailer = Callable[[bytes], bytes]
"""Maps a hexadecimal digest to the fixed-length trailer of a file."""


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_existing(file: Location) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno not in _PATH_ERRORS:
            raise
        raise OutputError(f"Cannot write {file} ({error.strerror}). Choose another path.") from error


def build_conflict_error(files: list[Location]) -> OutputError:
    other_files_message = f" So are {len(files) - 1} more: {', '.join(map(str, files[1:6]))}." * (
        len(files) > 1
    )
    return OutputError(
        f"{files[0]} is not popseg's, or was edited since, so it is not replaced.{other_files_message} "
        "Move it or choose another output path, and run the command again."
    )


def _append_digest(body: bytes, kind: str, build_trailer: _BuildTrailer) -> bytes:
    """Returns `body` with its trailer. The digest covers `kind`, so one kind never replaces another."""
    return body + build_trailer(_compute_digest(kind.encode() + body).encode())


def _check_replaceable(file: Path, kind: str, build_trailer: _BuildTrailer) -> None:
    if (existing := read_existing(file)) is not None:
        body = existing[: -len(_append_digest(b"", kind, build_trailer))]
        if existing != _append_digest(body, kind, build_trailer):
            raise build_conflict_error([file])


def _build_png_trailer(digest: bytes) -> bytes:
    chunk = b"tEXtpopseg_sha256\0" + digest
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + _PNG_END


def _build_json_trailer(digest: bytes) -> bytes:
    return b', "popseg_sha256": "' + digest + b'"}'


def write_png(image: Image.Image, file: Path, kind: str) -> None:
    from PIL.PngImagePlugin import PngInfo  # Planning and reports import this module without needing it.

    _check_replaceable(file, kind, _build_png_trailer)
    png_info, buffer = PngInfo(), io.BytesIO()
    png_info.add_text("Software", "popseg")
    image.save(buffer, "PNG", pnginfo=png_info, compress_level=3)
    body = buffer.getvalue().removesuffix(_PNG_END)
    write_atomically(file, _append_digest(body, kind, _build_png_trailer), durable=False)


def check_json_output(file: Path, kind: str) -> None:
    """Raises `OutputError` if `write_json` would refuse to replace `file` with an output of `kind`."""
    _check_replaceable(file, kind, _build_json_trailer)


def write_json(fields: Mapping[str, Any], file: Path, kind: str) -> None:
    check_json_output(file, kind)
    body = json.dumps(fields).encode().removesuffix(b"}")
    write_atomically(file, _append_digest(body, kind, _build_json_trailer))


class FileDigestRegistry:
    """The digests of the files that popseg has written in `directory`. It is not safe for concurrent use."""

    def __init__(self, directory: Location) -> None:
        self._directory, self._file = directory, directory / DIGEST_REGISTRY_NAME
        stored_json = read_existing(self._file)
        try:
            self._digests: dict[str, list[str]] = json.loads(stored_json or "{}")
            self.exists = stored_json is not None
        except ValueError:  # A file without a digest is treated as a user file and is never replaced.
            self._digests, self.exists = {}, False

    def list_names(self) -> list[str]:
        return list(self._digests)

    def record_files(self, contents: Mapping[str, bytes]) -> None:
        """Adds the digests of `contents`, which maps file names to bytes, and keeps the earlier digests."""
        for name, content in contents.items():
            self._digests[name] = sorted({*self._digests.get(name, ()), _compute_digest(content)})
        self._save_digests()

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Writes the replaceable files of `contents`, then raises `OutputError` if any was skipped."""
        self.record_files(contents)  # First, so that after a crash both the old and new content are known.
        conflicts = []
        for name, content in contents.items():
            if self._is_replaceable(name):
                write_atomically(self._directory / name, content, durable=False)
                self._digests[name] = [_compute_digest(content)]
            else:
                conflicts.append(self._directory / name)
        self._save_digests()
        if conflicts:
            raise build_conflict_error(conflicts)

    def remove_files(self, names: Iterable[str]) -> None:
        """Deletes the unmodified files among `names`. Modified files are kept and no longer tracked."""
        for name in names:
            if self._is_replaceable(name):
                (self._directory / name).unlink(missing_ok=True)
            self._digests.pop(name, None)
        self._save_digests()

    def _is_replaceable(self, name: str) -> bool:
        if name.startswith("/") or ".." in name.split("/"):  # Names from a downloaded run are untrusted.
            return False
        try:
            existing = read_existing(self._directory / name)
        except OutputError:
            return False
        return existing is None or _compute_digest(existing) in self._digests.get(name, ())

    def _save_digests(self) -> None:
        write_atomically(self._file, json.dumps(self._digests).encode())
        self.exists = True
