"""Tests of `popseg compare` and `popseg --version`."""

import csv
import json
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support import FIXTURES, build_set_options, run_verb
from tests.test_latex import compile_latex, run_smoke_sweep
from tests.test_lease import MockS3

METHOD_FILE = Path(__file__).parents[1] / "examples" / "nearest_mean.py"
FORMAT_1_RUN = FIXTURES / "format-1" / "run"
INCREMENTAL_SETTINGS = [
    "protocol=incremental",
    "incremental.classes_per_step=2",
    "seeds=0,1",
    "update.lr=0.05",
]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Returns a function that runs a sweep in a new directory. All sweeps share their finished jobs."""
    root = tmp_path_factory.mktemp("runs")
    common_settings = ["base.steps=30", "base.lr=0.02", "update.optimizer=adamw", "shots=1"]

    def run_sweep(name, *assignments, options=()):
        if not (root / name).exists():
            for kind in ("base", "updates", "scores"):
                for job in root.glob(f"*/{kind}/*"):
                    if not (copy := root / name / kind / job.name).exists():
                        shutil.copytree(job, copy)
            defaults = [f"methods={METHOD_FILE},pop", "folds=0,1", "seeds=0,1,2", *common_settings]
            last_by_key = {text.partition("=")[0]: text for text in (*defaults, *assignments)}
            run_smoke_sweep(*build_set_options(*last_by_key.values()), *options, "--out", root / name)
        return root / name

    return run_sweep


@pytest.fixture
def compare(tmp_path):
    """Returns a function that runs the command and reads comparison.parquet."""

    def run_compare(*arguments):
        output = run_verb("compare", *arguments, "--out", tmp_path / "out")
        frame = pd.read_parquet(tmp_path / "out" / "comparison.parquet")
        frame.attrs["output"] = output
        return frame

    return run_compare


def read_run(directory):
    return json.loads((directory / "run.json").read_text())


def edit_json(file, mutate):
    content = json.loads(file.read_text())
    mutate(content)
    file.write_text(json.dumps(content))


def compute_seed_means(directory, method, metric="total", **trial_fields):
    """Returns each seed's mean over folds of Base, Novel or Total, from the confusion matrices."""
    run, by_seed = read_run(directory), {}
    for trial in run["trials"]:
        if trial["method"] == method and trial_fields.items() <= trial.items():
            confusion = np.load(directory / "scores" / trial["key"] / "scores.npz")["confusion"][-1]
            union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
            novel = set() if trial["fold"] is None else set(run["dataset"]["folds"][trial["fold"]])
            classes = {
                "total": set(range(len(union))),
                "novel": novel,
                "base": set(range(len(union))) - novel,
            }
            ious = [100 * confusion[c, c] / union[c] for c in classes[metric] if union[c]]
            by_seed.setdefault(trial["seed"], []).append(np.mean(ious))
    return np.array([np.mean(by_seed[seed]) for seed in sorted(by_seed)])


def check_difference(row, values, baseline_values):
    interval = stats.ttest_rel(values, baseline_values).confidence_interval()
    assert interval.high - interval.low > 0
    actual = [
        row.total_miou_difference - row.total_miou_ci95,
        row.total_miou_difference + row.total_miou_ci95,
    ]
    assert actual == pytest.approx([interval.low, interval.high], abs=1e-4)


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_version_option_prints_the_package_version():
    assert run_verb("--version") == f"popseg {metadata.version('popseg')}\n"


def test_job_array_makes_one_row_and_counts_each_trial_once(sweep, compare):
    whole = sweep("whole")
    parts = [
        sweep("fold0", "folds=0"),
        sweep("fold1-pop", "folds=1", "methods=pop"),
        sweep("fold1-seeds", "folds=1", "seeds=1,2"),
        sweep("fold1-seed0", "folds=1", "seeds=0"),
    ]
    frame = compare(*parts, parts[0]).set_index("method")
    assert frame.index.tolist() == ["nearest_mean", "pop"]
    assert frame["trials"].tolist() == [6, 6]
    assert frame.loc["nearest_mean", "runs"].tolist() == ["fold0", "fold1-seeds", "fold1-seed0"]
    for method, row in frame.iterrows():
        expected = compute_seed_means(whole, method)
        assert [row.total_miou, row.total_miou_std] == pytest.approx([expected.mean(), expected.std(ddof=1)])
        assert f"{expected.mean():.2f} ± {expected.std(ddof=1):.2f}" in frame.attrs["output"]
    check_difference(frame.loc["nearest_mean"], *(compute_seed_means(whole, m) for m in frame.index))
    assert "inputs that differ" not in frame.attrs["output"]


def test_different_settings_are_never_pooled(sweep, compare, tmp_path):
    whole, changed = sweep("whole"), sweep("lr", "update.lr=0.3")
    frame = compare(changed, whole)
    # nearest_mean does not read update.lr, so its trials are the same in both directories.
    assert frame["method"].tolist() == ["nearest_mean", "pop", "pop"]
    assert frame["update.lr"].fillna(0).tolist() == [0, 0.3, 0.01]
    assert frame["is_baseline"].tolist() == [False, False, True]
    check_difference(frame.iloc[1], compute_seed_means(changed, "pop"), compute_seed_means(whole, "pop"))
    settings = pd.read_csv(
        tmp_path / "out/tables/comparison-settings.csv", usecols=["Setting", "Value", "Rows"]
    )
    assert settings.to_numpy().tolist() == [["update.lr", 0.3, 2], ["update.lr", 0.01, 3]]
    assert len(pd.read_parquet(tmp_path / "out/comparison-trials.parquet")) == 18


def test_grid_value_pools_with_the_same_setting_of_another_run(sweep, compare):
    grid = sweep("grid", "methods=pop", "folds=1", options=["--grid", "update.lr=0.3,0.01"])
    frame = compare(grid, sweep("fold0", "folds=0")).query("method == 'pop'")
    assert frame["update.lr"].tolist() == [0.3, 0.01]
    assert frame["is_baseline"].tolist() == [False, True]
    assert frame.iloc[1].total_miou == pytest.approx(compute_seed_means(sweep("whole"), "pop").mean())
    assert frame.iloc[0][["not_comparable", "unpaired_reason"]].tolist() == ["other folds"] * 2


def test_edited_external_method_is_another_row(sweep, compare, tmp_path):
    edited_file = tmp_path / METHOD_FILE.name
    edited_file.write_text(METHOD_FILE.read_text().replace("0.9", "0.5"))
    whole, edited = sweep("whole"), sweep("edited", f"methods={edited_file},pop")
    edited_file.unlink()
    frame = compare(whole, edited, "--baseline", f"{whole}:nearest_mean").query("method == 'nearest_mean'")
    assert frame["method_source"].nunique() == 2
    check_difference(frame.iloc[1], *(compute_seed_means(run, "nearest_mean") for run in (edited, whole)))


def test_supplied_base_models_pool_over_folds_unless_they_differ(sweep, compare, tmp_path):
    options = ["--base-model", sweep("whole")]
    parts = [sweep(f"supplied{n}", f"folds={n}", "methods=pop", "seeds=0", options=options) for n in (0, 1)]
    frame = compare(*parts)
    assert frame[["folds", "trials"]].to_numpy().tolist() == [[2, 2]]
    assert frame.total_miou[0] == pytest.approx(compute_seed_means(sweep("whole"), "pop")[0])

    retrained = shutil.copytree(parts[0], tmp_path / "retrained")
    manifest = retrained / "base" / read_run(retrained)["trials"][0]["base_key"] / "manifest.json"
    edit_json(manifest, lambda content: content["job"].update(imported_sha256="f" * 64))
    frame = compare(*parts, retrained)
    assert frame["trials"].tolist() == [2, 1]
    assert frame["base_model"][1] == "ffffffff"


def test_listed_supports_pool_only_if_the_lists_agree(sweep, compare, tmp_path):
    runs = []
    for seed in (0, 1):
        (lists := tmp_path / f"lists{seed}").mkdir()
        names = {n: next((sweep("whole") / "supports").glob(f"fold0*seed{n}*")).name for n in (0, 1)}
        shutil.copy(sweep("whole") / "supports" / names[seed], lists / names[0])
        runs.append(sweep(lists.name, "methods=pop", "folds=0", "seeds=0", f"data.support_lists={lists}"))
    frame = compare(*runs)
    assert frame["data.support_lists"].nunique() == 2
    assert frame["unpaired_reason"][1] == "other supports"
    assert str(tmp_path / "lists") not in frame.attrs["output"]


@pytest.mark.parametrize(
    ("assignments", "reason", "is_marked"),
    [
        (["update.min_area=1"], "other supports", False),
        (["update.lr=0.3", "seeds=5"], "other seeds", False),
        (["update.lr=0.3", "shots=2", "seeds=0"], "other shots", False),
        (["update.lr=0.3", "folds=1"], "other folds", True),
        (["data.val_images=6"], "other validation images", True),
        (INCREMENTAL_SETTINGS, "other protocol", True),
    ],
)
def test_unpaired_rows_give_the_reason(sweep, compare, tmp_path, assignments, reason, is_marked):
    whole, other = sweep("whole"), sweep(reason, "methods=pop", *assignments)
    frame = compare(whole, other, "--baseline", whole)
    row = frame.iloc[-1]
    assert (row.runs.tolist(), row.unpaired_reason, row.paired_seeds) == ([reason], reason, 0)
    assert np.isnan(row.total_miou_difference)
    assert frame["not_comparable"].dropna().tolist() == [reason] * is_marked
    table = pd.read_csv(tmp_path / "out/tables/comparison.csv")
    assert table.iloc[-1]["Method"] == "POP" + " (not comparable)" * is_marked
    assert table.iloc[-1].get("Not comparable") == (reason if is_marked else None)
    assert pd.read_csv(tmp_path / "out/tables/comparison-paired.csv").iloc[-1].dropna().iloc[-2] == reason
    if is_marked:
        assert (
            "**" not in (tmp_path / "out/tables/comparison.md").read_text().split("\n\n")[1].splitlines()[-1]
        )


def test_differences_use_the_common_seeds(sweep, compare):
    whole, fewer = sweep("whole"), sweep("lr-seeds", "methods=pop", "update.lr=0.3", "seeds=2,1")
    row = compare(whole, fewer).iloc[-1]
    assert row.paired_seeds == 2
    check_difference(row, compute_seed_means(fewer, "pop"), compute_seed_means(whole, "pop")[1:])


def test_incremental_run_is_compared_at_its_last_step(sweep, compare):
    run = sweep("other protocol", "methods=pop", *INCREMENTAL_SETTINGS)
    frame = compare(run)
    base, novel = (compute_seed_means(run, "pop", m, is_last_step=True).mean() for m in ("base", "novel"))
    assert novel > 0
    assert frame["trials"].tolist() == [4]
    assert frame.harmonic_of_means[0] == pytest.approx(stats.hmean([base, novel]))
    assert f"{stats.hmean([base, novel]):.2f} ±" in frame.attrs["output"]


def test_supervised_rows_pool_over_seeds_in_their_own_table(sweep, compare, tmp_path):
    runs = [
        sweep(
            f"linear{n}", "methods=linear", "folds=null", "shots=null", "update.optimizer=sgd", f"seeds={n}"
        )
        for n in (0, 1)
    ]
    row = compare(sweep("whole"), *runs).iloc[-1]
    assert row.is_baseline
    assert row.total_miou == pytest.approx(np.mean([compute_seed_means(run, "linear") for run in runs]))
    assert pd.read_csv(tmp_path / "out/tables/comparison-supervised.csv")["Seeds"].tolist() == [2]


def test_missing_trials_make_a_row_incomplete(sweep, compare, tmp_path):
    fold0 = sweep("fold0", "folds=0")
    unstarted = tmp_path / "unstarted"
    unstarted.mkdir()
    shutil.copy(sweep("fold1-pop", "folds=1", "methods=pop") / "run.json", unstarted)
    for other, count in ((unstarted, 3), (sweep("fold1-seed0", "folds=1", "seeds=0"), 4)):
        frame = compare(fold0, other)
        row = frame.query("method == 'pop'").squeeze()
        assert (row.complete, row.trials, row.planned) == (False, count, 6)
        assert np.isnan(row.total_miou)
        assert f"incomplete ({count}/6)" in frame.attrs["output"]
        assert frame["total_miou_difference"].isna().all()
    assert "has a finished trial" in run_verb("compare", unstarted, status=2)


def test_copies_of_a_trial_with_different_scores_are_reported(sweep, compare, tmp_path):
    whole = sweep("whole")
    copy = shutil.copytree(whole, tmp_path / "copy")
    assert "different scores" not in compare(whole, copy).attrs["output"]
    first, second = (copy / "scores" / trial["key"] / "scores.npz" for trial in read_run(copy)["trials"][:2])
    shutil.copy(second, first)
    frame = compare(whole, copy)
    assert "different scores for 1 trial" in frame.attrs["output"]
    assert frame.total_miou[0] == pytest.approx(compute_seed_means(whole, "nearest_mean").mean())


@pytest.mark.parametrize(
    ("baseline", "expected_row"),
    [("nearest_mean", 1), (str(METHOD_FILE), 1), ("pop", 3), ("lr", 2), ("./lr/", 2), ("lr:pop", 2)],
)
def test_baseline_option_selects_the_row(sweep, compare, monkeypatch, baseline, expected_row):
    sweep("lr", "update.lr=0.3")
    monkeypatch.chdir(sweep("whole").parent)
    frame = compare("lr", "whole", "--baseline", baseline)
    assert frame.query("is_baseline")["row"].tolist() == [expected_row]
    expected = frame["total_miou"] - frame["total_miou"][expected_row - 1]
    assert frame["total_miou_difference"].fillna(0).tolist() == pytest.approx(expected.tolist())


def test_format_1_directory_is_compared_without_pytorch(sweep, tmp_path):
    script = (
        "import sys\nfrom orchestrator.commands import main\ntry: main()\n"
        "finally: assert not {'torch', 'ray', 'matplotlib'} & sys.modules.keys()"
    )
    before = read_files(FORMAT_1_RUN)
    arguments = ["compare", FORMAT_1_RUN, sweep("whole"), "--baseline", FORMAT_1_RUN, "--out", tmp_path]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert read_files(FORMAT_1_RUN) == before
    frame = pd.read_parquet(tmp_path / "comparison.parquet")
    pop, mine = (compute_seed_means(FORMAT_1_RUN, method)[0] for method in ("pop", "pop-mine"))
    assert [frame.total_miou[0], frame.total_miou_difference[1]] == pytest.approx([pop, mine - pop])
    assert np.isnan(frame.total_miou_ci95[1])
    assert frame["not_comparable"].dropna().tolist() == ["other data set, other folds"] * 2


def test_run_directory_in_s3(sweep, compare, monkeypatch):
    local_runs = [sweep("fold0", "folds=0"), sweep("fold1-pop", "folds=1", "methods=pop")]
    s3 = MockS3(monkeypatch)
    try:
        for file, content in read_files(local_runs[1]).items():
            if file.suffix in (".json", ".npz"):
                (s3.run_directory / str(file.relative_to(local_runs[1]))).write_bytes(content)
        frame = compare(local_runs[0], s3.run_directory, "--baseline", f"{s3.run_directory}:pop")
    finally:
        s3.server.stop()
    expected = compute_seed_means(sweep("whole"), "pop").mean()
    assert frame.query("is_baseline")["total_miou"].tolist() == pytest.approx([expected])


def test_user_text_stays_text_in_every_format(sweep, compare, tmp_path):
    name = r"=1+1 | 50% \x{y}"
    run = shutil.copytree(sweep("lr", "update.lr=0.3"), tmp_path / name)
    edit_json(run / "run.json", lambda record: record["methods"]["nearest_mean"].update(label="@a&<b>"))
    compare(run, shutil.copytree(sweep("whole"), tmp_path / "whole"))
    with (tmp_path / "out/tables/comparison.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert (rows[0]["Method"], rows[1]["Runs"]) == ("'@a&<b>", f"'{name}")
    assert r"=1+1 \| 50% \\x{y}" in (tmp_path / "out/tables/comparison.md").read_text()
    if shutil.which("pdflatex") and shutil.which("pdftotext"):
        text = "".join(compile_latex(tmp_path / "out/tables/all.tex").split())
        assert all(part in text for part in (name.replace(" ", ""), "@a&<b>", "95%confidenceinterval"))


def test_output_replaces_only_its_own_unedited_files(sweep, compare, tmp_path):
    whole, tables = sweep("whole"), tmp_path / "out" / "tables"
    compare(whole, sweep("lr", "update.lr=0.3"))
    (tables / "comparison-settings.md").write_text("edited")
    assert len(compare(whole)) == 2
    assert [file.name for file in tables.glob("*settings*")] == ["comparison-settings.md"]
    (tables / "comparison.tex").write_text("edited")
    assert "comparison.tex is not popseg's" in run_verb("compare", whole, "--out", tables.parent, status=2)
    assert (tables / "comparison.tex").read_text() == "edited"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "is not a run directory"),
        (["http://example.invalid/run"], "is not a valid run directory"),
        (["--baseline", "popp"], "neither a compared method (pop, pop-mine)"),
        (["--baseline", ""], "neither a compared method"),
        (["--baseline", "other"], "neither a compared method"),
        (["--baseline", "run:ft"], "has no method 'ft'. It has pop, pop-mine"),
        (["--out", "run"], "would write into a run directory"),
        (["--out", "link/comparison"], "would write into a run directory"),
        (["--out", "other"], "would write into a run directory"),
        (["--out", "file"], "is a file"),
    ],
)
def test_invalid_arguments_exit_with_2(tmp_path, monkeypatch, arguments, message):
    for name in ("run", "other"):
        shutil.copytree(FORMAT_1_RUN, tmp_path / name)
    (tmp_path / "link").symlink_to("run")
    (tmp_path / "file").write_text("")
    monkeypatch.chdir(tmp_path)
    before = read_files(tmp_path)
    assert message in run_verb("compare", "run", *arguments, status=2)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: edit_json(run / "run.json", lambda r: r.update(format=99)), "Upgrade popseg"),
        (lambda run: edit_json(run / "run.json", lambda r: r.pop("dataset")), "damaged run.json"),
        (lambda run: next(run.glob("scores/17*/scores.npz")).write_text("x"), "is damaged"),
        (lambda run: shutil.rmtree(run / "base"), "manifest.json is missing"),
    ],
)
def test_damaged_run_directory_exits_with_2(tmp_path, damage, message):
    damage(run := shutil.copytree(FORMAT_1_RUN, tmp_path / "run"))
    assert message in run_verb("compare", FORMAT_1_RUN, run, status=2)
