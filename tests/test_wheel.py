"""Tests the built wheel, installed in a separate virtual environment and run outside the repository."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import FIXTURES

pytestmark = pytest.mark.multiprocess

ROOT = Path(__file__).parents[1]
PACKAGES = {"orchestrator": ROOT, "popseg_models": ROOT / "models", "popseg_datasets": ROOT / "datasets"}


def run_checked(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Returns the wheel's path. It is built from a copy of the repository, to exclude stale artifacts."""
    build_directory = tmp_path_factory.mktemp("wheel")
    ignore_artifacts = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist", "runs")
    source_directory = shutil.copytree(ROOT, build_directory / "tree", ignore=ignore_artifacts)
    run_checked(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "-w",
        build_directory,
        source_directory,
    )
    return next(build_directory.glob("*.whl"))


def test_wheel_contains_exactly_the_package_files(wheel):
    expected = {
        str(file.relative_to(parent))
        for name, parent in PACKAGES.items()
        for file in (parent / name).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_installed_wheel_sweeps_adapts_and_predicts_outside_the_repository(wheel, tmp_path):
    python, popseg = tmp_path / "venv/bin/python", tmp_path / "venv/bin/popseg"
    run_checked(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run_checked(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # This adds the dependencies to `sys.path`, but not the editable install, whose .pth file is not read.
    (site_packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    process_options = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    for name in PACKAGES:
        assert run_checked(
            python, "-c", f"import {name}; print({name}.__file__)", **process_options
        ).startswith(str(site_packages))

    grid = ["--recipe", "smoke", "--methods", "pop", "--folds", 0, "--shots", 1, "--seeds", 0]
    assert "Table 1" in run_checked(
        python, "-m", "orchestrator.sweep", *grid, "--out", "run", **process_options
    )
    assert "<table" in (tmp_path / "run/report.html").read_text()
    supports = ["--support", FIXTURES / "data/supports.yaml", "--set", "update.steps=5"]
    run_checked(popseg, "adapt", FIXTURES / "format-1/model", *supports, "--out", "model", **process_options)
    run_checked(
        popseg,
        "predict",
        "model",
        FIXTURES / "data/images/val",
        "--overlays",
        "--out",
        "masks",
        **process_options,
    )
    assert len(list((tmp_path / "masks").iterdir())) == 2 * len(
        list((FIXTURES / "data/images/val").iterdir())
    )
