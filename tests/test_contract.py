"""The contract of every built-in method, through the checks that `popseg check-method` runs."""

import numpy as np
import pytest

from orchestrator.runtime import networks
from orchestrator.runtime.workspace import BASE_BAR, UPDATE_BAR
from orchestrator.workflows import contract
from popseg_models.methods.table import METHODS
from tests.support import run_stages

ALL_METHODS = f"methods={','.join(METHODS)}"
FEW_SHOT_METHODS = f"methods={','.join(name for name, method in METHODS.items() if method.few_shot)}"
FROZEN = ["encoder.frozen=true", "base.views=2"] + ["meta.views=2"] * ("bam" in METHODS)


@pytest.mark.parametrize("method", METHODS)
def test_method_trains_its_parameters_and_resumes_to_the_same_result(tmp_path, method):
    settings = [f"methods={method}", "head.dropout=0.2"]
    contract.check_resuming(tmp_path, settings)
    assert not list(tmp_path.rglob("checkpoint.pt"))

    output = contract.run_smoke_sweep(tmp_path, "uninterrupted", settings)
    for job in output.plan.bases:
        initial = networks.build_base_model(job, output.workspace.backbone)
        trained = networks.load_base_model(job, output.workspace, "cpu").state_dict()
        is_changed = {
            name: (value != trained[name]).any()
            for name, value in initial.named_parameters()
            if value.requires_grad
        }
        assert np.mean(list(is_changed.values())) > 0.7, is_changed


@pytest.mark.parametrize("bar", [BASE_BAR, UPDATE_BAR])
def test_resumed_job_starts_at_its_checkpoint(tmp_path, bar):
    def interrupt_at_third_step(name, key, done, total):
        if (name, done) == (bar, 3):
            raise KeyboardInterrupt

    settings, steps = ["methods=pop", "resources.checkpoint_seconds=0"], []
    with pytest.raises(KeyboardInterrupt):
        contract.run_smoke_sweep(tmp_path, "run", settings, interrupt_at_third_step)
    contract.run_smoke_sweep(tmp_path, "run", settings, lambda name, key, done, total: steps.append(done))
    assert steps[0] == 3


@pytest.mark.parametrize("encoder", [[], FROZEN], ids=["trained", "frozen"])
def test_no_method_reads_a_novel_label_outside_its_supports(tmp_path, encoder):
    settings = [FEW_SHOT_METHODS, "update.steps=16", *encoder]
    contract.check_novel_labels_unread(tmp_path, settings)

    if not encoder:  # The supports' labels must change the updates, which shows that erasing takes effect.
        labelled = contract.run_smoke_sweep(tmp_path, "labelled", settings)
        supports = contract.list_support_names(labelled)
        assert len(supports) == 2
        storing_methods = METHODS.keys() & {"pop", "pop-mine", "ft", "capl", "panet", "bcm"}
        settings += [f"methods={','.join(storing_methods)}"]
        erased = contract.run_without_novel_labels(tmp_path, "supports", settings, supports)
        for name, content in erased.models.items():
            assert (content == labelled.models[name]) == name.startswith("base")


def test_validation_data_changes_no_model(tmp_path):
    original = contract.run_smoke_sweep(tmp_path, "original", [ALL_METHODS])
    contract.check_validation_unread(tmp_path, [ALL_METHODS])
    assert len(original.models) > len(METHODS)
    assert contract.run_smoke_sweep(tmp_path, "altered", [ALL_METHODS]).confusions != original.confusions


def test_every_method_trains_a_distinct_model(tmp_path):
    learning = ["base.steps=40", "base.lr=0.01", "base.orthogonality=1", "update.optimizer=adamw"]
    run = run_stages(tmp_path, ALL_METHODS, "update.steps=40", "update.lr=0.05", *learning)

    def read_model(job):
        return job and run.workspace.run_directory.get_job_file(job, networks.MODEL_FILE).read_bytes()

    models = {(read_model(trial.score.base), read_model(trial.score.update)) for trial in run.plan.trials}
    assert len(models) == len(METHODS)


def test_every_method_runs_in_mixed_precision(tmp_path):
    contract.check_mixed_precision(tmp_path, [ALL_METHODS])
    assert len(list(tmp_path.glob("bf16/scores/*/scores.npz"))) > len(METHODS)
