"""Tests that the LaTeX tables compile, fit their page and keep every cell."""

import csv
import random
import re
import shutil
import string
import subprocess
from collections import Counter
from unittest.mock import patch

import pytest

from orchestrator.report import write_report
from orchestrator.report.table import BLANK, TICK, Column, Number, Table, build_number_columns
from orchestrator.report.table_files import render_table_files
from tests.support import run_verb

pytestmark = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex, pdftotext"
)

CVPR_PREAMBLE = r"""\documentclass[10pt,twocolumn,letterpaper]{article}
\setlength{\textwidth}{6.875in}\setlength{\columnsep}{0.3125in}\setlength{\textheight}{8.875in}
\setlength{\oddsidemargin}{-0.1875in}\setlength{\topmargin}{-0.5in}
"""
PREAMBLES = {
    "cvpr-times": CVPR_PREAMBLE + r"\renewcommand{\rmdefault}{ptm}",
    "cvpr-computer-modern": CVPR_PREAMBLE,
    "article": r"\documentclass{article}",
    "article-12pt": r"\documentclass[12pt]{article}",
}
METRIC_NAMES = ["Base", "Novel", "Total"]
SPECIAL_TEXT = r"50% & $x_{1}^2$ \input{x} #~ [a]|*b* a--b \fi \else Ünï 猫"


def run_smoke_sweep(*arguments):
    """Runs a sweep through the command line, without the figures, which take longer than its jobs."""

    def write_tables_only(run_directory, **options):
        return write_report(run_directory, **options | {"with_figures": False})

    with patch("orchestrator.workflows.sweep.write_report", write_tables_only):
        run_verb("sweep", "--in-process", "--recipe", "smoke", "--set", "resources.cpus=1", *arguments)


def compile_latex(file):
    """Returns the text of the PDF, after checking that nothing exceeds its box or its page."""
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", file.name]
    result = subprocess.run(command, cwd=file.parent, capture_output=True, input=b"")
    log = file.with_suffix(".log").read_text(errors="replace")
    assert result.returncode == 0, log[-2000:]
    assert re.findall(r"(?:Overfull|Float too large|multiply defined|Missing character).*\n.*", log) == []
    return subprocess.check_output(["pdftotext", "-raw", file.with_suffix(".pdf"), "-"], text=True)


def compile_body(directory, page_name, body):
    if (
        page_name == "cvpr-times"
        and subprocess.run(["kpsewhich", "ptmr7t.tfm"], capture_output=True).returncode
    ):
        pytest.skip("needs the Times fonts")
    file = directory / f"{page_name}.tex"
    file.write_text(f"{PREAMBLES[page_name]}\n\\begin{{document}}\n{body}\n\\end{{document}}\n")
    return compile_latex(file)


def write_tables(directory, tables, caveat=""):
    (directory / "tables").mkdir()
    for path, content in render_table_files(tables, caveat).items():
        (directory / path).write_bytes(content)


def count_numbers(text):
    return Counter(re.findall(r"\d+\.\d\d", text))


def build_table(name, labels, groups, names=METRIC_NAMES, *, has_spread=True, **fields):
    rng = random.Random(name)
    number_columns = [column for group in groups for column in build_number_columns(group, names)]
    is_signed = "spread_name" in fields

    def draw_number():
        spread = rng.uniform(0, 20) if has_spread else float("nan")
        return Number(rng.uniform(-100 * is_signed, 100), spread, is_signed, best=rng.random() < 0.2)

    rows = [[label, *(draw_number() for _ in number_columns)] for label in labels]
    return Table(name, f"Table 1: The {name} table", [Column("Method"), *number_columns], rows, **fields)


def build_large_tables():
    long_label = "POP with a longer name (λ=0.001, τ=0.07, encoder.backbone=vit_base_patch16_dinov3.lvd1689m)"
    methods = ["POP", "Fine-tuning†", long_label, "W" * 90, SPECIAL_TEXT]
    shots = ["1-shot", "5-shot", "10-shot"]
    classes = [f"class {index}" for index in range(81)]
    settings = [Column(f"update.setting_{index}") for index in range(20)]
    notes = [f"Note {index}: {long_label} /{'directory/' * 20}." for index in range(40)]
    return [
        build_table("shots", methods, shots, notes=[SPECIAL_TEXT]),
        build_table("folds", methods * 9, [f"Fold {fold}" for fold in range(5)]),
        build_table("paired", [f"{m} − {long_label}" for m in methods], shots, spread_name="ci95"),
        build_table("voc", classes[:21], methods * 2, ["as base", "as novel"], has_spread=False),
        build_table("coco", classes, methods * 2, ["as base", "as novel"], has_spread=False),
        build_table("narrow", classes, [""], ["IoU"], notes=notes),
        build_table("one-group", methods, ["All"], classes[:21]),
        Table("text", long_label * 3, settings, [[TICK, BLANK, *methods * 3, "a", "b", "c"]] * 3),
        Table("empty", "No rows", [Column("Method")], []),
    ]


@pytest.mark.parametrize("page_name", PREAMBLES)
def test_large_tables_fit_the_page_and_keep_every_number(tmp_path, page_name):
    tables = build_large_tables()
    write_tables(tmp_path, tables, "A caveat that every float repeats. " * 6)
    text = compile_body(tmp_path, page_name, "".join(rf"\input{{tables/{t.name}}}\clearpage" for t in tables))
    numbers = [cell for table in tables for row in table.rows for cell in row if isinstance(cell, Number)]
    assert count_numbers(" ".join(map(str, numbers))) <= count_numbers(text)
    assert all(f"Note {index}:" in " ".join(text.split()) for index in range(40))
    assert len(re.findall(r"Table \d+:", text)) * 6 == " ".join(text.split()).count("A caveat")


@pytest.mark.parametrize("page_name", ["cvpr-times", "cvpr-computer-modern"])
def test_rows_of_any_character_fit_the_page(tmp_path, page_name):
    """Each table has one character, so that no narrow glyph compensates for an underestimated one."""
    characters = string.ascii_letters + string.punctuation + "0λτ±−×→†‡ΔÜíï猫" + TICK + BLANK
    columns = [Column("Label"), Column("Text")]
    rows = [[[" ".join([c * 4] * 40), c * 150]] for c in characters]
    tables = [Table(f"t{index}", "Title", columns, row) for index, row in enumerate(rows)]
    tables += [
        Table(f"u{i}", "Title", columns[:1] * 90, [[c * 3] * 90]) for i, c in enumerate(characters[::4])
    ]
    write_tables(tmp_path, tables)
    compile_body(tmp_path, page_name, "".join(rf"\input{{tables/{t.name}}}\clearpage" for t in tables))


def test_split_table_keeps_each_number_beside_its_labels(tmp_path):
    table = build_table("folds", [f"method{index}" for index in range(70)], [f"Fold {n}" for n in range(6)])
    write_tables(tmp_path, [table])
    printed, groups = {}, []
    for line in compile_latex(tmp_path / "tables/all.tex").splitlines():
        groups = re.findall(r"Fold \d", line) or groups
        if line.startswith("method"):
            values = re.findall(r"(\d+\.\d\d)\s*±\s*(\d+\.\d\d)", line)
            columns = [f"{group} {name}" for group in groups for name in METRIC_NAMES]
            printed |= {(line.split()[0], c): " ± ".join(v) for c, v in zip(columns, values, strict=True)}
    assert printed == {
        (row[0], column.full_name): str(cell)
        for row in table.rows
        for column, cell in zip(table.columns[1:], row[1:], strict=True)
    }


def test_table_with_more_floats_than_latex_can_defer_compiles(tmp_path):
    write_tables(tmp_path, [build_table("long", ["POP"] * 2600, [""], ["IoU"], has_spread=False)])
    text = compile_body(tmp_path, "cvpr-computer-modern", r"\input{tables/long}")
    assert text.count("POP") == 2600
    assert text.count("Table ") > 52


def test_float_spans_both_columns_only_if_it_needs_to(tmp_path):
    shots = ["1-shot", "5-shot", "10-shot"]
    write_tables(tmp_path, [build_table("a", ["POP"], shots[:1]), build_table("b", ["FT-Triplet*"], shots)])
    environments = re.findall(r"\\begin\{(table\*?|tabular)\}", (tmp_path / "tables/all.tex").read_text())
    assert environments == ["table", "tabular", "table*", "tabular"]


@pytest.mark.parametrize("suffix", ["", "-tabular"])
def test_confidence_interval_is_distinct_from_standard_deviation(tmp_path, suffix):
    columns = [Column("Method"), Column("Total", numeric=True)]
    paired = Table("paired", "Paired", columns, [["A", Number(-1.5, 0.25, signed=True)]], spread_name="ci95")
    write_tables(tmp_path, [paired, Table("scores", "Scores", columns, [["A", Number(60, 0.75)]])])
    paired_text, scores_text = (
        "".join(compile_body(tmp_path, "article", rf"\input{{tables/{name}{suffix}}}").split())
        for name in ("paired", "scores")
    )
    assert "−1.50[±0.25][±]:halfthe95%confidenceinterval" in paired_text
    assert "60.00±0.75" in scores_text
    assert "confidence" not in scores_text


@pytest.mark.parametrize("suffix", ["", "-tabular"])
def test_special_characters_stay_text(tmp_path, suffix):
    text = SPECIAL_TEXT + "\n\\undefined"
    table = Table("t", text, [Column("a"), Column(text, text)], [["[x]", text], ["*", "-"]], [text])
    write_tables(tmp_path, [table], text)
    printed = "".join(compile_body(tmp_path, "article", rf"\input{{tables/t{suffix}}}").split())
    for part in ("50%&", r"\input{x}", "[a]|*b*", "a--b", r"\fi\else", "[U+732B]", r"\undefined"):
        assert printed.count(part) == (3 if suffix else 6), part


@pytest.fixture(scope="module")
def tables_directory(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("latex")
    options = ["--methods", "pop,ft", "--folds", "0", "--shots", "1,2,3", "--seeds", "0,1"]
    run_smoke_sweep(*options, "--out", run_directory)
    return run_directory / "tables"


def test_sweep_writes_a_two_column_document_with_labels(tables_directory, tmp_path):
    text = compile_latex(tmp_path / (tables_directory / "all.tex").copy_into(tmp_path).name)
    assert "Table 1: Generalized few-shot segmentation" in text
    assert not re.search(r"Table \d+: Table", text)
    log = (tmp_path / "all.log").read_text(errors="replace")
    assert all(part in log for part in (r"\textwidth=496.85", r"\textheight=641.39", r"\columnsep=22.58"))
    labels = re.findall(r"\\newlabel\{tab:([^:}]+)\}", (tmp_path / "all.aux").read_text())
    assert sorted(labels) == sorted(file.stem for file in tables_directory.glob("*.csv"))


@pytest.mark.parametrize("page_name", PREAMBLES)
def test_sweep_tables_fit_the_page(tables_directory, tmp_path, page_name):
    shutil.copytree(tables_directory, tmp_path / "tables")
    names = [file.stem for file in tables_directory.glob("*.csv")]
    assert {"table1", "paired", "folds", "classes-1shot"} <= set(names)
    inputs = [rf"\input{{tables/{name}}}\input{{tables/{name}-tabular}}\par" for name in names]
    compile_body(tmp_path, page_name, r"\onecolumn" + "".join(inputs))
    compile_body(tmp_path, page_name, "".join(rf"\input{{tables/{name}}}" for name in names))


def test_sweep_tabular_fits_a_float_with_the_users_caption(tables_directory, tmp_path):
    (tables_directory / "table1-tabular.tex").copy_into(tmp_path)
    body = r"\begin{table*}\centering\input{table1-tabular}\caption{Mine}\end{table*}"
    text = compile_body(tmp_path, "cvpr-computer-modern", body)
    assert re.findall(r"Table \d+: .*", text) == ["Table 1: Mine"]
    with (tables_directory / "table1.csv").open(encoding="utf-8", newline="") as stream:
        expected = count_numbers(" ".join(cell for row in csv.reader(stream) for cell in row))
    assert expected.total() == 36
    assert count_numbers(text) == expected
