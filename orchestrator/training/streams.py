"""Interleaves training jobs on one GPU, with one CUDA stream per job.

One host thread launches all steps round-robin. Multiple threads would share PyTorch's random generators, and
a job's result must not depend on concurrent jobs.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing

import torch

from orchestrator.runtime.device import Runtime

type Task = Callable[[int], Generator[None]]
"""Takes a stream index that is unique among running tasks. It first yields after allocating its memory."""

_MEMORY_SAFETY_FACTOR = 2  # A task's eager steps and their check need more than its graph retains.


def run_concurrently(tasks: Iterable[Task], runtime: Runtime, stream_count: int = 1) -> None:
    """Runs up to `lane_count` of `tasks` concurrently on a GPU, memory permitting, or serially on a CPU."""
    if not runtime.on_gpu:
        for task in tasks:
            with closing(task(0)) as steps:
                deque(steps, maxlen=0)
        return

    pending_tasks, free_stream_indices = deque(tasks), list(range(stream_count))
    streams = [torch.cuda.Stream() for _ in free_stream_indices]
    running_tasks: dict[int, Generator[None]] = {}
    task_bytes = 0

    def advance_stream(stream_index: int) -> bool:
        """Runs the task on stream `stream_index` until it yields. Returns False if it has finished."""
        torch.cuda.set_stream(streams[stream_index])
        try:
            next(running_tasks[stream_index])
        except StopIteration:
            del running_tasks[stream_index]
            free_stream_indices.append(stream_index)
        return stream_index in running_tasks

    with ExitStack() as stack:
        stack.callback(torch.cuda.synchronize)
        stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())
        while pending_tasks or running_tasks:
            while pending_tasks and free_stream_indices:
                # A new task reads what other streams have written: views, weights and cached matrices.
                torch.cuda.synchronize()
                free_bytes = runtime.measure_free_memory()
                if running_tasks and free_bytes < _MEMORY_SAFETY_FACTOR * task_bytes:
                    break
                stream_index = free_stream_indices.pop()
                running_tasks[stream_index] = stack.enter_context(
                    closing(pending_tasks.popleft()(stream_index))
                )
                if advance_stream(stream_index):
                    task_bytes = max(task_bytes, free_bytes - runtime.measure_free_memory())
            stream_indices = list(running_tasks)
            while stream_indices and all(map(advance_stream, stream_indices)):
                pass
