"""Tests that jobs use the inputs that were fingerprinted, and that failures are isolated per method."""

import contextlib
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import api
from orchestrator.config.weights import find_timm_repository
from orchestrator.errors import InputError
from orchestrator.execution.failures import record_failures
from orchestrator.report import write_report
from orchestrator.runtime.workspace import BASE_BAR
from orchestrator.storage.run_directory import RunDirectory
from popseg_models.encoders.backbones import build_backbone
from tests.support import FIXTURES, edit_masks, prepare_run, run_stages, run_verb


@pytest.fixture
def dataset(tmp_path):
    return shutil.copytree(FIXTURES / "data", tmp_path / "data") / "data.yaml"


def test_weights_replaced_during_a_sweep_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    weights = tmp_path / "last.safetensors"

    def write_weights(seed):
        torch.manual_seed(seed)
        save_file(build_backbone("tiny", None).network.state_dict(), weights)

    def replace_weights(bar, part, completed, total):
        if (bar, completed) == (BASE_BAR, total):
            write_weights(1)

    write_weights(0)
    settings = [f"encoder.weights={weights}", "base.views=2", "base.steps=2"]
    with pytest.raises(InputError, match="has changed since the sweep was planned"):
        run_stages(tmp_path / "run", *settings, "encoder.frozen=true", report=replace_weights)
    assert len(list(tmp_path.glob("cache/banks/*/views/*"))) == 8  # Only the views of the two base steps.
    write_weights(0)  # After base training, a trained backbone is loaded from the job's model file.
    assert len(run_stages(tmp_path / "run", *settings, report=replace_weights).results.trials) == 1


def test_extract_validates_against_the_run_record(tmp_path, dataset):
    run = run_stages(tmp_path / "run", f"dataset={dataset}", "update.min_area=1")
    dataset.write_text(dataset.read_text().replace("red, green", "green, red"))
    expected = {0: "background", 1: "red", 2: "green", 3: "blue"}
    assert api.extract(tmp_path / "run", replay=0).classes == expected

    record = json.loads((record_file := tmp_path / "run/run.json").read_text())
    del record["dataset"]["mask_values"]  # Run records of the first release lack this key.
    record_file.write_text(json.dumps(record))
    with pytest.raises(InputError, match="have changed since the sweep, which had background, red, green"):
        api.extract(tmp_path / "run", replay=0)

    shutil.copy(FIXTURES / "data/data.yaml", dataset)
    edit_masks(dataset.parent / "masks/train", lambda mask: mask[::-1])
    with pytest.raises(InputError, match="training images or their labels have changed"):
        api.extract(tmp_path / "run")

    manifest = json.loads(
        (file := run.workspace.run_directory.get_job_file(run.plan.updates[0], "manifest.json")).read_text()
    )
    file.write_text(json.dumps(manifest | {"base_sha256": "0"}))
    with pytest.raises(InputError, match="trained again"):
        api.extract(tmp_path / "run", replay=0)


def test_base_model_with_mismatched_digest_is_rejected(tmp_path):
    first, second = (run_stages(tmp_path / name, f"base.seed={seed}") for seed, name in enumerate("ab"))
    shutil.copy(
        *(
            run.workspace.run_directory.get_job_file(run.plan.bases[0], "model.safetensors")
            for run in (first, second)
        )
    )
    with pytest.raises(InputError, match="is damaged"):
        run_stages(tmp_path / "b", "base.seed=1", "seeds=1")


def test_update_key_changes_when_a_support_id_refers_to_another_image(tmp_path, dataset):
    names = sorted(file.name for file in (dataset.parent / "images/train").iterdir())
    edit_masks(dataset.parent / "masks/train", lambda mask: mask + 3 * (mask == 0).astype(mask.dtype))
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/fold0_1shot_seed0.txt").write_text("train/n101\n")

    def plan_after_renaming(old_names, first_index):
        new_names = [f"n{index}.png" for index in range(first_index, first_index + len(names))]
        for kind in ("images", "masks"):
            for old, new in zip(old_names, new_names, strict=True):
                (dataset.parent / kind / "train" / old).rename(dataset.parent / kind / "train" / new)
        return prepare_run(
            tmp_path / "run", f"dataset={dataset}", f"data.support_lists={tmp_path / 'lists'}"
        )[0], new_names

    before, names = plan_after_renaming(names, 101)
    after, _ = plan_after_renaming(names, 100)
    assert before.bases[0].key == after.bases[0].key
    assert before.updates[0].key != after.updates[0].key


@pytest.mark.parametrize("is_read", [True, False])
def test_unsaved_head_state_is_rejected_if_predictions_read_it(tmp_path, monkeypatch, is_read):
    from popseg_models.methods.panet.head import PaNetHead

    register, forward = PaNetHead.register, PaNetHead.forward

    def register_into_attribute(head, supports):
        register(head, supports)
        head.offset = torch.ones(1)

    monkeypatch.setattr(PaNetHead, "offset", 0, raising=False)
    monkeypatch.setattr(PaNetHead, "register", register_into_attribute)
    monkeypatch.setattr(PaNetHead, "forward", lambda head, x: forward(head, x) + head.offset * is_read)
    expect_error = pytest.raises(InputError, match="changed offset of PaNetHead, which is not stored")
    with expect_error if is_read else contextlib.nullcontext():
        assert len(run_stages(tmp_path, "methods=panet").results.trials) == 1


def raise_error(head, encoded):
    raise ValueError("a bug")


def return_nan(head, encoded):
    return head.base.compute_logits(encoded) * torch.nan


@pytest.mark.parametrize(("compute_logits", "reason"), [(raise_error, "a bug"), (return_nan, "not finite")])
def test_evaluation_failure_does_not_affect_other_methods(tmp_path, monkeypatch, compute_logits, reason):
    from popseg_models.methods.pop_mine.head import PopMineHead

    expected = run_stages(tmp_path / "alone", "methods=pop,pop-rl").results.trials
    monkeypatch.setattr(PopMineHead, "compute_logits", compute_logits)
    run_directory = RunDirectory(tmp_path / "run")
    settings = ["methods=pop,pop-mine,pop-rl", "mine.images=8"]
    run = run_stages(run_directory.path, *settings, guard=lambda job: record_failures([job], run_directory))
    assert run.results.trials[["key", "total_miou"]].equals(expected[["key", "total_miou"]])
    failures = {trial.method: run_directory.read_failure(trial.score) for trial in run.plan.trials}
    assert reason in failures.pop("pop-mine")
    assert set(failures.values()) == {None}


def test_every_table_format_lists_changed_settings(tmp_path, dataset):
    renamed_dataset = dataset.rename(dataset.with_name("coco.yaml"))
    run = run_stages(tmp_path / "run", f"dataset={renamed_dataset}", "update.min_area=1")
    assert write_report(run.workspace.run_directory).startswith("Table 1")
    for suffix in ("md", "csv", "tex"):
        assert (
            "Changed from the smoke recipe: update.min"
            in (tmp_path / f"run/tables/table1.{suffix}").read_text()
        )
    assert not list(tmp_path.glob("run/tables/published.*"))


def test_backbone_names_resolve_to_timm_repositories():
    assert find_timm_repository("resnet50") == "timm/resnet50.a1_in1k"
    assert find_timm_repository("resnet50.tv_in1k") == "timm/resnet50.tv_in1k"
    for name in ("nonsense", "resnet50.nonsense"):
        assert "is not tiny" in run_verb("sweep", "--dry-run", "--set", f"encoder.backbone={name}", status=2)
