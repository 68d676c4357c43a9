"""Processes files in a thread pool. Pillow, OpenCV and hashlib release the interpreter lock."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from popseg_datasets.source import ProgressCallback

_BUFFER_SIZE = 256  # Bounds the memory of pending work, and the wait after an error or Ctrl-C.


def map_files[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str, progress: ProgressCallback
) -> Iterator[Result]:
    """Yields `function(item)` for each of `items`, in order, and reports progress under `label`."""
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 16)) as executor:
        for index, result in enumerate(executor.map(function, items, buffersize=_BUFFER_SIZE)):
            if index % _BUFFER_SIZE == 0:
                progress(label, index, len(items))
            yield result
    progress(label, len(items), len(items))
