"""Renders tables in every file format."""

from collections.abc import Sequence

from orchestrator.report import formats, latex
from orchestrator.report.table import Table


def render_table_files(tables: Sequence[Table], caveat: str) -> dict[str, bytes]:
    """Returns the content of each table file by its path, which starts with `tables/`."""
    files = {"tables/all.tex": latex.render_document(tables, caveat)}
    for table in tables:
        for suffix, render in (
            (".md", formats.render_markdown),
            (".csv", formats.render_csv),
            (".tex", latex.render_floats),
            ("-tabular.tex", latex.render_bare_tabulars),
        ):
            files[f"tables/{table.name}{suffix}"] = render(table, caveat)
    return {path: text.encode() for path, text in files.items()}
