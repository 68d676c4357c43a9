"""Each method's loss curves and scores at smoke size, which a refactoring must reproduce.

After an intended change of results, raise the job's version and run `python -m tests.test_pinned_results`.
"""

import json
import os
import tempfile
from unittest.mock import patch

import numpy as np
import pytest
import torch

from popseg_models.head import draw_orthonormal_rows
from popseg_models.methods.table import METHODS
from tests.support import FIXTURES, run_stages

PINNED_FILE = FIXTURES / "pinned-results.json"
COMMON_SETTINGS = [
    f"methods={','.join(METHODS)}",
    "shots=2",
    "data.val_images=6",
    "base.steps=30",
    "base.lr=0.01",
    "base.orthogonality=1",
    "update.optimizer=adamw",
    "update.steps=12",
    "update.lr=0.02",
]
# Adam amplifies the rounding errors of CANet's near-zero gradients.
COMMON_SETTINGS += ["per_method.canet.base.optimizer=sgd"] * ("canet" in METHODS)
ENCODER_SETTINGS = {"trained": [], "frozen": ["encoder.frozen=true", "base.views=2"]}


def draw_perturbed_rows(count, width):
    """At exactly orthogonal prototypes, rounding decides the sign of the gradient of POP's |cos|."""
    rows = draw_orthonormal_rows(count, width)
    return rows + 0.02 * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))


def measure_results(output_directory, encoder):
    with patch("popseg_models.methods.pop.head.draw_orthonormal_rows", draw_perturbed_rows):
        run = run_stages(output_directory, *COMMON_SETTINGS, *ENCODER_SETTINGS[encoder])
    results = {}
    for trial, row in zip(run.plan.trials, run.results.trials.itertuples(), strict=True):
        jobs = [*trial.score.base.lineage, *filter(None, [trial.score.update])]
        curves = [run.workspace.run_directory.read_manifest(job)["curve"] for job in jobs]
        results[trial.method] = {
            "losses": [float(f"{point['loss']:.6g}") for curve in curves for point in curve],
            "total_miou": round(row.total_miou, 4),
            "predicted_pixels": run.results.read_arrays(row.key)["confusion"][-1].sum(0).tolist(),
        }
    return results


@pytest.fixture(scope="module", params=ENCODER_SETTINGS)
def measured_and_pinned(request, tmp_path_factory):
    measured = measure_results(tmp_path_factory.mktemp("run"), request.param)
    return measured, json.loads(PINNED_FILE.read_text())[request.param]


@pytest.mark.parametrize("method", METHODS)
def test_method_reproduces_its_pinned_results(measured_and_pinned, method):
    """The tolerances allow for rounding on another CPU."""
    actual, expected = (results[method] for results in measured_and_pinned)
    assert actual["losses"] == pytest.approx(expected["losses"], rel=2e-3)
    assert actual["total_miou"] == pytest.approx(expected["total_miou"], abs=0.3)
    difference = np.abs(np.subtract(actual["predicted_pixels"], expected["predicted_pixels"])).sum()
    assert difference <= 0.01 * sum(expected["predicted_pixels"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["POPSEG_CACHE"] = f"{directory}/cache"
        pinned = {name: measure_results(f"{directory}/{name}", name) for name in ENCODER_SETTINGS}
    PINNED_FILE.write_text(json.dumps(pinned).replace("}, ", "},\n") + "\n")
