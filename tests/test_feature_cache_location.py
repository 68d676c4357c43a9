"""The setting `resources.feature_cache` and the variable POPSEG_FEATURE_CACHE."""

from pathlib import Path

import pytest

from orchestrator.config.directories import get_feature_cache_budget_gb, get_feature_cache_directory
from orchestrator.config.settings import ResourceSettings
from orchestrator.errors import InputError
from orchestrator.experiment.resolve import resolve
from orchestrator.runtime.node import localize_workspace
from tests.support import SILENT_REPORTER, prepare_run, run_stages, write_voc

FROZEN_SETTINGS = "encoder.frozen=true", "base.views=1", "base.steps=2", "data.val_images=2"


@pytest.mark.parametrize(
    ("setting", "variable", "expected"),
    [
        (None, "", "/cache/banks"),
        (None, "$SCRATCH/a", "/scratch/a/popseg-features"),
        ("/nvme", "/other", "/nvme/popseg-features"),
        ("~/a", "", "/home/user/a/popseg-features"),
        ("${SCRATCH}_1", "", "/scratch_1/popseg-features"),
        ("$EMPTY/a", "", "$EMPTY/a/popseg-features"),
    ],
)
def test_setting_overrides_the_variable_and_both_are_expanded(monkeypatch, setting, variable, expected):
    environment = {"POPSEG_CACHE": "/cache", "HOME": "/home/user", "SCRATCH": "/scratch", "EMPTY": ""}
    for name, value in (environment | {"POPSEG_FEATURE_CACHE": variable}).items():
        monkeypatch.setenv(name, value)
    assert get_feature_cache_directory(ResourceSettings(feature_cache=setting)) == Path(expected)


def test_relative_setting_is_refused():
    with pytest.raises(InputError, match=r"resources\.feature_cache to 'features'.*must be absolute"):
        resolve(None, ["resources.feature_cache=features"])


def test_each_node_expands_and_checks_its_own_variables(tmp_path, monkeypatch):
    monkeypatch.delenv("NODE_DISK", raising=False)
    data_root = write_voc(tmp_path / "data")
    settings = "dataset=voc", f"data_root={data_root}", "resources.feature_cache=$NODE_DISK/a"
    with pytest.raises(InputError, match="NODE_DISK is not set on this node"):
        prepare_run(tmp_path / "run", *settings)
    _, workspace = prepare_run(tmp_path / "run", *settings, "address=127.0.0.1:1")  # Does not connect.
    with pytest.raises(InputError, match="NODE_DISK is not set on this node"):
        localize_workspace(workspace, SILENT_REPORTER.report_progress)
    monkeypatch.setenv("NODE_DISK", str(data_root))
    with pytest.raises(InputError, match="inside the data root"):
        localize_workspace(workspace, SILENT_REPORTER.report_progress)
    monkeypatch.setenv("NODE_DISK", str(tmp_path / "node"))
    local_workspace = localize_workspace(workspace, SILENT_REPORTER.report_progress)
    assert local_workspace.cache_directory == tmp_path / "node/a/popseg-features"


def test_location_that_links_into_the_data_root_is_refused(tmp_path, monkeypatch):
    data_root = write_voc(tmp_path / "data")
    (tmp_path / "link").symlink_to(data_root)
    monkeypatch.setenv("POPSEG_FEATURE_CACHE", str(tmp_path / "link"))
    with pytest.raises(InputError, match=r"inside the data root .* Change POPSEG_FEATURE_CACHE"):
        prepare_run(tmp_path / "run", "dataset=voc", f"data_root={data_root}")


def test_eviction_keeps_user_files_that_resemble_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    scratch = tmp_path / "scratch"
    (scratch / "project/views").mkdir(parents=True)
    user_files = [scratch / "notes.txt", scratch / "project/in-use", scratch / "project/views/a.safetensors"]
    for file in user_files:
        file.write_text("user data")
    settings = (
        "dataset=voc",
        f"data_root={write_voc(tmp_path / 'data')}",
        f"resources.feature_cache={scratch}",
    )

    run_stages(tmp_path / "run", *settings, *FROZEN_SETTINGS)
    (first_views,) = scratch.glob("popseg-features/*/views")
    size_gb = sum(file.stat().st_size for file in first_views.iterdir()) / 1e9
    run_stages(
        tmp_path / "run", *settings, *FROZEN_SETTINGS, "views.size=24", f"resources.bank_gb={size_gb:f}"
    )

    assert not first_views.exists()
    assert list(scratch.glob("popseg-features/*/views/*"))
    assert [file.read_text() for file in user_files] == ["user data"] * 3
    assert not (tmp_path / "cache/banks").exists()


def test_budget_comes_from_the_node_unless_the_user_set_it(monkeypatch):
    monkeypatch.setenv("POPSEG_FEATURE_CACHE_GB", "520")
    assert get_feature_cache_budget_gb(resolve().settings.resources) == 520
    assert get_feature_cache_budget_gb(resolve(None, ["resources.bank_gb=64"]).settings.resources) == 64
    monkeypatch.setenv("POPSEG_FEATURE_CACHE_GB", "520G")
    with pytest.raises(InputError, match="POPSEG_FEATURE_CACHE_GB is '520G'"):
        get_feature_cache_budget_gb(ResourceSettings())
