"""Tests training, the feature cache and evaluation in one process, without Ray."""

import copy
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import confusion_matrix
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import literal
from orchestrator.errors import DivergedError, InputError
from orchestrator.evaluation.shards import plan_passes
from orchestrator.experiment.resolve import resolve
from orchestrator.features import frozen_encoder
from orchestrator.features.cache import open_feature_cache
from orchestrator.features.frozen_encoder import EncodedView
from orchestrator.planning.draws import draw_base_schedule, draw_update_schedule
from orchestrator.runtime import networks
from orchestrator.runtime.device import Runtime
from orchestrator.training.batches import BatchLoader
from orchestrator.training.optimizers import build_optimizer, compute_lr_factor
from orchestrator.training.view_store import ViewSource, ViewStore
from popseg_datasets.schedules import build_base_schedule
from popseg_datasets.transforms import EVALUATION_VIEW, ViewId, render_view
from tests.support import edit_masks, prepare_run, read_model_files, run_stages, write_voc

CPU = torch.device("cpu")
FROZEN_SETTINGS = ["encoder.frozen=true", "base.views=2"]
CONVERGING_SETTINGS = ["base.steps=60", "base.lr=0.01", "base.orthogonality=1", "update.optimizer=adamw"]


def test_held_out_images_are_excluded_from_training(tmp_path):
    index = prepare_run(tmp_path, "data.holdout=0.25", "data.val_images=null")[1].index
    train, held_out = ({sample.name for sample in split.samples} for split in (index.train, index.val))
    assert (len(train), len(held_out), len(train | held_out)) == (360, 120, 480)
    assert all(name.startswith("train") for name in held_out)


def test_filtered_updates_draw_no_base_image_with_novel_pixels(tmp_path):
    plan, workspace = prepare_run(tmp_path, "methods=pop-filtered,pop", "update.steps=90")
    train = workspace.index.train
    images = [
        [draw_update_schedule(job, workspace.index).schedule.get_batch(step)[1].image for step in range(90)]
        for job in plan.updates
    ]
    assert [train.areas[np.ix_(image_indices, plan.bases[0].novel)].any() for image_indices in images] == [
        False,
        True,
    ]


def test_a_novel_class_without_images_is_reported_and_scarce_classes_are_recorded(tmp_path):
    voc = write_voc(tmp_path / "data")
    edit_masks(voc / "SegmentationClassAug", lambda mask: mask * (mask != 8))
    settings = ["dataset=voc", f"data_root={tmp_path / 'data'}"]
    with pytest.raises(InputError, match="No training image shows cat, novel in fold 1"):
        prepare_run(tmp_path / "run", *settings, "folds=1")
    results = run_stages(tmp_path / "run", *settings, "shots=10").results
    assert {"cat: skipped", "bird: repeated"} <= set(results.trials["scarce_classes"][0])
    assert any("leave them out: cat" in note for note in results.run["scarcity"])


@pytest.mark.parametrize("encoder", [[], FROZEN_SETTINGS])
def test_the_feature_cache_state_changes_no_result(tmp_path, monkeypatch, encoder):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    settings = ["dataset=voc", f"data_root={write_voc(tmp_path / 'data')}", "methods=pop,ft", *encoder]
    cache_root = tmp_path / "cache/banks"

    def run_sweep(name, *overrides):
        trials = run_stages(tmp_path / name, *settings, *overrides).results.trials
        return read_model_files(tmp_path / name), trials["total_miou"].tolist()

    expected = run_sweep("none", "resources.bank_gb=0")
    assert not list(cache_root.rglob("*.safetensors"))
    assert run_sweep("tight", "resources.bank_gb=0.00002") == expected
    assert 0 < sum(file.stat().st_size for file in cache_root.rglob("*.safetensors")) <= 20_000
    assert run_sweep("cold") == expected
    with monkeypatch.context() as patch:
        encode = frozen_encoder.FrozenEncoder.encode_views

        def encode_evaluation_views(self, split, views):
            assert all(view.view_index == EVALUATION_VIEW for view in views)
            return encode(self, split, views)

        patch.setattr(frozen_encoder.FrozenEncoder, "encode_views", encode_evaluation_views)
        assert run_sweep("warm") == expected
    for file in list(cache_root.rglob("*.safetensors"))[::2]:
        file.write_bytes(file.read_bytes()[:-9])
    assert run_sweep("damaged") == expected


def test_a_feature_cache_is_evicted_only_after_its_last_reader_closes(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    views, runtime = [ViewId(image, 0) for image in range(4)], Runtime.start(CPU, 1, lambda *progress: None)

    def open_cache(size):
        settings = *FROZEN_SETTINGS, f"views.size={size}", "resources.bank_gb=0.000025"  # One cache fits.
        plan, workspace = prepare_run(tmp_path / "run", *settings)
        encoder = frozen_encoder.build_frozen_encoder(plan.bases[0], None, workspace, runtime)
        return open_feature_cache(encoder, workspace.index.train, workspace)

    def fill_other_cache():
        with open_cache(31) as other_cache:
            other_cache.store_views(views)

    with open_cache(32) as feature_cache:
        with open_cache(32):
            feature_cache.store_views(views)
        files = list(tmp_path.glob("cache/banks/*/views/*"))
        fill_other_cache()
        assert [file.exists() for file in files] == [True] * 4
    (files[0].parents[1] / "reader-of-a-killed-process").touch()
    fill_other_cache()
    assert not any(file.exists() for file in files)
    assert not list(tmp_path.glob("cache/banks/*/reader-*"))


def test_single_use_views_are_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSEG_CACHE", str(tmp_path / "cache"))
    data_root_setting = f"data_root={write_voc(tmp_path / 'data')}"
    run = run_stages(
        tmp_path / "run",
        "dataset=voc",
        data_root_setting,
        "update.base_views=null",
        "update.support_views=null",
    )
    assert len(run.results.trials) == 1
    assert not list((tmp_path / "cache/banks").rglob("*.safetensors"))


@pytest.mark.parametrize("fit", ["pad", "stretch", "short-side"])
def test_scores_match_the_reference_model_at_original_size(tmp_path, fit):
    data_root_setting = f"data_root={write_voc(tmp_path / 'data')}"
    untrained_settings = [
        "base.lr=1e-9",
        "update.lr=1e-9",
        "base.seed=1",
    ]  # So that it predicts more than background.
    run = run_stages(
        tmp_path / "run", "dataset=voc", data_root_setting, "folds=1", f"views.fit={fit}", *untrained_settings
    )
    (trial,), val = run.plan.trials, run.workspace.index.val
    base = networks.load_base_model(trial.score.base, run.workspace, CPU)
    state = networks.read_state_dict(trial.score.update, networks.MODEL_FILE, run.workspace.run_directory)
    head = networks.load_update_model(trial.score.update, base, state).head
    classes, expected = np.array([*range(6), *range(11, 21), *range(6, 11)]), 0
    for image in range(len(val)):
        truth = np.array(Image.open(val.samples[image].mask))
        pixels, _ = render_view(
            val, ViewId(image, EVALUATION_VIEW), frozen_encoder.build_view_transform(trial.score.base)
        )
        logits = literal.compute_pop_logits(
            head, base.encode_images([torch.from_numpy(pixels).permute(2, 0, 1)[None]]).features
        )
        size = [max(truth.shape)] * 2 if fit == "pad" else truth.shape
        predicted = classes[literal.upsample_logits(logits, size, False)[0].argmax(0)][
            : truth.shape[0], : truth.shape[1]
        ]
        expected += confusion_matrix(truth[truth != 255], predicted[truth != 255], labels=range(21))
    (confusion,) = run.results.read_arrays(trial.score.key)["confusion"]
    assert confusion.dtype == np.int64
    assert (expected.sum(0) > 0).sum() > 2
    np.testing.assert_array_equal(confusion.sum(1), expected.sum(1))
    assert np.abs(confusion - expected).sum() <= 2  # One pixel may tie within rounding.


def test_ft_trains_its_scope_and_starts_from_the_base_rows(tmp_path):
    for scope, has_decoder in (("decoder", True), ("head", False)):
        run = run_stages(tmp_path, "methods=ft", f"update.scope={scope}", "update.lr=0.0001")
        base, update = (
            load_file(run.workspace.run_directory.get_job_file(job, networks.MODEL_FILE))
            for job in run.plan.bases + run.plan.updates
        )
        assert ("decoder.projection.weight" in update) == has_decoder
        assert 0 < (update["head.weight"][:10] - base["head.weight"]).abs().max() < 1e-3


def test_snapshots_add_a_column_and_change_no_result(tmp_path):
    settings = [*CONVERGING_SETTINGS, "update.steps=24"]
    without_snapshots = run_stages(tmp_path, *settings).results.trials
    run = run_stages(tmp_path, *settings, "update.snapshots=3")
    trials = run.results.trials
    assert "best_on_val_total_miou" not in without_snapshots
    assert trials["total_miou"].equals(without_snapshots["total_miou"])
    totals = []
    for confusion in run.results.read_arrays(trials["key"][0])["confusion"]:
        correct = confusion.diagonal()
        totals.append(100 * np.mean(correct / (confusion.sum(0) + confusion.sum(1) - correct)))
    assert len(set(totals)) == 4
    assert trials["best_on_val_total_miou"][0] == pytest.approx(max(totals))


def test_an_update_is_not_scored_on_another_base_model(tmp_path):
    run = run_stages(tmp_path)
    shutil.rmtree(tmp_path / "scores")
    (job,), run_directory = run.plan.bases, run.workspace.run_directory
    other_model = networks.build_base_model(job, run.workspace.backbone)
    sha256 = networks.save_model(
        other_model, run_directory.get_job_file(job, networks.MODEL_FILE), with_frozen=True
    )
    run_directory.mark_finished(job, sha256=sha256, seconds=1)
    with pytest.raises(InputError, match="trained again"):
        run_stages(tmp_path)


def test_divergence_stops_a_job(tmp_path):
    with pytest.raises(DivergedError, match="Lower the learning rate"):
        run_stages(tmp_path, "base.lr=1e6")
    assert not list(tmp_path.rglob("manifest.json"))


def test_loss_curves_are_written_to_tensorboard(tmp_path):
    run = run_stages(tmp_path)
    (events,) = (tmp_path / "tensorboard/base").iterdir()
    curve = run.workspace.run_directory.read_manifest(run.plan.bases[0])["curve"]
    scalars = EventAccumulator(str(events)).Reload().Scalars("cross_entropy")
    assert [event.value for event in scalars] == pytest.approx([point["cross_entropy"] for point in curve])
    assert len(scalars) == 8


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        (
            ["dataset=voc", "encoder.backbone=resnet18"],
            {"backbone.network.bn1.bias": (0.001, 1e-4), "decoder.norm.weight": (0.01, 1e-4),
             "decoder.projection.bias": (0.01, 0), "head.phases.0.prototypes": (0.01, 1e-4)},
        ),
        (
            ["dataset=ade20k"],
            {"backbone.network.stages.0.layer_norm.weight": (6e-5, 0), "decoder.fuse.1.bias": (6e-4, 0.01),
             "backbone.network.stages.0.blocks.0.mlp.fc1.bias": (6e-5, 0.01)},
        ),
    ],
)  # fmt: skip
def test_the_papers_learning_rates_and_decay(tmp_path, settings, groups):
    paper = resolve(None, settings).settings
    encoder = [f"encoder.backbone={paper.encoder.backbone}", f"encoder.decoder={paper.encoder.decoder}"]
    plan, workspace = prepare_run(tmp_path, *encoder)
    model = networks.build_base_model(plan.bases[0], workspace.backbone)
    actual = {
        id(parameter): (group["lr"], group["weight_decay"])
        for group in build_optimizer(model, paper.base).param_groups
        for parameter in group["params"]
    }
    assert {name: actual[id(model.get_parameter(name))] for name in groups} == groups


def test_the_papers_schedules():
    pop, segformer = (resolve(None, [f"dataset={name}"]).settings for name in ("voc", "ade20k"))
    assert [compute_lr_factor(step, 100, pop.base) for step in (0, 50)] == [1, 0.5**0.9]
    assert compute_lr_factor(99, 100, pop.update) == 1
    panet = resolve(None, ["dataset=voc"]).resolve_method("panet").base
    assert [compute_lr_factor(step, 30_000, panet) for step in (9_999, 10_000, 29_999)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    assert [compute_lr_factor(step, 40_000, segformer.base) for step in (0, 750, 1500, 20_750)] == [
        1e-6,
        0.5,
        1,
        0.5,
    ]


@pytest.mark.parametrize(
    "encoder",
    [
        ["encoder.backbone=resnet18", "encoder.decoder=pyramid", "views.fit=pad", "views.size=33"],
        ["encoder.backbone=mit-b0", "encoder.decoder=segformer", "views.fit=short-side"],
        ["encoder.backbone=vit_tiny_patch16_224", *FROZEN_SETTINGS],
    ],
    ids=["pspnet", "segformer", "vit"],
)
def test_every_encoder_trains_in_mixed_precision_as_in_fp32(tmp_path, encoder):
    methods = "methods=pop-rt,ft" + ",capl,bam,panet,pfenet,canet,diam,bcm,ft-triplet" * (
        "mit-b0" not in encoder[0]
    )
    settings = [methods, "base.steps=2", "meta.steps=2", "update.steps=2", "data.val_images=2", *encoder]
    runs = [run_stages(tmp_path, *settings, f"precision={name}") for name in ("fp32", "bf16")]
    fp32_losses, bf16_losses = (
        [r.workspace.run_directory.read_manifest(job)["curve"][0]["loss"] for job in r.plan.bases]
        for r in runs
    )
    assert bf16_losses != fp32_losses
    assert bf16_losses == pytest.approx(fp32_losses, rel=0.02)
    assert all(map(math.isfinite, runs[1].results.trials["total_miou"]))


def test_the_training_loop_matches_a_reference_loop(tmp_path):
    """Compares PSPNet and POP under the paper's optimiser with the paper's equations and PyTorch's SGD."""
    settings = ["recipe=paper", "encoder.backbone=resnet18", "encoder.weights=random", "encoder.width=16"]
    settings += [
        "views.size=49",
        "base.steps=2",
        "base.batch_size=4",
        "base.orthogonality=0",
        "precision=fp32",
    ]
    run = run_stages(tmp_path, *settings, "update.steps=1", "data.val_images=1")
    (job,), train = run.plan.bases, run.workspace.index.train
    model = networks.build_base_model(job, run.workspace.backbone)
    initial_state = copy.deepcopy(model.state_dict())
    groups = []
    for name, parameter in model.named_parameters():
        lr, decay = (0.001, 1e-4) if "backbone" in name else (0.01, 0 if "bias" in name else 1e-4)
        groups.append({"params": parameter, "lr": lr, "weight_decay": decay})
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 2, 0.9)
    channel_by_class = {c: index for index, c in enumerate(job.fold.base)} | {255: 255}
    for step in range(2):
        views = [
            render_view(train, view, frozen_encoder.build_view_transform(job))
            for view in draw_base_schedule(job, train).schedule.get_batch(step)
        ]
        pixels, labels = (torch.from_numpy(np.stack(part)) for part in zip(*views, strict=True))
        features = literal.run_pyramid_decoder(model.decoder, model.backbone(pixels.permute(0, 3, 1, 2))[0])
        labels = labels.long().apply_(lambda c: channel_by_class.get(c, 0))
        literal.compute_cross_entropy(literal.compute_pop_logits(model.head, features), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    trained = load_file(run.workspace.run_directory.get_job_file(job, networks.MODEL_FILE))
    for name, expected in model.named_parameters():
        update_size = (expected - initial_state[name]).abs().max()
        assert (trained[name] - expected).abs().max() <= 0.01 * update_size + 2e-7, name


def test_a_frozen_backbones_cache_is_shared_only_if_its_features_are_equal(tmp_path):
    def compute_cache_key(*changes):
        plan, workspace = prepare_run(tmp_path, "encoder.frozen=true", *changes)
        return workspace.compute_cache_key(plan.bases[0], with_decoder=False)

    assert compute_cache_key() == compute_cache_key("folds=1", "base.lr=0.5", "encoder.width=64")
    assert compute_cache_key() == compute_cache_key(
        "views.rotation=0", "views.max_class_share=1"
    )  # The defaults, set explicitly.
    distinct_settings = ["views.size=48", "views.blur=true", "precision=bf16", "encoder.backbone=resnet10t"]
    assert len({compute_cache_key(), *map(compute_cache_key, distinct_settings)}) == 1 + len(
        distinct_settings
    )


def test_the_strided_loss_reads_every_pixel_equally_often():
    """The stride does not divide the canvas, so some offsets give lattice points beyond it."""
    encoded_view = EncodedView([torch.zeros(1, 1, 1)], np.arange(56, dtype=np.uint8).reshape(7, 8))
    schedule, steps = build_base_schedule(np.arange(1), batch_size=1, views=1, seed=0), range(1800)
    source = ViewSource(
        lambda views: [encoded_view], [np.arange(256, dtype=np.uint8)], Runtime.start(CPU, 1, None)
    )
    store = ViewStore(source, schedule.count_uses(steps), capacity_bytes=0, batch_size=1)
    training = resolve(None, ["update.label_stride=3"]).settings.update
    loader = BatchLoader(store, schedule, training, precision="fp32", align_corners=False, seed=0)
    lattices = []
    for step, upload_batch in enumerate(loader.prefetch_batches(steps)):
        upload_batch()
        lattices.append(loader.gather_batch(torch.tensor([step]))[1].grid_labels)
    np.testing.assert_allclose(torch.stack(lattices).flatten().bincount()[:56], 200, rtol=0.25)


def test_a_validation_set_in_several_shards_counts_every_pixel_once(tmp_path):
    run = run_stages(tmp_path, "data.val_images=null")
    val, (key,) = run.workspace.index.val, run.results.trials["key"]
    assert len(plan_passes(run.plan.scores, len(val), slots=2)[0]) == 2
    assert run.results.read_arrays(key)["confusion"][-1].sum(1).tolist() == val.areas.sum(0).tolist()
