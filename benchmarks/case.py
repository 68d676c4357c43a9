"""The benchmark workload (one fold of the `paper` recipe on synthetic images) and its timers."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from orchestrator.cluster.allocation import ResourceAllocation, allocate_trial_resources
from orchestrator.config.machine import detect_machine
from orchestrator.config.settings import UpdateSettings
from orchestrator.experiment.resolve import Experiment, resolve
from orchestrator.planning.job_builder import JobInputs
from orchestrator.planning.plan import Plan, build_plan
from orchestrator.runtime.device import Runtime
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.workflows.prepare import build_workspace
from popseg_datasets.index import build_index
from popseg_datasets.source import Listing, Sample

_IMAGE_SHAPES = {"voc": (375, 500), "coco": (480, 640)}


class Repeats(NamedTuple):
    warmup: int
    timed: int

    @property
    def total(self) -> int:
        return self.warmup + self.timed


class Timing(NamedTuple):
    seconds: float
    startup_seconds: float = 0
    """The time before the timed iterations: model construction, compilation, graph capture and warmup."""


@dataclass(frozen=True)
class BenchmarkCase:
    experiment: Experiment
    full_plan: Plan
    """The full grid. Its step and image counts multiply the measured rates."""
    short_plan: Plan
    """The same jobs with only a few steps each."""
    workspace: Workspace
    device: torch.device
    threads: int
    encoder_repeats: Repeats
    """The iteration counts of operations that run the encoder."""
    update_repeats: Repeats
    base_step_repeats: Repeats
    scoring_repeats: Repeats
    trial_allocation: ResourceAllocation

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def short_update(self) -> UpdateSettings:
        training = self.short_plan.updates[0].training
        assert training is not None
        return training

    def start_runtime(self) -> Runtime:
        """Returns a runtime that uses all CPU threads."""
        return Runtime.start(self.device, self.threads, lambda *progress: None)

    def read_clock(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_call(self, function: Callable[[], object]) -> float:
        for _ in range(self.encoder_repeats.warmup):
            function()
        start = self.read_clock()
        for _ in range(self.encoder_repeats.timed):
            function()
        return (self.read_clock() - start) / self.encoder_repeats.timed

    def time_stage(
        self,
        stage: Callable[[int, Runtime], object],
        progress_bar: str,
        repeats: Repeats,
        allocation: ResourceAllocation,
    ) -> Timing:
        """Times `allocation.concurrency` concurrent calls of `stage` from their `progress_bar` events.

        A sweep uses processes. This uses threads, so the time includes contention for the GIL.
        """
        start, timestamps = self.read_clock(), dict[int, float]()
        barrier = threading.Barrier(allocation.concurrency)

        def record_progress(name: str, part: str, done: int, total: int) -> None:
            if name == progress_bar and done in (repeats.warmup, repeats.total):
                barrier.wait()
                timestamps[done] = self.read_clock()

        def run_stage(index: int) -> None:
            try:
                stage(index, Runtime.start(self.device, allocation.thread_count, record_progress))
            except BaseException:
                barrier.abort()
                raise

        if allocation.concurrency == 1:
            run_stage(0)  # Another thread would use a separate malloc arena.
        else:
            with ThreadPoolExecutor(allocation.concurrency) as pool:
                list(pool.map(run_stage, range(allocation.concurrency)))
        seconds = (timestamps[repeats.total] - timestamps[repeats.warmup]) / (
            repeats.timed * allocation.concurrency
        )
        return Timing(seconds, timestamps[repeats.warmup] - start)


def build_case(dataset: str, directory: Path, *, quick: bool) -> BenchmarkCase:
    settings = [f"dataset={dataset}", "methods=pop", "folds=0", "encoder.weights=random"]
    experiment = resolve(None, settings)
    machine = detect_machine(experiment.settings.resources)
    machine = replace(machine, gpus=min(machine.gpus, 1))
    allocation = allocate_trial_resources(machine)
    factor = 1 if quick else 4
    if machine.gpus:
        encoder_repeats, update_repeats = Repeats(3, 8 * factor), Repeats(200, 2800 * factor)
        base_step_repeats, scoring_repeats = Repeats(30, 200 * factor), Repeats(128, 896 * factor)
        settings += ["resources.execution=compiled"]  # The mode that the full step counts select.
    else:
        encoder_repeats, update_repeats = Repeats(1, factor), Repeats(3, 12 * factor)
        base_step_repeats = scoring_repeats = encoder_repeats
        settings += ["base.batch_size=2", "update.batch_size=2"]  # The baseline's COCO step takes 9 GB.
    settings += [f"base.steps={base_step_repeats.total}", f"update.steps={update_repeats.total}"]
    settings += ["update.pool_images=1", "update.base_views=1", "update.support_views=1"]  # Fewer views.

    class_count, shape = len(experiment.dataset_spec.classes), _IMAGE_SHAPES[dataset]
    samples = [
        _write_sample(directory, index, shape, class_count) for index in range(80 + encoder_repeats.total)
    ]
    val = zip(range(scoring_repeats.total), itertools.cycle(samples[80:]))
    val_samples = [Sample(f"val-{index}", sample.image, sample.mask) for index, sample in val]
    short_experiment = resolve(None, settings)
    dataset_index = build_index(
        experiment.dataset_spec, Listing(samples[:80], val_samples), directory, lambda *progress: None
    )
    inputs = JobInputs(
        "train", "val", "train", False, "random", machine.resolve_precision(experiment.settings)
    )
    return BenchmarkCase(
        experiment,
        build_plan(experiment, inputs),
        build_plan(short_experiment, inputs),
        build_workspace(short_experiment, RunDirectory(directory / "run"), dataset_index),
        torch.device("cuda:0" if machine.gpus else "cpu"),
        machine.cpus,
        encoder_repeats,
        update_repeats,
        base_step_repeats,
        scoring_repeats,
        allocation,
    )


def _write_sample(directory: Path, index: int, shape: tuple[int, int], class_count: int) -> Sample:
    rng = np.random.default_rng(index)
    image = cv2.resize(rng.integers(256, size=(48, 64, 3), dtype=np.uint8), shape[::-1])
    mask = np.zeros(shape, np.uint8)
    for band in range(2):
        mask[50:250, 40 + 200 * band : 200 + 200 * band] = (index + 7 * band) % (class_count - 1) + 1
    sample = Sample(str(index), f"{directory}/{index}.jpg", f"{directory}/{index}.png")
    cv2.imwrite(sample.image, image)
    cv2.imwrite(sample.mask, mask)
    return sample
