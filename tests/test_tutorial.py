"""Runs docs/tutorial.md as it is written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.support import read_manifests

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


@pytest.mark.multiprocess
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler"
)
def test_tutorial_goes_from_a_method_file_to_a_pdf(tmp_path):
    for name, content in re.findall(r"Save this as `(.+?)`.*?```\w+\n(.*?)```", PAGE, re.S):
        (tmp_path / name).write_text(content)
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["OMP_WAIT_POLICY"] = "PASSIVE"  # Spinning threads are very slow beside other tests.
    result = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stdout + result.stderr

    mine, pop = (tmp_path / "runs" / name for name in ("mine", "pop"))
    assert (
        len({manifest["sha256"] for run in (mine, pop) for manifest in read_manifests(run, "base").values()})
        == 1
    )
    assert yaml.safe_load((mine / "experiment.yaml").read_text())["search.trials"] == 4
    comparison = pd.read_parquet(tmp_path / "comparison/comparison.parquet")
    assert comparison["method"].tolist() == ["pop", "pop", "pop", "class_means"]
    assert comparison["is_baseline"].tolist() == [False, True, False, False]
    assert "base_model" not in comparison
    mine_novel = pd.read_parquet(mine / "trials.parquet")["novel_miou"].mean()
    pop_novel = pd.read_parquet(pop / "trials.parquet").query("`update.lr` == 0.01")["novel_miou"].mean()
    assert min(mine_novel, pop_novel) > 10

    assert not re.search("Overfull|undefined|too large", (tmp_path / "paper.log").read_text(errors="replace"))
    text = subprocess.run(
        ["pdftotext", "paper.pdf", "-"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    for value in (mine_novel, pop_novel, abs(mine_novel - pop_novel)):
        assert f"{value:.2f}" in text
    assert "Table 1 compares" in text
    assert text.count("Table 1:") == 1
