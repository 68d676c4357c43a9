"""Writes prediction files whose formats cannot embed a digest, without replacing user files."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.storage.files import write_atomically
from orchestrator.storage.outputs import build_conflict_error, read_existing

DIGEST_LOG_NAME = ".popseg-predictions.jsonl"


class OutputDirectory:
    """Replaces a file only if its SHA-256 digest is in the directory's log of written files.

    The log is append-only. `FileDigestRegistry` rewrites all digests for each file, which takes quadratic
    time in the photo count.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digests_by_name: defaultdict[str, set[str]] = defaultdict(set)
        for line in (read_existing(path / DIGEST_LOG_NAME) or b"").splitlines():
            with suppress(ValueError, TypeError):  # A file without a valid entry counts as a user file.
                name, digest = json.loads(line)
                self._digests_by_name[name].add(digest)

    def has_written(self, file: Path) -> bool:
        """Returns whether popseg has written to the path `file`, which is below `self.path`."""
        return file.relative_to(self.path).as_posix() in self._digests_by_name

    def check_replaceable(self, name: str, content: bytes | None = None) -> bool:
        """Returns whether the file `name` differs from `content`.

        Raises `OutputError` if it does and popseg did not write it, or if it was modified since.
        """
        if (existing := read_existing(self.path / name)) is None:
            return True
        if existing == content:
            return False
        if hashlib.sha256(existing).hexdigest() not in self._digests_by_name.get(name, ()):
            raise build_conflict_error([self.path / name])
        return True

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Writes `contents`, keyed by relative path. Writes nothing if any file is not replaceable."""
        for name in [name for name, content in contents.items() if self.check_replaceable(name, content)]:
            self._record_digest(name, hashlib.sha256(contents[name]).hexdigest())
            write_atomically(self.path / name, contents[name], durable=False)

    def _record_digest(self, name: str, digest: str) -> None:
        if digest not in self._digests_by_name[name]:
            self._digests_by_name[name].add(digest)
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / DIGEST_LOG_NAME).open("a") as stream:
                stream.write("\n" + json.dumps([name, digest]))  # The newline ends a truncated entry.
