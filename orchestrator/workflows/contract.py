"""The contract that every method must meet, as checks on generated data. `popseg check-method` runs them."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from orchestrator.config.machine import Machine
from orchestrator.execution.in_process import execute_in_process
from orchestrator.experiment.resolve import resolve
from orchestrator.planning.plan import Plan, select_methods
from orchestrator.progress import ProgressReporter
from orchestrator.runtime.device import ReportCallback
from orchestrator.runtime.networks import MODEL_FILE
from orchestrator.runtime.workspace import BASE_BAR, UPDATE_BAR, Workspace
from orchestrator.storage.files import open_arrays
from orchestrator.storage.run_record import describe_run
from orchestrator.workflows import prepare
from orchestrator.workflows.sweep import list_failures
from popseg_datasets.index import Split

_CLASS_COUNT, _NOVEL_IDS = 11, (9, 10)
_MACHINE = Machine(1, 0, False)


class ContractError(Exception):
    """A method violates the contract. The message names the violation."""


class SweepOutput(NamedTuple):
    plan: Plan
    workspace: Workspace
    models: dict[str, bytes]
    """Each model file's content, by its path in the run directory."""
    confusions: list[list[int]]


def write_dataset(directory: Path) -> None:
    """Writes data.yaml, and images of noise with three labelled rectangles and an ignored column."""
    generator = np.random.default_rng(0)
    for split, image_count in (("train", 30), ("val", 3)):
        for kind in ("images", "masks"):
            (directory / kind / split).mkdir(parents=True)
        for index in range(image_count):
            mask = np.zeros(generator.integers(24, 40, 2).tolist(), np.uint8)
            for row in range(3):
                mask[2 + 6 * row : 7 + 6 * row, 3 : 12 + index % 9] = (index + 3 * row) % (
                    _CLASS_COUNT - 1
                ) + 1
            mask[:, 5] = 255
            pixels = generator.integers(256, size=(*mask.shape, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / "images" / split / f"{split}{index}.png")
            Image.fromarray(mask).save(directory / "masks" / split / f"{split}{index}.png")
    lines = [
        f"classes: {['background', *(f'c{class_id}' for class_id in range(1, _CLASS_COUNT))]}",
        f"folds: {[[f'c{class_id}' for class_id in _NOVEL_IDS]]}",
        *(f"{split}: {{images: images/{split}, masks: masks/{split}}}" for split in ("train", "val")),
    ]
    (directory / "data.yaml").write_text("\n".join(lines), "utf-8")


def run_smoke_sweep(
    directory: Path, name: str, assignments: Sequence[str], report: ReportCallback = lambda *progress: None
) -> SweepOutput:
    """Runs or resumes the sweep `directory / name` on the CPU. Raises `ContractError` if a job fails."""
    if not (directory / "data").exists():
        write_dataset(directory / "data")
    options = {"dataset": str(directory / "data/data.yaml"), "out": str(directory / name), "recipe": "smoke"}
    experiment = resolve(None, ["seeds=0", "resources.bank_gb=0", *assignments], **options)
    if any(experiment.methods[method].few_shot for method in select_methods(experiment)):
        experiment = experiment.apply_overrides({"shots": 1})
    with (
        patch.dict(os.environ, POPSEG_CACHE=str(directory / "cache"), POPSEG_FEATURE_CACHE=""),
        ProgressReporter(live=False) as reporter,
    ):
        run_directory = prepare.open_run_directory(experiment)
        plan, index = prepare.plan_with_data(experiment, _MACHINE, run_directory, reporter)
        run_directory.write_run(describe_run(experiment, plan, index))
        workspace = prepare.build_workspace(experiment, run_directory, index)
        execute_in_process(run_directory.find_pending_jobs(plan), plan.names, workspace, _MACHINE, report)
    if failures := list_failures(plan, run_directory):
        raise ContractError(failures[0].partition(" See ")[0])
    files = (directory / name).glob(f"*/*/{MODEL_FILE}")
    confusions = [
        open_arrays(run_directory.get_job_file(job, "scores.npz"))["confusion"] for job in plan.scores
    ]
    models = {str(file.relative_to(directory / name)): file.read_bytes() for file in files}
    return SweepOutput(plan, workspace, models, [confusion.ravel().tolist() for confusion in confusions])


def run_without_novel_labels(
    directory: Path, name: str, assignments: Sequence[str], image_names: Collection[str]
) -> SweepOutput:
    """As `run_smoke_sweep`, but the novel pixels of the images `image_names` are read as background."""
    read_labels = Split.read_labels

    def read_altered_labels(split: Split, image: int) -> np.ndarray:
        labels = read_labels(split, image)
        return labels * ~np.isin(labels, _NOVEL_IDS) if split.samples[image].name in image_names else labels

    with patch.object(Split, "read_labels", read_altered_labels):
        return run_smoke_sweep(directory, name, assignments)


def list_support_names(output: SweepOutput) -> set[str]:
    manifests = map(output.workspace.run_directory.read_manifest, output.plan.updates)
    return {name for manifest in manifests for name in manifest["support_ids"]}


def check_resuming(directory: Path, assignments: Sequence[str]) -> None:
    """An interrupted sweep resumes to the models and scores of an uninterrupted one."""
    assignments = [*assignments, "resources.checkpoint_seconds=0"]
    expected = run_smoke_sweep(directory, "uninterrupted", assignments)
    for bar in (BASE_BAR, UPDATE_BAR):

        def interrupt_at_third_step(name: str, key: str, done: int, total: int, bar: str = bar) -> None:
            if (name, done) == (bar, 3):
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            run_smoke_sweep(directory, "resumed", assignments, interrupt_at_third_step)
    actual = run_smoke_sweep(directory, "resumed", assignments)
    if (actual.models, actual.confusions) != (expected.models, expected.confusions):
        raise ContractError(
            "a second, resumed run gave other results. Draw random numbers from PyTorch's default "
            "generator, and keep state in parameters or buffers."
        )


def check_novel_labels_unread(directory: Path, assignments: Sequence[str]) -> None:
    """Novel labels outside the supports change no result."""
    expected = run_smoke_sweep(directory, "labelled", assignments)
    if not expected.plan.updates:  # A fully supervised method has no novel classes.
        return
    image_names = {sample.name for sample in expected.workspace.index.train.samples}
    actual = run_without_novel_labels(
        directory, "erased", assignments, image_names - list_support_names(expected)
    )
    if (actual.models, actual.confusions) != (expected.models, expected.confusions):
        raise ContractError("the results changed when the novel labels outside the supports were erased.")


def check_validation_unread(directory: Path, assignments: Sequence[str]) -> None:
    """Validation images and labels change no model."""
    expected = run_smoke_sweep(directory, "original", assignments)
    for kind in ("images", "masks"):
        for file in (directory / "data" / kind / "val").iterdir():
            values = np.array(Image.open(file))[::-1]
            Image.fromarray(255 - values if kind == "images" else values % 7).save(file)
    if run_smoke_sweep(directory, "altered", assignments).models != expected.models:
        raise ContractError("a model changed when the validation data was altered.")


def check_mixed_precision(directory: Path, assignments: Sequence[str]) -> None:
    """Every job runs in bf16."""
    run_smoke_sweep(directory, "bf16", [*assignments, "precision=bf16", "base.steps=2", "update.steps=2"])


CONTRACT_CHECKS: tuple[Callable[[Path, Sequence[str]], None], ...] = (
    check_resuming,
    check_novel_labels_unread,
    check_validation_unread,
    check_mixed_precision,
)
"""Each takes an empty directory, and `--set` assignments that include `methods=...`."""
