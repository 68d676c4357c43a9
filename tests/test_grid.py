"""`--grid`: any setting as an axis."""

import json

import pandas as pd
import pytest

from orchestrator.config.machine import Machine
from orchestrator.experiment.resolve import resolve
from orchestrator.workflows.prepare import plan_without_data
from tests.support import prepare_run, read_confusion, read_manifests, run_smoke_verb, run_verb

FOLD = ["--folds", 0]


def read_trials(output_directory):
    return pd.read_parquet(output_directory / "trials.parquet")


def test_each_grid_point_equals_a_sweep_with_that_setting_and_shares_base_models(tmp_path):
    grid = ["--grid", "update.lr=0.5,1e-3,0.001", "--grid", "encoder.width=32,40"]
    run_smoke_verb(tmp_path / "grid", *FOLD, "--methods", "pop,pop-mine", *grid)
    trials = read_trials(tmp_path / "grid")
    pop, mine = (trials[trials["method"] == name] for name in ("pop", "pop-mine"))
    assert sorted(zip(pop["update.lr"], pop["encoder.width"], strict=True)) == [
        (0.001, 32), (0.001, 40), (0.5, 32), (0.5, 40),
    ]  # fmt: skip
    assert sorted(mine["encoder.width"]) == [32, 40]
    assert mine["update.lr"].isna().all()
    assert len(read_manifests(tmp_path / "grid", "base")) == 2

    settings = ["--set", "update.lr=0.5", "--set", "encoder.width=40"]
    run_smoke_verb(tmp_path / "single", *FOLD, "--methods", "pop", *settings)
    (key,) = read_trials(tmp_path / "single")["key"]
    assert pop.set_index("key").loc[key, ["update.lr", "encoder.width"]].tolist() == [0.5, 40]
    assert (read_confusion(tmp_path / "grid", key) == read_confusion(tmp_path / "single", key)).all()

    selection = ["--method", "pop", "--grid", "update.lr=5e-1", "--replay", 0, "--out", tmp_path / "model"]
    assert "--grid encoder.width" in run_verb("extract", tmp_path / "grid", *selection, status=2)
    run_verb("extract", tmp_path / "grid", *selection, "--grid", "encoder.width=40")
    assert json.loads((tmp_path / "model/model.json").read_text())["origin"]["key"] == key


def test_backbone_and_training_images_are_axes(tmp_path):
    for name, count in (("few.txt", 100), ("many.txt", 200)):
        (tmp_path / name).write_text(
            "".join(f"{image_id}\n" for image_id in list_shape_ids(tmp_path)[:count])
        )
    lists = f"data.train_ids={tmp_path / 'few.txt'},{tmp_path / 'many.txt'}"
    grid = ["--grid", "encoder.backbone=tiny,convnext_atto", "--grid", lists, "--set", "encoder.frozen=true"]
    run_smoke_verb(tmp_path / "run", *FOLD, "--methods", "pop", *grid)
    trials, bases = read_trials(tmp_path / "run"), read_manifests(tmp_path / "run", "base")
    assert len(trials) == len(bases) == 4
    jobs = [bases[key]["job"] for key in trials["base_key"]]
    assert [job["encoder"]["backbone"] for job in jobs] == trials["encoder.backbone"].tolist()
    assert (
        len(
            {(job["train_fingerprint"], ids) for job, ids in zip(jobs, trials["data.train_ids"], strict=True)}
        )
        == 2
    )
    run_verb("extract", tmp_path / "run", "--key", trials["key"].iloc[-1], "--out", tmp_path / "model")


def list_shape_ids(tmp_path):
    _, workspace = prepare_run(tmp_path / "listing")
    return [sample.name for sample in workspace.index.train.samples]


def plan_axes(*arguments, file=None):
    experiment = resolve(file, ["recipe=smoke", "folds=0", "shots=1", "seeds=0"], arguments)
    return [(t.method, t.lam, t.axes) for t in plan_without_data(experiment, Machine(1, 0, False)).trials]


@pytest.mark.parametrize(
    "text",
    ["grid: {update.lr: [0.1, 0.2]}", "grid: {update: {lr: [0.1, 2e-1]}}", "grid:\n  update.lr: 0.1, 0.2"],
)
def test_experiment_file_gives_the_same_grid_as_the_option(tmp_path, text):
    (file := tmp_path / "file.yaml").write_text(f"methods: pop\n{text}\n")
    assert plan_axes(file=file) == [("pop", 10, {"update.lr": 0.1}), ("pop", 10, {"update.lr": 0.2})]
    assert plan_axes("update.lr=0.3", file=file) == [("pop", 10, {"update.lr": 0.3})]
    assert not resolve(file, ["update.lr=0.3"]).grid


def test_axes_take_lists_and_nulls_and_skip_methods_that_fix_them(tmp_path):
    (file := tmp_path / "file.yaml").write_text("methods: [pop, ft]\n")
    assert plan_axes("update.scope=head,decoder", file=file) == [
        ("pop", 10, {}), ("ft", None, {"update.scope": "head"}), ("ft", None, {"update.scope": "decoder"}),
    ]  # fmt: skip
    assert [lam for _, lam, _ in plan_axes("update.orthogonality=[1,2]", file=file)] == [1, 2, None]
    rows = plan_axes("per_method.ft.views.scale=[1,1],[0.5,2]", "update.clip=null,1", file=file)
    assert [list(axes.values()) for _, _, axes in rows] == [
        [None], [1], [None, [1, 1]], [None, [0.5, 2]], [1, [1, 1]], [1, [0.5, 2]],
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "update.lrr=1,2"], "Did you mean 'update.lr'"),
        (["--grid", "update=1,2"], "Unknown setting"),
        (["--grid", "grid.update.lr=1,2"], "Unknown setting"),
        (["--grid", "update.lr"], "has no values"),
        (["--grid", "update.lr=0.1,fast"], "Cannot set update.lr to 'fast'"),
        (["--grid", "update.weight_decay=0,001"], "splits a number"),
        (["--grid", "update.steps=true,2"], "Cannot set update.steps"),
        (["--grid", "update.lr=1", "--grid", "update.lr=2"], "update.lr twice"),
        (["--grid", "mine.threshold=0.1,0.2"], "makes no difference to pop"),
        (["--grid", "base.backbone_lr=1,2", "--set", "encoder.frozen=true"], "makes no difference"),
        (["--grid", "update.orthogonality=1,2", "--lambda", "3"], "Both --lambda and --grid"),
        (["--grid", "seeds=1,2"], "Write --seeds"),
        (["--grid", "protocol=pop,diam"], "popseg compare"),
        (["--grid", "resources.cpus=1,2"], "changes no result"),
        (
            [
                f"--grid=update.{name}={list(range(1, 101))}".replace("[", "").strip("]")
                for name in ("lr", "steps", "clip")
            ],
            "the limit is 200,000",
        ),
        (["--baseline", "ft"], "--baseline ft is not in the sweep"),
    ],
)
def test_invalid_grid_is_refused_before_any_work(tmp_path, arguments, message):
    assert message in run_smoke_verb(tmp_path / "run", *FOLD, "--methods", "pop", *arguments, status=2)
    assert not (tmp_path / "run").exists()
