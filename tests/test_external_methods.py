"""Methods in a user's own file or package, through the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from orchestrator import api
from tests.support import SWEEP, build_set_options, run_command, run_verb

EXAMPLE = Path(__file__).parents[1] / "examples/nearest_mean.py"
GRID = ["--recipe", "smoke", "--folds", 0, "--shots", 1, "--seeds", 0]
POPSEG = [sys.executable, "-c", "from orchestrator.commands import main; main()"]
OWN_NETWORK = """
import torch
from torch import nn
from popseg_models.methods.linear.head import LinearHead
from popseg_models.spec import Section

class Options(Section):
    length: float = 3.0

def build(spec, length):
    return LinearHead(spec.width, spec.base_classes, fixed=True, length=length, dropout=0)

def build_backbone():
    return nn.Sequential(nn.Conv2d(3, 7, 4, stride=4), nn.ReLU())
"""


@pytest.fixture
def method_file(tmp_path):
    (tmp_path / "code").mkdir()
    return Path(shutil.copy(EXAMPLE, tmp_path / "code/my_method.py"))


def replace_text(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def run_in_process(output_directory, methods, *arguments, status=0):
    options = ["--in-process", "--methods", methods, "--out", output_directory]
    return run_verb("sweep", *GRID, *options, *arguments, status=status)


def read_trials(output_directory):
    return pd.read_parquet(output_directory / "trials.parquet").set_index("method")


@pytest.mark.multiprocess
def test_file_runs_on_ray_beside_pop_and_is_reported_without_its_code(tmp_path, method_file):
    (method_file.parent / "thresholds.py").write_text("MIN_COSINE = 0.9\n")
    replace_text(method_file, "_MIN_COSINE = 0.9", "from thresholds import MIN_COSINE as _MIN_COSINE")
    convnext = build_set_options("encoder.backbone=convnext_atto", "views.size=64", "encoder.frozen=true")
    result = run_command(*GRID, *convnext, "--methods", f"pop,{method_file}", "--out", tmp_path / "ray")
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in (tmp_path / "ray/logs/ray.log").read_text() + result.stderr
    trials = read_trials(tmp_path / "ray")
    assert trials["base_key"].nunique() == 1

    run_in_process(tmp_path / "local", f"pop,{method_file}", *convnext)
    assert read_trials(tmp_path / "local")["key"].equals(trials["key"])
    assert read_trials(tmp_path / "local")["total_miou"].tolist() == pytest.approx(
        trials["total_miou"].tolist(), abs=0.1
    )

    shutil.rmtree(method_file.parent)
    assert run_command("report", tmp_path / "ray", verb=POPSEG).returncode == 0
    assert pd.read_csv(tmp_path / "ray/tables/table1.csv")["Method"].tolist() == ["POP", "my_method"]


@pytest.mark.parametrize("edited", ["my_method.py", "helpers/thresholds.py"])
def test_edit_reruns_only_the_trials_of_that_method(tmp_path, method_file, edited):
    (method_file.parent / "helpers").mkdir()
    (method_file.parent / "helpers/__init__.py").write_text("from .thresholds import OFFSET\n")
    (method_file.parent / "helpers/thresholds.py").write_text("OFFSET = 0.9\n")
    replace_text(method_file, "_MIN_COSINE = 0.9", "import helpers\n_MIN_COSINE = helpers.OFFSET + 0.9 - 0.9")
    run_in_process(tmp_path / "run", f"pop,{method_file}")
    before, manifests = read_trials(tmp_path / "run"), set(tmp_path.glob("run/*/*/manifest.json"))

    replace_text(
        method_file.parent / edited, "= 0.9" if "/" in edited else "+ 0.9", "= -5" if "/" in edited else "- 5"
    )
    run_in_process(tmp_path / "run", f"pop,{method_file}")
    after, added = read_trials(tmp_path / "run"), set(tmp_path.glob("run/*/*/manifest.json")) - manifests
    assert sorted(file.parents[1].name for file in added) == ["scores", "updates"]
    assert not any(tmp_path.glob("run/figures/*"))  # Those of the earlier code are gone.
    run_in_process(tmp_path / "run", f"pop,{method_file}")
    assert (tmp_path / "run/figures/predictions.png").exists()
    assert after.loc["pop", "key"] == before.loc["pop", "key"]
    assert (
        after.loc["my_method", "base_miou"] == 0 < before.loc["my_method", "base_miou"]
    )  # All is novel now.


def test_failure_names_the_line_and_stores_the_traceback(tmp_path, method_file):
    replace_text(method_file, "            sums, _ =", "            {}['missing']\n            sums, _ =")
    line_number = method_file.read_text().splitlines().index("            {}['missing']") + 1
    output = run_in_process(tmp_path / "run", f"pop,{method_file}", status=1)
    assert f"{method_file}, line {line_number}: KeyError: 'missing'" in output
    (failure_file,) = tmp_path.glob("run/updates/*/failure.txt")
    assert f'File "{method_file}", line {line_number}, in register\n    {{}}' in failure_file.read_text()
    assert read_trials(tmp_path / "run").index.tolist() == ["pop"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.py", "x = 1\ndef f(:\n", "a.py, line 2: SyntaxError"),
        ("a.py", "\n\nimport absent_module\n", "a.py, line 3: ModuleNotFoundError"),
        ("a.py", "x = 1\n", "defines none of adapt, build"),
        ("a.py", "METHOD = 'text'\n", "is a str, not a MethodSpec"),
        ("pop.py", "", "'pop' is built in"),
        ("absent.py", None, "cannot read"),
    ],
)
def test_invalid_file_is_refused_by_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    assert message in run_in_process(tmp_path / "run", tmp_path / name, status=2)
    assert not (tmp_path / "run").exists()


def test_breakpoint_stops_in_the_method_and_ray_is_not_imported(tmp_path, method_file):
    replace_text(method_file, "            sums, _ =", "            breakpoint()\n            sums, _ =")
    arguments = [*GRID, "--in-process", "--methods", method_file, "--out", tmp_path / "run"]
    commands = "p ('stopped', index, 'ray' in __import__('sys').modules)\n" + "continue\n" * 9
    result = subprocess.run([*SWEEP, *map(str, arguments)], input=commands, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "('stopped', 0, False)" in result.stdout


def test_entry_point_of_an_installed_package_is_a_method(tmp_path, monkeypatch):
    (tmp_path / "lab_methods").mkdir()
    (tmp_path / "lab_methods/__init__.py").touch()
    shutil.copy(EXAMPLE, tmp_path / "lab_methods/means.py")
    (tmp_path / "lab-1.0.dist-info").mkdir()
    (tmp_path / "lab-1.0.dist-info/METADATA").write_text("Name: lab\nVersion: 1.0\n")
    (tmp_path / "lab-1.0.dist-info/entry_points.txt").write_text(
        "[popseg.methods]\nlab-mean = lab_methods.means\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run_in_process(tmp_path / "run", f"lab-mean,{EXAMPLE}")
    scores = read_trials(tmp_path / "run")["total_miou"]
    assert scores["lab-mean"] == scores["nearest_mean"] > 0


def test_model_loads_only_with_the_file_that_made_it(tmp_path, method_file):
    method_file.write_text(OWN_NETWORK)
    frozen = build_set_options("encoder.frozen=true", "head.length=5")
    run_in_process(tmp_path / "run", f"pop,{method_file}", *frozen)
    run_verb("extract", tmp_path / "run", "--method", method_file, "--out", tmp_path / "model")
    architecture = json.loads((tmp_path / "model/model.json").read_text())["architecture"]
    assert architecture["head"]["length"] == 5
    model = api.Model.load(tmp_path / "model", method=method_file)
    assert model.network.backbone.channels == (7,)

    evaluate = ["evaluate", tmp_path / "model", "--dataset", "shapes"]
    refused = run_command(*evaluate, verb=POPSEG)
    assert (refused.returncode, "needs the code of the method my_method" in refused.stderr) == (2, True)
    assert run_command(*evaluate, "--method", method_file, verb=POPSEG).returncode == 0


def test_contract_passes_the_example_and_fails_an_unseeded_method(method_file):
    assert run_verb("check-method", method_file).count("passed") == 4
    replace_text(method_file, "import torch\n", "import random\nimport torch\n")
    replace_text(method_file, "dim=0)", "dim=0) + random.random()")
    assert "FAILED  An interrupted sweep" in run_verb("check-method", method_file, status=1)


def test_experiment_file_names_a_method_relative_to_itself_and_sets_its_options(tmp_path, method_file):
    replace_text(method_file, "shot_count: int)", "shot_count: int, scale: float)")
    options = "from popseg_models.spec import Section\nclass Options(Section):\n    scale: float = 1\n"
    method_file.write_text(method_file.read_text() + options)
    (method_file.parent / "experiment.yaml").write_text("methods: [my_method.py]\nmy_method: {scale: 2}\n")
    run_verb(
        "sweep", method_file.parent / "experiment.yaml", *GRID, "--in-process", "--out", tmp_path / "run"
    )
    (manifest,) = tmp_path.glob("run/updates/*/manifest.json")
    assert json.loads(manifest.read_text())["job"]["options"] == {"scale": 2}
