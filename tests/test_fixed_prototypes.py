"""Tests frozen orthogonal prototypes and the class-mean regulariser."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from safetensors.torch import load_file

from orchestrator.runtime import networks
from popseg_models.head import draw_orthonormal_rows
from popseg_models.ops.distributed import BatchDropout
from popseg_models.ops.losses import (
    ContrastParameters,
    Objective,
    compute_class_mean_contrast,
    compute_cross_entropy,
)
from popseg_models.ops.upsampling import Grid
from tests.support import run_stages


def test_orthonormal_rows_match_gram_schmidt():
    torch.manual_seed(0)
    rows = []
    for vector in torch.randn(9, 5, dtype=torch.float64).T:
        vector = vector - sum((vector @ row) * row for row in rows)
        rows.append(vector / vector.norm())
    torch.manual_seed(0)
    torch.testing.assert_close(draw_orthonormal_rows(5, 9), torch.stack(rows).float())


def test_training_leaves_fixed_prototypes_orthogonal_and_unchanged(tmp_path):
    run = run_stages(tmp_path, "methods=op,op-rt,linear", "base.weight_decay=0.5")
    for trial in run.plan.trials:
        job = trial.score.base
        before = networks.build_base_model(job, run.workspace.backbone).state_dict()
        after = load_file(run.workspace.run_directory.get_job_file(job, networks.MODEL_FILE))
        assert not torch.equal(after["decoder.projection.weight"], before["decoder.projection.weight"])
        assert torch.equal(after["head.weight"], before["head.weight"]) == (trial.method != "linear")
        if trial.method != "linear":
            torch.testing.assert_close(after["head.weight"] @ after["head.weight"].T, 4 * torch.eye(13))
            assert not after["head.bias"].any()


def test_pop_fixed_uses_one_orthonormal_set_for_both_phases(tmp_path):
    run = run_stages(tmp_path, "methods=pop-fixed", "seeds=0,1")
    (job,) = run.plan.bases
    initial_head = networks.build_base_model(job, run.workspace.backbone).head
    orthonormal_set = torch.cat([initial_head.phases[0].prototypes, initial_head.unused[:3]])
    torch.testing.assert_close(orthonormal_set @ orthonormal_set.T, torch.eye(12))
    base = networks.load_base_model(job, run.workspace, torch.device("cpu"))
    for update in run.plan.updates:
        model = networks.load_update_model(
            update, base, networks.read_state_dict(update, networks.MODEL_FILE, run.workspace.run_directory)
        )
        torch.testing.assert_close(model.head.class_vectors()[1:], orthonormal_set)


# Class 0 has the mean (3, 0, 0) and class 1 the mean (0, 3, 4); class 2 is absent and one pixel is ignored.
FEATURES = [[2.0, 1, 0], [4, -1, 0], [0, 3, 4], [9, 9, 9]]
LABELS = torch.tensor([[[0, 0, 1, 255]]])


def compute_nll(target, *others):
    return -math.log(math.exp(target) / sum(map(math.exp, (target, *others))))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {},
            (compute_nll(2, 0, 0) + compute_nll(1.2, 0, 1.6)) / 2,
        ),  # Cosines (1, 0, 0) and (0, 0.6, 0.8), divided by tau.
        ({"reduction": "sum"}, compute_nll(2, 0, 0) + compute_nll(1.2, 0, 1.6)),
        ({"anchor": "prototypes"}, (compute_nll(2, 0) + compute_nll(1.2, 0)) / 2),
        ({"normalize": False}, (compute_nll(12, 0, 0) + compute_nll(12, 0, 16)) / 2),
    ],
)
def test_regulariser_matches_closed_form_values(options, expected):
    features = torch.tensor(FEATURES).T.reshape(1, 3, 1, 4).requires_grad_()
    loss = compute_class_mean_contrast(
        features, LABELS, 2 * torch.eye(3), ContrastParameters(1, 0.5, **options)
    )
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    loss.backward()
    assert features.grad[..., 2].abs().max() > 1e-2
    assert not features.grad[..., 3].any()


def test_pop_regulariser_excludes_the_background():
    features = torch.tensor(FEATURES).T.reshape(1, 3, 1, 4)
    loss = compute_class_mean_contrast(
        features, LABELS, torch.eye(3)[1:], ContrastParameters(1, 0.5), first_class=1
    )
    assert loss.item() == pytest.approx(compute_nll(1.2, 1.6))


def test_average_over_all_counts_ignored_pixels():
    logits = torch.zeros(1, 2, 1, 4)
    assert compute_cross_entropy(logits, LABELS, Grid((1, 4), False), Objective()).item() == pytest.approx(
        math.log(2)
    )
    assert compute_cross_entropy(
        logits, LABELS, Grid((1, 4), False), Objective(average_over="all")
    ).item() == pytest.approx(0.75 * math.log(2))


def compute_regulariser_and_gradients(rank=0, world_size=1):
    torch.manual_seed(0)
    features, labels = torch.randn(3, 6, 4, 4), torch.randint(3, (3, 8, 8))
    labels[1] += 2  # Two classes occur only in the second worker's batch.
    scale, prototypes = torch.randn(6, 1, 1, requires_grad=True), torch.randn(6, 6, requires_grad=True)
    dropout = BatchDropout(0.3, channels=True)
    dropout.batch_size = 3
    rank_slice = slice(rank, None, world_size)
    loss = compute_class_mean_contrast(
        dropout(features[rank_slice] * scale), labels[rank_slice], prototypes, ContrastParameters(1, 0.2)
    )
    return [loss.detach(), *torch.autograd.grad(loss, [scale, prototypes])]


def run_worker(rank, output_directory):
    dist.init_process_group("gloo", f"file://{output_directory}/rendezvous", rank=rank, world_size=2)
    torch.save(compute_regulariser_and_gradients(rank, 2), output_directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_regulariser_with_two_workers_matches_one_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(run_worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    expected = compute_regulariser_and_gradients()
    torch.testing.assert_close([first[0], second[0]], [expected[0]] * 2)
    torch.testing.assert_close(
        [(a + b) / 2 for a, b in zip(first[1:], second[1:], strict=True)], expected[1:]
    )
