"""Renders the report's files."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jinja2
import yaml

from orchestrator import __version__
from orchestrator.planning.support_lists import format_list_name
from orchestrator.report import details, formats
from orchestrator.report.all_trials import load_all_trials
from orchestrator.report.axes import format_exact_value
from orchestrator.report.base_stage import build_base_stage_tables
from orchestrator.report.frames import Results, load_results
from orchestrator.report.notes import build_caveat, get_run_notes
from orchestrator.report.paired import build_paired_tables
from orchestrator.report.paper_tables import build_paper_tables
from orchestrator.report.published import build_published_tables
from orchestrator.report.search import build_search_tables
from orchestrator.report.stages import build_time_tables, load_stage_records
from orchestrator.report.steps import build_step_table, summarize_steps
from orchestrator.report.table import Table
from orchestrator.report.table_files import render_table_files
from orchestrator.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from orchestrator.report.rendering import RenderedFigure


def render_files(
    run_directory: RunDirectory, *, with_figures: bool = True, baseline: str | None = None
) -> dict[str, bytes]:
    """Returns the content of each report file by its path relative to `run_directory`."""
    results = load_results(run_directory)
    paired_tables = build_paired_tables(results, baseline)  # First, because it validates `baseline`.
    times, curves = load_stage_records(results)
    steps = summarize_steps(results) if results.planned["step"].notna().any() else None
    main_tables = build_search_tables(results.run) + build_paper_tables(results)
    sections = {
        "Results": main_tables
        + ([] if steps is None else [build_step_table(results, steps)])
        + details.build_one_way_tables(results)
        + details.build_best_on_validation_tables(results),
        "Paired differences": paired_tables,
        "Published figures": build_published_tables(results),
        "Base stage": build_base_stage_tables(results),
        "By fold": details.build_fold_tables(results),
        "By class": details.build_class_tables(results),
        "Time": build_time_tables(results, times),
    }
    caveat, notes = build_caveat(results), get_run_notes(results)
    frames = {"all-trials": load_all_trials(results), "times": times, "curves": curves, "steps": steps}
    files = results.render_parquet() | _render_support_lists(results)
    files |= {
        f"{name}.parquet": frame.to_parquet(index=False)
        for name, frame in frames.items()
        if frame is not None
    }
    files |= render_table_files([table for section in sections.values() for table in section], caveat)

    figures = []
    if with_figures:
        from orchestrator.report.figures import draw_figures  # Imports matplotlib.

        figures = draw_figures(results, curves, steps)
    for figure in figures:
        files |= {f"figures/{figure.name}.png": figure.png, f"figures/{figure.name}.pdf": figure.pdf}
    files["report.html"] = _render_page(results, sections, figures).encode()
    summary = "\n\n".join(
        filter(None, [*map(formats.render_text, main_tables), "\n".join([caveat, *notes]).strip()])
    )
    return files | {"tables/summary.txt": summary.encode()}


def _render_page(
    results: Results, sections: Mapping[str, Sequence[Table]], figures: Sequence[RenderedFigure]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    run, grid = results.run, results.run.get("grid") or {}
    settings = run["settings"] | ({"grid": grid} if grid else {})
    if method_settings := run.get("method_settings"):
        settings |= {"per_method": method_settings}

    def format_setting(key: str, value: str) -> str:
        return ", ".join(map(format_exact_value, grid.get(key, [value])))

    return environment.get_template("report.html.j2").render(
        run=run,
        backbone=format_setting("encoder.backbone", settings["encoder"]["backbone"]),
        precision=format_setting("precision", run["precision"]),
        axis_keys=results.axis_keys,
        finished_count=results.trials["is_last_step"].sum(),
        planned_count=results.planned["is_last_step"].sum(),
        caveat=build_caveat(results),
        notes=get_run_notes(results),
        sections={title: section for title, section in sections.items() if section},
        figures=figures,
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        version=__version__,
    )


def _render_support_lists(results: Results) -> dict[str, bytes]:
    """Returns the support lists by path. Lists that differ from the first method's go in a subdirectory."""
    files: dict[str, bytes] = {}
    for trial in results.trials[results.trials["is_last_step"]].dropna(subset="shot").itertuples():
        name = format_list_name(trial.fold, trial.shot, trial.seed)
        content = "\n".join([*trial.support_ids, ""]).encode()
        if files.setdefault(f"supports/{name}", content) != content:
            files[f"supports/{trial.method}/{name}"] = content
    return files
