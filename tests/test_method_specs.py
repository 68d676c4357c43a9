"""A method's spec decides which settings it has, and which of them are in its keys."""

import subprocess
import sys

import pytest
import yaml

from orchestrator.config.machine import Machine
from orchestrator.experiment.resolve import resolve
from orchestrator.workflows.prepare import plan_without_data
from tests.support import build_set_options, run_verb


def compute_trial_key(method, *assignments):
    experiment = resolve(None, ["folds=0", "shots=1", "seeds=0", *assignments], methods=method)
    return plan_without_data(experiment, Machine(1, 0, False)).trials[0].score.key


@pytest.mark.parametrize(
    "assignment, reader, other",
    [
        ("head.auxiliary=0.4", "capl", "pop"),
        ("head.hidden=7", "pop", "panet"),
        ("base.orthogonality=3", "pop", "capl"),
        ("base.episode_area=9", "panet", "ft"),
        ("update.relabel=false", "pop", "ft"),
        ("update.lr=0.5", "ft", "pop-mine"),
        ("update.pool_images=5", "pop", "pop-adapt"),
        ("meta.width=5", "bam", "diam"),
        ("mine.refits=1", "pop-mine", "pop"),
    ],
)
def test_setting_changes_only_its_readers_key_and_is_refused_without_one(assignment, reader, other):
    assert compute_trial_key(reader, assignment) != compute_trial_key(reader)
    assert compute_trial_key(other, assignment) == compute_trial_key(other)
    dry_run = ["sweep", "--dry-run", *build_set_options(assignment), "--methods"]
    refusal = run_verb(*dry_run, other, status=2)
    assert f"None of {other} reads the setting {assignment.partition('=')[0]}" in refusal
    run_verb(*dry_run, f"{other},{reader}")


def test_settings_that_dry_run_prints_plan_the_same_trials(tmp_path):
    options = ["--recipe", "lite", "--methods", "pop,ft,bam,diam,panet", "--set", "diam.steps=3"]
    options += ["--out", tmp_path / "run"]
    printed = run_verb("sweep", "--dry-run", *options).partition("Data:")[0]
    assert yaml.safe_load(printed)["per_method"]["diam"]["diam.steps"] == 3
    (tmp_path / "experiment.yaml").write_text(printed)
    assert run_verb("sweep", "--dry-run", tmp_path / "experiment.yaml").partition("Data:")[0] == printed


def test_planning_every_built_in_method_imports_no_pytorch():
    program = """
import sys
from orchestrator.config.machine import Machine
from orchestrator.experiment.resolve import resolve
from orchestrator.workflows.prepare import plan_without_data
from popseg_models.methods.table import METHODS
plan = plan_without_data(resolve(methods=list(METHODS)), Machine(1, 0, False))
assert plan.method_names == list(METHODS) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
