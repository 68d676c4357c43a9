"""Compares the results of several run directories."""

from collections.abc import Sequence

from orchestrator.report.compare.comparison import build_comparison
from orchestrator.report.compare.locations import check_output_directory, name_locations, normalize_location
from orchestrator.report.compare.parquet import render_parquet_files
from orchestrator.report.compare.sources import read_source
from orchestrator.report.compare.tables import TABLE_NAME, build_tables, merge_caveats
from orchestrator.report.formats import render_text
from orchestrator.report.table_files import render_table_files
from orchestrator.storage.outputs import FileDigestRegistry
from orchestrator.storage.run_directory import RunDirectory


def compare_runs(runs: Sequence[str], baseline: str | None = None, out: str | None = None) -> str:
    """Returns the comparison of `runs` as text and, if `out` is given, writes its files there."""
    locations = name_locations(runs)
    output_directory = None if out is None else normalize_location(out)
    if output_directory:
        check_output_directory(output_directory, list(locations.values()))
    sources = [read_source(name, RunDirectory(location)) for name, location in locations.items()]
    comparison = build_comparison(sources, baseline)
    tables, caveat = build_tables(comparison), merge_caveats(comparison)
    paragraphs = [*("\n".join([render_text(table), *table.notes]) for table in tables), caveat]
    if output_directory:
        files = render_parquet_files(comparison) | render_table_files(tables, caveat)
        registry = FileDigestRegistry(output_directory)
        previous_names = {name for name in registry.list_names() if name.startswith(f"tables/{TABLE_NAME}")}
        registry.remove_files(previous_names - files.keys())
        registry.write_files(files)
        paragraphs.append(f"Comparison: {output_directory}")
    return "\n\n".join(filter(None, paragraphs))
