"""`--dry-run --plan-for`, and the estimator against the timings of an H100."""

import re
import subprocess
import sys

import pytest

from orchestrator.config.machine import Machine
from orchestrator.config.settings import ResourceSettings
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import resolve
from orchestrator.planning import memory, rates
from orchestrator.planning.estimate import CostAccumulator
from orchestrator.progress import ProgressReporter
from orchestrator.workflows import sweep
from tests.test_plan import plan_sweep


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("POPSEG_FEATURE_CACHE", str(tmp_path / "nvme"))


@pytest.fixture
def preview_sweep(tmp_path):
    def run_preview(plan_for, *assignments):
        experiment = resolve(None, ["dataset=voc", f"out={tmp_path / 'run'}", *assignments])
        with ProgressReporter(live=False) as reporter:
            return sweep.preview_sweep(experiment, reporter, plan_for=plan_for).text

    return run_preview


def parse_gpu_hours(text):
    """Returns the base, update, evaluation and total hours of each row."""
    rows = re.findall(r"^  (\S+)((?: +[\d,.]+){4})$", text, re.MULTILINE)
    return {name: [float(value.replace(",", "")) for value in values.split()] for name, values in rows}


def create_accumulator(execution="auto"):
    return CostAccumulator(
        Machine(16, 1, True), 10_000, 1000, resources=ResourceSettings(execution=execution)
    )


@pytest.mark.parametrize(("execution", "expected_ms"), [("auto", 22.9), ("graph", 34.6), ("eager", 38.7)])
def test_a_base_step_takes_the_measured_time(execution, expected_ms):
    accumulator = create_accumulator(execution)
    accumulator.add_base(plan_sweep("methods=pop", "base.steps=1000000").bases[0])
    assert accumulator.seconds["base training"] / 1000 == pytest.approx(expected_ms, rel=0.01)


@pytest.mark.parametrize(
    ("dataset", "execution", "trial_count", "expected_ms"),
    [
        ("voc", "eager", 1, 10.8),
        ("voc", "graph", 1, 0.83),
        ("voc", "compiled", 1, 0.43),
        ("voc", "compiled", 4, 0.26),
        ("voc", "compiled", 8, 0.21),
        ("coco", "eager", 1, 10.5),
        ("coco", "graph", 1, 1.50),
        ("coco", "compiled", 1, 1.15),
        ("coco", "compiled", 8, 0.87),
    ],
)
def test_an_update_step_takes_the_measured_time(dataset, execution, trial_count, expected_ms):
    accumulator = create_accumulator(execution)
    plan = plan_sweep(f"dataset={dataset}", "methods=pop", "update.steps=1000")
    accumulator.add_update(plan.updates[0], trial_count)
    assert accumulator.seconds["novel updates"] == pytest.approx(expected_ms, rel=0.08)


def test_evaluating_an_image_takes_the_measured_time():
    plan, accumulator = plan_sweep("methods=pop", "folds=0"), create_accumulator()
    accumulator.add_encoder_pass(plan.bases[0])
    assert accumulator.seconds["evaluation"] == pytest.approx(1.30, rel=0.01)
    for job in plan.scores:
        if job.update:
            accumulator.add_score(job)
    assert accumulator.seconds["evaluation"] == pytest.approx(1.30 + 1.27, rel=0.01)


def test_planning_constants_equal_those_of_training():
    from orchestrator.training import cuda_graph, view_store

    assert rates.MIN_COMPILED_STEPS == cuda_graph.MIN_COMPILED_STEPS
    assert memory.RESIDENT_VIEW_FRACTION == view_store._FREE_MEMORY_FRACTION


def test_a_projection_reports_hours_memory_and_disk(preview_sweep, tmp_path):
    text = preview_sweep("8xh100", "methods=pop", "resources.gpus=0")
    expected_base_hours = 4 * (50 * 10_582 / 8 * 0.0229 + 73 + 25) / 3600
    assert parse_gpu_hours(text)["pop"][0] == pytest.approx(expected_base_hours, abs=0.01)
    for expected in (
        "precision: bf16",
        "Projection for 8xH100",
        "measured on one H100",
        "Projected wall time",
        "the largest update's views 18 GB",
        "Projected host memory",
        f"GB of features in {tmp_path / 'nvme'}",
    ):
        assert expected in text
    assert "specifications" not in text
    assert "Warning" not in text


def test_a_shared_base_model_is_divided_equally(preview_sweep):
    alone = parse_gpu_hours(preview_sweep("8xH100", "methods=pop"))
    shared = parse_gpu_hours(preview_sweep("8xH100", "methods=pop,pop-mine"))
    assert shared["pop"][0] == shared["pop-mine"][0] == pytest.approx(alone["pop"][0] / 2, abs=0.01)
    assert shared["Total"][0] == alone["Total"][0]


def test_other_models_are_slower_and_marked_as_scaled(preview_sweep):
    texts = [preview_sweep(target, "methods=pop") for target in ("3XH100", "3xa100", "3xA10g")]
    h100_hours, a100_hours, a10g_hours = (parse_gpu_hours(text)["Total"][0] for text in texts)
    assert (
        1.6 * h100_hours < a100_hours < 3.2 * h100_hours < 5.5 * h100_hours < a10g_hours < 14.2 * h100_hours
    )
    assert "No A100 was measured: by its specifications" in texts[1]
    assert ["read from disk" in text for text in texts] == [False, False, True]


def test_a_batch_that_exceeds_gpu_memory_is_reported(preview_sweep):
    assert "may run out of GPU memory" in preview_sweep("1xA10G", "methods=pop", "base.batch_size=32")


def test_a_plain_dry_run_on_gpus_takes_the_h100_rates(preview_sweep, monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.session.detect_machine", lambda resources: Machine(32, 2, True))
    text = preview_sweep(None, "methods=pop")
    assert "taken to be H100s" in text
    assert parse_gpu_hours(text) == parse_gpu_hours(preview_sweep("2xH100", "methods=pop"))


@pytest.mark.parametrize("text", ["", "H100", "8", "0xH100", "-1xH100", "1.5xA100", "8xV100", "9999999xH100"])
def test_an_invalid_target_is_refused_with_the_choices(preview_sweep, text):
    with pytest.raises(InputError, match=r"--plan-for is .* H100, A100, A10G"):
        preview_sweep(text)


def test_more_workers_than_planned_gpus_are_refused(preview_sweep):
    with pytest.raises(InputError, match=r"resources\.workers is 4"):
        preview_sweep("2xH100", "resources.workers=4")


def test_a_projection_imports_neither_pytorch_nor_ray(tmp_path):
    script = """
import sys
sys.modules.update(torch=None, ray=None)  # Importing either now raises ImportError.
from orchestrator.experiment.resolve import resolve
from orchestrator.progress import ProgressReporter
from orchestrator.workflows.sweep import preview_sweep
experiment = resolve(None, ["dataset=coco", "encoder.backbone=resnet101", "address=auto", sys.argv[1]])
print(preview_sweep(experiment, ProgressReporter(live=False), plan_for="16xA100").text)
"""
    command = [sys.executable, "-c", script, f"out={tmp_path / 'run'}"]
    assert "Projection for 16xA100" in subprocess.check_output(command, text=True)
