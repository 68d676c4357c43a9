"""Settings, the grid and the keys of jobs."""

from dataclasses import replace

import pytest

from orchestrator.cluster.allocation import allocate_base_resources, allocate_trial_resources
from orchestrator.config.machine import Machine
from orchestrator.config.method_settings import collect_setting_types, list_read_settings
from orchestrator.config.weights import get_weights_identity
from orchestrator.errors import InputError
from orchestrator.experiment import layers
from orchestrator.experiment.resolve import resolve
from orchestrator.planning.job_builder import JobInputs
from orchestrator.planning.plan import build_plan
from popseg_datasets.catalog import BUILTIN_DATASETS
from popseg_models.methods.table import METHODS

INPUTS = JobInputs("train", "val", "train", False, "pretrained", "fp32")


def plan_sweep(*assignments, inputs=INPUTS):
    return build_plan(resolve(None, ["dataset=voc", *assignments]), inputs)


def collect_keys(jobs):
    return {job.key for job in jobs}


@pytest.mark.parametrize("recipe", layers.RECIPES)
@pytest.mark.parametrize("dataset", BUILTIN_DATASETS)
def test_every_recipe_plans_for_every_data_set(recipe, dataset):
    has_recipe = recipe != "shapes" or dataset == "shapes"
    trials = plan_sweep(f"dataset={dataset}", *[f"recipe={recipe}"] * has_recipe).trials
    assert {trial.fold for trial in trials} == (set(range(len(BUILTIN_DATASETS[dataset].folds))) or {None})


def test_the_default_grids_are_the_papers():
    voc = plan_sweep()
    assert voc.trials[0].method == "pop"
    assert len(voc.trials) == 4 * 5 * (12 * 3 + 5 * 2)
    # Three ablations and POP-Mine share POP's base model.
    # BAM, DIaM and BCM share one, and BAM adds one for each shot.
    assert len(voc.bases) == 4 * (17 - 4 - 2 + 3)
    coco = dict.fromkeys(trial.method for trial in plan_sweep("dataset=coco").trials)
    assert list(coco) == ["pop", "pop-filtered", "ft", "ft-triplet", "capl", "diam", "bcm", "pop-mine"]
    assert {job.novel for job in plan_sweep("dataset=voc-10i").bases} == {
        tuple(range(1, 11)),
        tuple(range(11, 21)),
    }
    assert len(plan_sweep("methods=pop").updates) == 60
    ade = plan_sweep("dataset=ade20k", "seeds=0")
    assert [(t.method, t.lam, t.tau) for t in ade.trials] == [
        ("linear", None, None), ("op", None, None), ("rt", 0.1, 0.07), ("op-rt", 0.1, 0.07)
    ]  # fmt: skip
    assert {(job.training.steps, job.encoder.backbone) for job in ade.bases} == {(40_000, "mit-b0")}


def test_a_row_of_two_tables_runs_once():
    assert len(plan_sweep("tables=3,4", "seeds=0", "folds=0").updates) == 7 * 2


def test_lambda_and_tau_fan_out_over_one_base_model():
    grid = plan_sweep(
        "methods=pop-rt,pop,ft,pop-fixed", "lambda=1,10", "tau=0.07,0.2", "folds=0", "shots=1", "seeds=0"
    )
    assert [(t.method, t.lam, t.tau) for t in grid.trials] == [
        ("pop-rt", 1, 0.07), ("pop-rt", 1, 0.2), ("pop-rt", 10, 0.07), ("pop-rt", 10, 0.2),
        ("pop", 1, None), ("pop", 10, None), ("ft", None, None), ("pop-fixed", None, None),
    ]  # fmt: skip
    assert len(grid.updates) == 8
    assert len({t.score.base.key for t in grid.trials[:6]}) == 1
    assert [job.training.orthogonality for job in grid.updates[:6]] == [10, 10, 10, 10, 1, 10]
    assert len(plan_sweep("methods=op-rt", "lambda=1,10", "tau=0.07,0.2", "seeds=0").bases) == 4


def test_naming_the_default_lambda_is_the_same_job():
    assert collect_keys(plan_sweep("methods=pop", "lambda=10").scores) == collect_keys(
        plan_sweep("methods=pop").scores
    )


OTHER_VALUES = {
    "encoder.backbone": "resnet18", "encoder.decoder": "linear", "views.fit": "stretch",
    "scale": "[1, 2]",
    "optimizer": "adamw", "no_decay": "layer-norms", "average_over": "all", "contrast.anchor": "prototypes",
    "contrast.reduction": "sum", "views.max_class_share": 0.5, "momentum": 0.5, "dropout": 0.25,
    "label_stride": 2, "mine.threshold": 0.9,
}  # fmt: skip
SECTIONS = (
    "encoder",
    "views",
    "head",
    "base",
    "update",
    "contrast",
    "meta",
    "triplet",
    "diam",
    "bcm",
    "mine",
    "replay",
)
# No loss of the meta learner has an orthogonality term.
SETTING_KEYS = [key for key in collect_setting_types(METHODS.values()) if key != "meta.orthogonality"]
ONLY_IN_UPDATES = ("update", "contrast", "triplet.weight", "diam", "bcm", "mine", "replay")


@pytest.mark.parametrize(
    "key", [k for k in SETTING_KEYS if k.partition(".")[0] in SECTIONS and k != "encoder.weights"]
)
def test_every_setting_is_in_the_key_of_its_job(key):
    readers = [name for name, spec in METHODS.items() if spec.few_shot and key in list_read_settings(spec)]
    method = next(name for name in readers if key not in METHODS[name].settings)
    grid = [f"methods={method}", "folds=0", "shots=1", "seeds=0"]
    current = resolve(None, ["dataset=voc"]).flatten_method_settings(method)[key]
    other = "head" if key == "update.scope" else not current if isinstance(current, bool) else 96
    before, after = (
        plan_sweep(*grid),
        plan_sweep(*grid, f"{key}={OTHER_VALUES.get(key, OTHER_VALUES.get(key.split('.')[1], other))}"),
    )
    assert collect_keys(before.updates) != collect_keys(after.updates)
    assert (collect_keys(before.bases) == collect_keys(after.bases)) == key.startswith(ONLY_IN_UPDATES)


def test_keys_follow_data_and_precision_but_not_paths_or_resources(tmp_path):
    before = plan_sweep()
    moved = plan_sweep("out=elsewhere", "data_root=there", "resources.workers=2", "resources.bank_gb=1")
    assert collect_keys(moved.scores) == collect_keys(before.scores)
    for change in ({"train_fingerprint": "new"}, {"precision": "bf16"}, {"weights": "sha256:0"}):
        assert not collect_keys(plan_sweep(inputs=replace(INPUTS, **change)).bases) & collect_keys(
            before.bases
        )
    rescored = plan_sweep(inputs=replace(INPUTS, val_fingerprint="new"))
    assert collect_keys(rescored.updates) == collect_keys(before.updates)
    assert not collect_keys(rescored.scores) & collect_keys(before.scores)

    identities = []
    for name, content in (("a", "same"), ("b", "same"), ("b", "other")):
        (tmp_path / name).write_text(content)
        identities.append(
            get_weights_identity(resolve(None, [f"encoder.weights={tmp_path / name}"]).settings.encoder)
        )
    assert identities[0] == identities[1] != identities[2]


def test_options_win_over_the_file_and_the_file_over_the_recipe(tmp_path):
    file = tmp_path / "experiment.yaml"
    text = "dataset: voc\r\nrecipe: lite\r\ndata_root: photos\r\nseeds: 010, 2\r\nshots: 5\r\n"
    text += "update:\r\n  lr: 1e-3\r\n"
    file.write_text(text + "  scope: head\r\nper_method: {ft: {update: {lr: 0.5}}}\r\n", encoding="utf-8-sig")
    experiment = resolve(file, ["update.epochs=100"], shots="1,10")
    settings = experiment.settings
    assert (settings.seeds, settings.shots, settings.data_root) == ((10, 2), (1, 10), tmp_path / "photos")
    assert (settings.update.lr, settings.update.epochs, settings.update.steps) == (0.001, 100, None)
    assert (experiment.resolve_method("ft").update.lr, experiment.resolve_method("ft").update.scope) == (
        0.5,
        "head",
    )
    assert {"update.lr", "update.epochs"} <= set(experiment.list_changed_settings("pop"))
    assert resolve(None, ["seeds=1", "resources.bank_gb=1"]).list_changed_settings("ft") == []


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["update.epoch=3"], "Unknown setting 'update.epoch'. Did you mean 'update.epochs'"),
        (["update"], "has no value"),
        (["base.lr=fast"], "Cannot set base.lr to 'fast'"),
        (["base.lr=.nan"], "Cannot set base.lr"),
        (["base.steps=true"], "Cannot set base.steps"),
        (["update.batch_size=3"], "must be even"),
        (["seeds=0,x"], "Cannot set seeds to 'x'"),
        (["shots=0"], "Cannot set shots"),
        (["folds=4"], "has no fold 4"),
        (["methods=pop,popp"], "Did you mean 'pop'"),
        (["recipe=light"], "Did you mean 'lite'"),
        (["dataset=vocc"], "Did you mean 'voc'"),
        (["dataset=VOC"], "Did you mean 'voc'"),
        (["dataset="], "dataset is empty"),
        (["dataset=vok"], "Unknown data set"),
        (["tables=2"], "Table 2 is not one of PASCAL-5i's"),
        (["methods=pop", "tau=0.1"], "has a use for --tau"),
        (["methods=ft,pop-pro", "lambda=1"], "has a use for --lambda"),
        (["dataset=ade20k", "methods=pop"], "pop needs folds"),
        (["encoder.backbone=mit-b0"], "bam concatenates the backbone's stages"),
        (["methods=panet", "encoder.frozen=true"], "panet has nothing to train"),
        (["methods=ft", "encoder.decoder=none"], "ft needs a decoder"),
        (["per_method.ft.encoder.backbone=resnet18"], "Unknown setting"),
        (["protocol=capl"], "Cannot set protocol"),
        (["encoder.width=8"], "encoder.width is 8"),
        ([f"seeds={','.join(map(str, range(3000)))}"], "the limit is 200,000"),
    ],
)
def test_invalid_settings_are_named(assignments, message):
    with pytest.raises(InputError, match=message):
        plan_sweep(*assignments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: 1\nseeds: 2", "line 2: 'seeds' is given twice"),
        ("a: [", "line 1"),
        ("- 1", "holds no settings"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(InputError, match=f"x.yaml.*{message}"):
        resolve(tmp_path / "x.yaml")


@pytest.mark.parametrize("assignment", ["resources.gpus=2", "resources.workers=2", "resources.cpus=9"])
def test_more_than_the_machine_has_is_refused(assignment):
    with pytest.raises(InputError, match=assignment.split("=")[0]):
        Machine(8, 1, True).apply_limits(resolve(None, [assignment]).settings)


@pytest.mark.parametrize(
    ("machine", "assignments", "expected"),
    [
        (Machine(2, 0, False), ["recipe=lite"], (2, 1, 1, 0)),
        (Machine(16, 0, False), ["recipe=lite", "resources.workers=2"], (4, 2, 2, 0)),
        (Machine(16, 0, False), ["resources.workers=2"], (1, 1, 16, 0)),
        (Machine(16, 0, False, min_node_cpus=8), [], (2, 1, 8, 0)),
        (Machine(16, 1, True), [], (1, 1, 16, 1)),
        (Machine(32, 8, True), [], (4, 1, 4, 1)),
        (Machine(32, 8, True), ["resources.workers=2"], (4, 2, 4, 1)),
        # An eager ResNet-50 step is bound by kernel launches, and slower than one GPU's compiled step.
        (Machine(64, 16, True), ["folds=0"], (1, 1, 4, 1)),
        (Machine(64, 16, True), ["folds=0", "base.batch_size=128", "base.epochs=200"], (1, 16, 4, 1)),
        (
            Machine(64, 16, True, node_gpus=4),
            ["folds=0", "base.batch_size=128", "base.epochs=200"],
            (1, 4, 4, 1),
        ),
        # Two workers at 70% efficiency do not make up for the loss of compilation.
        (Machine(32, 8, True), ["base.batch_size=128", "base.epochs=200"], (4, 1, 4, 1)),
    ],
)
def test_base_models_share_the_machine(machine, assignments, expected):
    resources, bases = (
        resolve(None, assignments).settings.resources,
        plan_sweep("methods=pop", *assignments).bases,
    )
    assert (
        allocate_base_resources(
            bases, machine, resources, batch_norm="recipe=lite" not in assignments, train_count=10_582
        )
        == expected
    )


def test_trials_get_one_process_for_each_gpu_or_core():
    assert allocate_trial_resources(Machine(16, 2, True)) == (2, 1, 8, 1)
    assert allocate_trial_resources(Machine(5, 0, True)) == (5, 1, 1, 0)
    assert allocate_trial_resources(Machine(64, 0, True, memory=16e9)).concurrency == 8


def test_keys_follow_the_protocol_and_what_decides_the_supports(tmp_path):
    grid = ["recipe=lite", "methods=capl", "folds=0", "shots=1", "seeds=0"]
    before = plan_sweep(*grid)
    assert collect_keys(plan_sweep(*grid, "protocol=diam").bases) != collect_keys(before.bases)
    (tmp_path / "fold0_1shot_seed0.txt").write_text("a\nb\nc\nd\ne\n")
    others = [plan_sweep(*grid, change) for change in ("update.min_area=9", f"data.support_lists={tmp_path}")]
    others += [plan_sweep(*grid, inputs=replace(INPUTS, supports_fingerprint="new"))]
    assert len({other.updates[0].key for other in (before, *others)}) == 4


@pytest.mark.parametrize("assignment", ["incremental.rehearsal=true", "incremental.classes_per_step=2"])
def test_incremental_settings_change_the_updates_and_share_the_base_models(assignment):
    before, after = (
        plan_sweep("protocol=incremental", "methods=pop", *extra) for extra in ([], [assignment])
    )
    assert not collect_keys(before.updates) & collect_keys(after.updates)
    assert collect_keys(before.bases) == collect_keys(after.bases)
