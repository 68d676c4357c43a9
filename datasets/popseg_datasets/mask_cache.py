"""One directory of converted masks for each dataset, replaced when its inputs change."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from filelock import FileLock

_MANIFEST_NAME = "manifest.json"


def replace_file(file: Path, content: bytes) -> None:
    temporary_file = file.with_name(f"{uuid.uuid4().hex}.part")
    temporary_file.write_bytes(content)
    temporary_file.replace(file)


class MaskCache:
    def __init__(self, parent_directory: Path, prefix: str, *key_paths: Path) -> None:
        """`key_paths` identify the dataset, independently of their content."""
        digest = hashlib.sha256(b"\0".join(map(os.fsencode, key_paths))).hexdigest()[:16]
        self.directory = parent_directory / f"{prefix}-{digest}"
        self._sizes: dict[str, int] = {}

    def write_mask(self, name: str, labels: np.ndarray) -> None:
        """Writes `labels` to the file `name`, unless it is identical: a running job may be reading it."""
        file, content = self.directory / name, cv2.imencode(".png", labels)[1].tobytes()
        if not file.exists() or file.read_bytes() != content:
            replace_file(file, content)
        self._sizes[name] = len(content)

    def load_or_build(self, signature: str, build: Callable[[], Any]) -> Any:
        """Returns the JSON result of `build`, which calls `write_mask`.

        `build` runs only if `signature` has changed or a cached file is damaged.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory.with_name(f"{self.directory.name}.lock")):
            if (manifest := self._read_manifest(signature)) is None:
                result = build()
                text = json.dumps({"signature": signature, "result": result, "sizes": self._sizes})
                replace_file(self.directory / _MANIFEST_NAME, text.encode())
                for file in list(self.directory.iterdir()):
                    if file.name != _MANIFEST_NAME and file.name not in self._sizes:
                        file.unlink()
                manifest = json.loads(text)
        return manifest["result"]

    def _read_manifest(self, signature: str) -> dict[str, Any] | None:
        try:
            manifest = json.loads((self.directory / _MANIFEST_NAME).read_bytes())
        except FileNotFoundError, ValueError:
            return None
        sizes = {entry.name: entry.stat().st_size for entry in os.scandir(self.directory)}
        is_current = manifest["signature"] == signature and manifest["sizes"].items() <= sizes.items()
        return manifest if is_current else None
