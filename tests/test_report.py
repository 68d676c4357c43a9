"""Tests of the metrics, the Parquet files and the report."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import confusion_matrix, jaccard_score, recall_score

from orchestrator.config.method_record import MethodRecord, list_table_rows
from orchestrator.config.methods import describe_builtin_methods
from orchestrator.evaluation import metrics
from orchestrator.report import write_report
from orchestrator.report.frames import load_results
from orchestrator.report.paired import build_paired_tables, compute_t_critical_value
from orchestrator.report.paper_tables import build_paper_tables
from orchestrator.report.published import build_published_tables, read_published_sources
from orchestrator.report.table import BLANK
from orchestrator.storage.run_directory import RunDirectory
from tests.report_support import read_table
from tests.support import run_command, run_stages, write_voc

SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    r"50% & $x_{1}^2$ \input{x} #~",
    "[a]|*b*",
    "Ünï 猫",
]


@pytest.fixture(scope="module")
def reported_run(tmp_path_factory):
    """Returns a run directory on shapes with every row type, and class names that require escaping."""
    run_directory = tmp_path_factory.mktemp("report")
    excluded_methods = ("ft-triplet", "capl", "bam", "pfenet", "canet", "diam", "bcm")
    records = describe_builtin_methods()
    methods = sorted(records, key=lambda name: "1" not in records[name].tables)  # Rows follow this order.
    assignments = [
        f"methods={','.join(name for name in methods if name not in excluded_methods)}",
        "folds=0,1",
        "shots=1,5",
        "seeds=0,1,2",
        "tau=0.07,0.2",
    ]
    assignments += ["per_method.ft.update.steps=40", "per_method.ft.update.lr=0.05"]
    run_stages(
        run_directory,
        *assignments,
        "base.steps=30",
        "base.lr=0.02",
        "update.optimizer=adamw",
        "update.snapshots=1",
    )
    edit_run_record(
        run_directory,
        lambda record: record["dataset"]["classes"].__setitem__(slice(1, 6), SPECIAL_CHARACTER_NAMES),
    )
    write_report(RunDirectory(run_directory))
    return run_directory


def edit_run_record(run_directory, mutate):
    record = json.loads((run_directory / "run.json").read_text())
    mutate(record)
    (run_directory / "run.json").write_text(json.dumps(record))


@given(st.integers(0, 1000))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.integers(5, size=300), rng.integers(1, 6, size=300)  # Class 6 has an empty union.
    counts = metrics.count_class_pixels(confusion_matrix(truth, predicted, labels=range(7)))
    assert metrics.average_classes(metrics.compute_iou(counts)) == pytest.approx(
        100 * jaccard_score(truth, predicted, average="macro")
    )
    recall = recall_score(truth, predicted, labels=range(5), average="macro")
    assert metrics.average_classes(metrics.compute_accuracy(counts)) == pytest.approx(100 * recall)


def test_trial_metrics_match_confusion_matrices(reported_run):
    results = load_results(RunDirectory(reported_run))
    trial = results.trials.query("method == 'ft' and fold == 1").iloc[-1]
    confusion = results.read_arrays(trial.key)["confusion"][-1]
    truth, predicted = (np.repeat(axis.ravel(), confusion.ravel()) for axis in np.indices(confusion.shape))
    iou = 100 * jaccard_score(truth, predicted, average=None)
    base, novel = np.delete(iou, [2, 5, 10]).mean(), iou[[2, 5, 10]].mean()
    assert novel > 0
    assert [trial.base_miou, trial.novel_miou, trial.total_miou] == pytest.approx([base, novel, iou.mean()])
    assert trial.harmonic_miou == pytest.approx(stats.hmean([base, novel]))
    assert results.classes.query("key == @trial.key")["iou"].tolist() == pytest.approx(iou)
    assert len(set(trial.support_ids)) == 15


def compute_seed_means(run_directory, query, metric):
    return pd.read_parquet(run_directory / "trials.parquet").query(query).groupby("seed")[metric].mean()


def test_tables_report_mean_and_std_of_per_seed_fold_means(reported_run):
    rows = [row["Method"] for row in read_table(reported_run, "table1")]
    assert rows == [
        "POP (λ=10)",
        "POP† (λ=10)",
        "FT*",
        "PANet*",
        "POP-Mine",
        "POP+RT (λ=0.1, τ=0.07)",
        "POP+RT (λ=0.1, τ=0.2)",
        "POP, fixed",
        "POP-Adapt (λ=10)",
    ]
    for name, row, method in [("table1", 2, "ft"), ("table3", 2, "pop-pro-ort"), ("table4", 2, "pop-rs")]:
        cells, seeds = (
            read_table(reported_run, name)[row],
            compute_seed_means(reported_run, f"method == '{method}' and shot == 5", "total_miou"),
        )
        assert (cells["5-shot Total"], cells["5-shot Total std"]) == (
            f"{seeds.mean():.2f}",
            f"{seeds.std(ddof=1):.2f}",
        )
        assert "mean nothing" in cells["Note"]
    assert [(row["RL"], row["RS"]) for row in read_table(reported_run, "table4")] == [
        ("", ""),
        ("✓", ""),
        ("", "✓"),
        ("✓", "✓"),
    ]
    accuracy = compute_seed_means(reported_run, "method == 'op'", "macc").mean()
    assert read_table(reported_run, "fixed-table1")[1]["mAcc"] == f"{accuracy:.2f}"
    assert "Selected on validation Total" in read_table(reported_run, "best-on-validation")[0]


def test_paired_differences_match_scipy_paired_t_test(reported_run):
    (row,) = [row for row in read_table(reported_run, "paired") if row["Difference"] == "FT* − POP (λ=10)"]
    ft, pop = (
        compute_seed_means(reported_run, f"method == '{method}' and shot == 1", "total_miou")
        for method in ("ft", "pop")
    )
    low, high = stats.ttest_rel(ft, pop).confidence_interval()
    assert float(row["1-shot Total"]) == pytest.approx((low + high) / 2, abs=0.006)
    assert float(row["1-shot Total ci95"]) == pytest.approx((high - low) / 2, abs=0.006)


@pytest.mark.parametrize("degrees_of_freedom", [0, 1, 2, 4, 29, 1000])
def test_t_critical_value_matches_scipy(degrees_of_freedom):
    expected = stats.t.ppf(0.975, degrees_of_freedom)
    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, rel=1e-5, nan_ok=True)


def test_table_rows_are_stably_sorted_by_reversed_ticks():
    ticks = {"both": [True, True], "second": (False, True), "z": [True, False], "a": (True, False)}
    methods = {name: MethodRecord(name, tables={"4": row}) for name, row in ticks.items()}
    assert list_table_rows("4", methods | {"other": MethodRecord("Other")}) == ["z", "a", "second", "both"]


def copy_with_renamed_methods(reported_run, tmp_path, new_names, **fields):
    """Returns a copy of the run with only the methods in `new_names`, renamed, and `fields` in run.json."""
    run_directory = shutil.copytree(reported_run, tmp_path / "run")

    def rename_methods(record):
        trials = [trial for trial in record["trials"] if trial["method"] in new_names]
        record["trials"] = [trial | {"method": new_names[trial["method"]]} for trial in trials]
        record["departures"] = {name: [] for name in new_names.values()}
        record.update(fields)

    edit_run_record(run_directory, rename_methods)
    return RunDirectory(run_directory)


def test_report_uses_recorded_method_metadata_and_escapes_it(reported_run, tmp_path):
    label = r"=<b>$\x{$|&"
    copy = copy_with_renamed_methods(
        reported_run,
        tmp_path,
        {"pop": "custom", "ft": "ft"},
        methods={"custom": MethodRecord(label, note="<i>note", priority=-1)._asdict()},
        method_settings={"custom": {"custom.margin": 0.25}},
    )
    assert label in write_report(copy)
    assert read_table(copy.path, "table1")[0]["Method"] == f"'{label} (λ=10)"
    assert read_table(copy.path, "paired")[0]["Difference"] == f"FT* − {label} (λ=10)"
    assert r"=\<b\>\$\\x{\$\|\&" in (copy.path / "tables/table1.md").read_text()
    assert r"\$\textbackslash{}x\{\$\textbar{}\&" in (copy.path / "tables/table1.tex").read_text()
    page = (copy.path / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;i&gt;note" in page
    assert "per_method:\n  custom:\n    custom.margin: 0.25" in page


def test_unrecorded_methods_are_labelled_by_name(reported_run, tmp_path):
    results = load_results(copy_with_renamed_methods(reported_run, tmp_path, {"ft": "few", "op": "full"}))
    assert results.methods["full"] == MethodRecord("full", few_shot=False)
    labels = {result.name: [row[0] for row in result.rows] for result in build_paper_tables(results)}
    assert labels == {"table1": ["few"], "table1-supervised": ["full"]}


def test_custom_method_joins_ablation_table(reported_run, tmp_path):
    methods = {"custom": MethodRecord("Custom", tables={"4": [True, False]})._asdict()}
    new_names = {"pop-pro-ort-res": "pop-pro-ort-res", "pop-rl": "pop-rl", "ft": "custom"}
    results = load_results(copy_with_renamed_methods(reported_run, tmp_path, new_names, methods=methods))
    assert build_paper_tables(results)[-1].rows[-1][:3] == ["Custom", "✓", BLANK]
    assert any(row[0].startswith("Custom − PRO+ORT+RES") for row in build_paired_tables(results)[0].rows)


def test_report_marks_incomplete_cells_of_running_sweep(reported_run, tmp_path):
    run_directory = shutil.copytree(reported_run, tmp_path / "run")
    first = pd.read_parquet(reported_run / "trials.parquet")["key"][0]
    (run_directory / "scores" / first / "manifest.json").unlink()
    with RunDirectory(run_directory).acquire_lock():
        result = run_command(
            "report",
            run_directory,
            verb=[sys.executable, "-c", "from orchestrator.commands import main; main()"],
        )
    assert result.returncode == 0
    assert read_table(run_directory, "table1")[0]["1-shot Base"] == "incomplete (5/6)"
    assert (
        read_table(run_directory, "table1")[0]["5-shot Base"]
        == read_table(reported_run, "table1")[0]["5-shot Base"]
    )
    assert "This sweep is incomplete" in (run_directory / "report.html").read_text()
    shutil.rmtree(run_directory / "scores")
    assert "incomplete (0/6)" in write_report(RunDirectory(run_directory))


def test_published_totals_agree_with_their_rows_or_have_an_erratum():
    for source in read_published_sources():
        errata = {(e["dataset"], e["method"], e["shot"]): e["total"] for e in source.get("errata", ())}
        for dataset, (base, novel) in {"voc": (16, 5), "coco": (61, 20)}.items():
            for method, scores in source.get(dataset, {}).items():
                for shot in scores:
                    implied = np.average(
                        scores[shot][:2], weights=None if "protocol" in source else [base, novel]
                    )
                    assert errata.get((dataset, method, shot), scores[shot][2]) == pytest.approx(
                        implied, abs=0.06
                    )


def test_published_difference_requires_same_dataset_and_recipe(tmp_path):
    run_directory = tmp_path / "run"
    run_stages(
        run_directory,
        "dataset=voc",
        f"data_root={write_voc(tmp_path / 'data')}",
        "methods=pop,ft",
        "folds=0,1,2,3",
    )

    def read_rows():
        return {
            (row[0], row[2]): row
            for row in build_published_tables(load_results(RunDirectory(run_directory)))[0].rows
        }

    assert read_rows()["POP", "POP paper"][9:] == [BLANK] * 3 + [
        "not the whole benchmark; smoke recipe, not paper"
    ]
    assert read_rows()["BAM", "POP paper"][6:12] == [BLANK] * 6
    results = load_results(RunDirectory(run_directory))
    known = replace(results, methods={name: results.methods[name] for name in ("pop", "ft")})
    assert {row[0] for row in build_published_tables(known)[0].rows} == {"POP", "FT*"}
    edit_run_record(
        run_directory,
        lambda record: (record.update(recipe="paper"), record["dataset"].update(benchmark=True)),
    )
    pop = read_rows()["POP", "POP paper"]
    assert pop[9].value == pytest.approx(pop[6].value - 73.92)
    assert read_rows()["POP", "POP release"][9] == read_rows()["FT*", "POP paper"][9] == BLANK
    edit_run_record(run_directory, lambda record: record["departures"].update(pop=["base.epochs"]))
    assert read_rows()["POP", "POP paper"][9:] == [BLANK] * 3 + ["settings changed"]


def test_csv_and_markdown_escape_class_names(reported_run):
    assert [row["Class"] for row in read_table(reported_run, "classes-1shot")[1:6]] == [
        n.replace("=", "'=") for n in SPECIAL_CHARACTER_NAMES
    ]
    rows = [
        line
        for line in (reported_run / "tables/classes-1shot.md").read_text().splitlines()
        if line.startswith("|")
    ]
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1
    assert r"\<script\>" in rows[3]


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex, pdftotext"
)
def test_latex_compiles_and_escapes_class_names(reported_run, tmp_path):
    latex = ["pdflatex", "-halt-on-error", "-no-shell-escape", f"-output-directory={tmp_path}", "all.tex"]
    result = subprocess.run(
        latex, cwd=reported_run / "tables", capture_output=True, text=True, errors="replace", input=""
    )
    assert result.returncode == 0, result.stdout[-2000:]
    assert "Overfull" not in result.stdout
    assert "Float too large" not in result.stdout
    text = subprocess.check_output(["pdftotext", tmp_path / "all.pdf", "-"], text=True)
    assert all(
        part in text for part in (SPECIAL_CHARACTER_NAMES[0], "50% &", r"\input{x}", "[a]|*b*", "[U+732B]")
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [1366, 375])
def test_html_report_is_self_contained_and_fits_viewport(reported_run, tmp_path, width):
    from playwright.sync_api import sync_playwright

    page_path = shutil.copy(reported_run / "report.html", tmp_path)
    with sync_playwright() as playwright:
        offline_flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_flags)
        page = browser.new_page(viewport={"width": width, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{page_path}")
        assert [url for url in requests if not url.startswith("data:")] == [f"file://{page_path}"]
        assert page.locator("script").count() == 0
        assert (
            page.locator("#classes-1shot tbody td:first-child").all_inner_texts()[1:6]
            == SPECIAL_CHARACTER_NAMES
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 8
        assert page.locator("#table3").is_visible()
        browser.close()
