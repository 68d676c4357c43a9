"""experiment.yaml, the explanation of changed jobs, and what a manifest records."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from PIL import Image

from orchestrator import __version__
from orchestrator.cluster import session
from orchestrator.config.machine import Machine
from orchestrator.workflows.contract import write_dataset
from tests.support import read_manifests, read_model_files, run_command, run_smoke_verb, run_verb

REPOSITORY = Path(__file__).parents[1]


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """A finished sweep whose data, method and settings were given by relative paths."""
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data")
    shutil.copy(REPOSITORY / "examples/nearest_mean.py", "mine.py")
    Path("given.yaml").write_text("per_method: {pop: {update: {lr: 0.3, epochs: 2}}}\nresources.cpus: 1\n")
    arguments = ["given.yaml", "--dataset", "data/data.yaml", "--methods", "pop,mine.py", "--lambda", "0,1"]
    arguments += ["--set", "update.lr=2e-2", "--set", "update.steps=3", "--set", "precision=auto"]
    set_bf16_support(monkeypatch, False)
    run_smoke_verb("run", *arguments)
    return arguments


def set_bf16_support(monkeypatch, has_bf16):
    monkeypatch.setattr(session, "detect_machine", lambda *a, **k: Machine(1, 0, fast_bf16=has_bf16))


def test_experiment_file_resumes_its_directory_on_other_hardware_and_repeats_it_elsewhere(
    tmp_path, sweep, monkeypatch
):
    moved = Path("run").rename(tmp_path / "moved")
    monkeypatch.chdir(moved / "base")
    set_bf16_support(monkeypatch, True)
    content = (moved / "experiment.yaml").read_text()
    output = run_verb("sweep", moved / "experiment.yaml", "--in-process")
    assert len(read_manifests(moved, "base")) == 1
    assert len(read_manifests(moved, "updates")) == 3
    assert str(moved / "report.html") in output
    assert (moved / "experiment.yaml").read_text() == content
    assert yaml.safe_load(content)["precision"] == "fp32"
    run_smoke_verb(tmp_path / "again", moved / "experiment.yaml")
    assert read_model_files(tmp_path / "again") == read_model_files(moved)


def test_edited_experiment_file_is_run_and_kept(sweep):
    file = Path("run/experiment.yaml")
    file.write_text(edited := file.read_text().replace("update.steps: 3", "update.steps: 2  # Shorter."))
    output = run_smoke_verb("run", file)
    assert "update.steps: 3 -> 2 (pop)" in output
    assert "stays as it is" in output
    assert file.read_text() == edited


def test_plan_names_exactly_what_changed(sweep, monkeypatch):
    def list_changes(*arguments):
        output = run_smoke_verb("run", *sweep, *arguments, "--dry-run")
        return [line.strip() for line in output.partition("Changed:\n")[2].splitlines()]

    assert (
        list_changes()
        == list_changes("--seeds", "0,1", "--lambda", "0,1,2")
        == list_changes("--seeds", 5)
        == []
    )
    assert list_changes("--set", "base.lr=0.1", "--seeds", 5) == ["base.lr: 0.003 -> 0.1 (pop, mine)"]
    assert list_changes("--set", "head.hidden=8") == ["head.hidden: null -> 8 (pop, mine)"]
    set_bf16_support(monkeypatch, True)
    assert list_changes() == ['precision: "fp32" -> "bf16" (pop, mine)']
    set_bf16_support(monkeypatch, False)

    original = Path("mine.py").read_text()
    Path("mine.py").write_text(original.replace("0.9", "0.8"))
    assert list_changes() == ["the method's source code (mine)"]
    Path("mine.py").write_text(original)
    expected = []
    for split, name in (("val", "validation"), ("train", "training")):
        file = min(Path("data/images", split).iterdir())
        Image.open(file).rotate(180).save(file)
        expected.append(f"the {name} images or masks (pop, mine)")
        assert list_changes() == expected


def test_manifests_record_the_commit_and_hardware(sweep):
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=REPOSITORY, capture_output=True, text=True)
    for kind in ("base", "updates", "scores"):
        manifest = next(iter(read_manifests(Path("run"), kind).values()))
        assert (manifest["commit"] or "").removesuffix("-dirty") == head.stdout.strip()
        assert manifest["hardware"].split(" + ")[-1] in Path("/proc/cpuinfo").read_text() + platform.machine()
    assert manifest["evaluation_seconds"] > 0


def test_sweep_module_prints_the_version():
    assert run_command("--version").stdout == f"popseg {__version__}\n"
