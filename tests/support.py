"""Shared test helpers: small datasets in real layouts, and functions that run a sweep."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

from orchestrator import api
from orchestrator.commands import build_application
from orchestrator.config.machine import Machine
from orchestrator.evaluation import shards
from orchestrator.evaluation.evaluate import score_shard
from orchestrator.experiment.resolve import resolve
from orchestrator.progress import ProgressReporter
from orchestrator.report import start_run
from orchestrator.report.frames import load_results
from orchestrator.runtime.device import Runtime
from orchestrator.storage.run_record import describe_run
from orchestrator.training.base import train_base
from orchestrator.training.update import open_updater
from orchestrator.workflows.prepare import build_workspace, open_run_directory, plan_with_data
from popseg_datasets.builtin import coco
from popseg_models.methods.table import METHODS

SHARED = Path(os.environ.get("POPSEG_SHARED", Path(__file__).parents[2] / "shared"))
FIXTURES = Path(__file__).parent / "fixtures"
SWEEP = [sys.executable, "-m", "orchestrator.sweep"]
SILENT_REPORTER = SimpleNamespace(print_message=lambda message: None, report_progress=lambda *counts: None)


def run_command(*arguments, verb=SWEEP):
    return subprocess.run([*verb, *map(str, arguments)], capture_output=True, text=True, timeout=600)


def run_verb(*arguments, status=0):
    result = CliRunner().invoke(build_application(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def build_set_options(*assignments):
    return [part for text in assignments for part in ("--set", text)]


def prepare_run(output_directory, *assignments):
    """Plans a smoke sweep on one fold and seed, and returns its plan and workspace."""
    defaults = ["recipe=smoke", "seeds=0"]
    chosen = [text.removeprefix("methods=") for text in assignments if text.startswith("methods=")]
    if not chosen or any(name not in METHODS or METHODS[name].few_shot for name in chosen[-1].split(",")):
        defaults += ["methods=pop", "folds=0", "shots=1"]
    experiment = resolve(None, [*defaults, *assignments], out=str(output_directory))
    directory = open_run_directory(experiment)
    plan, index = plan_with_data(experiment, Machine(1, 0, False), directory, SILENT_REPORTER)
    start_run(directory, describe_run(experiment, plan, index))
    return plan, build_workspace(experiment, directory, index)


def run_stages(
    output_directory, *assignments, device="cpu", report=lambda *progress: None, guard=nullcontext
):
    """Runs a sweep in this process, where a job's exception propagates. Ray's tests use `run_command`."""
    plan, workspace = prepare_run(output_directory, *assignments)
    runtime, pending_jobs = (
        Runtime.start(torch.device(device), 1, report),
        workspace.run_directory.find_pending_jobs(plan),
    )
    for job in pending_jobs.bases:
        train_base(job, "base", workspace, runtime)
    for _, (first, *rest) in itertools.groupby(pending_jobs.updates, lambda job: (job.base.key, job.scope)):
        with open_updater(first, workspace, runtime) as updater:
            updater.run_jobs([first, *rest], plan.names, guard)
    for one_pass in shards.plan_passes(pending_jobs.scores, len(workspace.index.val), slots=2):
        for shard in one_pass:
            score_shard(shard, workspace, runtime, guard)
        shards.merge_shards(one_pass, workspace.run_directory)
    return SimpleNamespace(plan=plan, workspace=workspace, results=load_results(workspace.run_directory))


def evaluate_on_supports(model, dataset):
    """The fixtures' supports are their validation images, which `evaluate` would refuse to score."""
    return api.evaluate(
        replace(model, metadata=model.metadata.model_copy(update={"support_digests": ()})), dataset
    )


def edit_masks(directory, change):
    for file in directory.iterdir():
        Image.fromarray(change(np.array(Image.open(file)))).save(file)


def read_model_files(output_directory):
    return {
        str(file.relative_to(output_directory)): file.read_bytes()
        for file in sorted(output_directory.glob("*/*/model.safetensors"))
    }


def write_voc(root, train=40, val=8):
    """Writes VOC's layout, with three classes in each image and a void line through it."""
    voc = root / "VOCdevkit" / "VOC2012"
    for directory in ("JPEGImages", "SegmentationClass", "SegmentationClassAug", "ImageSets/Segmentation"):
        (voc / directory).mkdir(parents=True)
    rng = np.random.default_rng(0)
    names = [f"2008_{number:06}" for number in range(train + val)]
    for number, name in enumerate(names):
        height, width = rng.integers(24, 40, 2)
        mask = np.zeros((height, width), np.uint8)
        for band in range(3):
            mask[2 + 6 * band : 7 + 6 * band, 3 : 12 + number % 9] = (number + 7 * band) % 20 + 1
        mask[:, 5] = 255
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(
            voc / f"JPEGImages/{name}.jpg"
        )
        if number < train:
            Image.fromarray(mask).save(voc / f"SegmentationClassAug/{name}.png")
        else:
            palette = Image.fromarray(mask)
            palette.putpalette(rng.integers(256, size=768).tolist())
            palette.save(voc / f"SegmentationClass/{name}.png")
    for split, members in (("trainaug", names[:train]), ("train", names[:2]), ("val", names[train:])):
        (voc / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(members) + "\n")
    return voc


def write_release_checkpoint(shared, file):
    """Writes and returns random weights under the keys of a VOC checkpoint of POP's release."""
    torch.manual_seed(0)
    state = {}
    for line in (shared / "oracles/pop-checkpoint-keys.tsv").read_text().splitlines()[1:]:
        name, shape = line.split("\t")
        values = torch.randn([int(side) for side in shape.split("x") if side])
        scale = (values[0].numel() ** -0.5 if values.ndim > 1 else 0.1) if shape else 0
        state[name] = scale * values + (values.ndim == 1 and name.endswith(("weight", "var")))
    torch.save(state, file)
    return state


def write_coco(root, year=2014):
    """Writes three images a split: with overlapping polygons, with only a crowd, and with nothing."""
    (root / "annotations").mkdir(parents=True)
    categories = [{"id": 2 * number + 1, "name": name} for number, name in enumerate(coco.CLASSES[1:])]
    annotations = [
        {
            "image_id": 0,
            "category_id": 1,
            "iscrowd": 0,
            "segmentation": [[1.9, 1.9, 6.9, 1.9, 6.9, 4.9, 1.9, 4.9]],
        },
        {
            "image_id": 0,
            "category_id": 159,
            "iscrowd": 0,
            "segmentation": [[5, 3, 8, 3, 8, 6, 5, 6], [0, 7, 1, 7, 1, 7]],
        },
        {"image_id": 0, "category_id": 3, "iscrowd": 1, "segmentation": {"size": [8, 10], "counts": [0, 80]}},
        {"image_id": 1, "category_id": 3, "iscrowd": 1, "segmentation": {"size": [8, 10], "counts": [0, 80]}},
    ]
    for split in (f"train{year}", f"val{year}"):
        (root / split).mkdir()
        images = [{"id": i, "file_name": f"COCO_{split}_{i}.jpg", "height": 8, "width": 10} for i in range(3)]
        for image in images:
            Image.new("RGB", (10, 8), "teal").save(root / split / image["file_name"])
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(document))
    return root


def run_smoke_verb(output_directory, *arguments, status=0):
    """Runs `popseg sweep --in-process` with the smoke recipe, one seed and one shot, and without figures.

    Returns its output, preceded by the reporter's messages.
    """
    defaults = ["--recipe", "smoke", "--seeds", 0, "--shots", 1, "--in-process", "--out", output_directory]
    with (
        patch("orchestrator.report.figures.draw_figures", return_value=[]),
        patch.object(ProgressReporter, "print_message") as print_message,
    ):
        output = run_verb("sweep", *defaults, *arguments, status=status)
    return "\n".join([*(call.args[0] for call in print_message.call_args_list), output])


def read_confusion(output_directory, key):
    return np.load(output_directory / "scores" / key / "scores.npz")["confusion"][-1]


def read_manifests(output_directory, kind):
    files = sorted((output_directory / kind).glob("*/manifest.json"))
    return {file.parent.name: json.loads(file.read_bytes()) for file in files}
