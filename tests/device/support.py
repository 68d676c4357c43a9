import os

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support import run_stages

IS_SIMULATED = "POPSEG_SIMULATED_CUDA" in os.environ
FROZEN_SETTINGS = ["encoder.frozen=true", "base.views=2", "meta.views=2"]
# Enough steps to replay a graph, with dropout, and a label stride at which some offsets exceed the canvas.
GRAPH_SETTINGS = [
    "base.steps=6",
    "meta.steps=6",
    "update.steps=6",
    "head.dropout=0.2",
    "update.label_stride=3",
]
GRAPH_SETTINGS += ["data.val_images=3", "mine.images=8"]


def run_on_gpu(output_directory, *settings, **options):
    return run_stages(output_directory, *GRAPH_SETTINGS, *settings, device="cuda:0", **options)


def list_trained_jobs(run):
    return [job for job in [*run.plan.bases, *run.plan.updates] if job.training]


def read_manifests(run, field):
    return [run.workspace.run_directory.read_manifest(job)[field] for job in list_trained_jobs(run)]


def read_losses(run):
    return [point["loss"] for curve in read_manifests(run, "curve") for point in curve]


def read_weights(run, job):
    return load_file(run.workspace.run_directory.get_job_file(job, "model.safetensors"))


def read_confusions(run):
    return np.concatenate([run.results.read_arrays(key)["confusion"] for key in run.results.trials["key"]])


def assert_same_training(actual, expected):
    """Asserts that the runs `actual` and `expected` have equal losses and, if simulated, equal weights.

    A real GPU needs a tolerance: some gradient reductions are nondeterministic, and AdamW amplifies that.
    """
    np.testing.assert_allclose(read_losses(actual), read_losses(expected), rtol=0 if IS_SIMULATED else 2e-3)
    if IS_SIMULATED:
        for job in list_trained_jobs(expected):
            torch.testing.assert_close(read_weights(actual, job), read_weights(expected, job), rtol=0, atol=0)
