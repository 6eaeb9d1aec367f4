"""`phasetrace export`: a run's rows as data, as a table for a paper, or in a tracker."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import phasetrace
from phasetrace.cli.options import Force, Json, Metrics, RunFolder, Trackers, option
from phasetrace.console import log, plural
from phasetrace.errors import InputError, warn

if TYPE_CHECKING:
    from phasetrace.runs.run import Run

# The formats of a table for a paper, by their names and by their files' extensions.
_FOR_PAPERS = {"latex": "latex", "tex": "latex", "markdown": "markdown", "md": "markdown"}


def export(
    folder: RunFolder,
    format: Annotated[
        str | None,
        option("--format NAME", "csv, json, jsonl, parquet, latex or markdown. Default: by --out's extension, or csv."),
    ] = None,
    out: Annotated[Path | None, option("--out FILE", "The file to write. Default: standard output.")] = None,
    metrics: Metrics = None,
    all_series: Annotated[
        bool, option("--all-series", "Include the rows of earlier settings and trainings, with a series column.")
    ] = False,
    steps: Annotated[bool, option("--steps", "Write the training log instead, with one row for each step.")] = False,
    force: Force = False,
    mirror: Trackers = None,
    json: Json = False,
) -> None:
    """Write a run's numbers as data, or as a table for a paper.

    CSV, JSON and Parquet have a row for each value. LaTeX and Markdown have a row for each checkpoint and a column for
    each metric, with 95% intervals.

    Examples:
        phasetrace export runs/mine --out rows.csv
        phasetrace export runs/mine --metric rankme --metric alpha --out table.tex
    """
    from phasetrace.outputs.output_file import OutputFile, input_files_of
    from phasetrace.outputs.tables import table_format, write_rows, write_table
    from phasetrace.runs.run import Run, outdated_warnings

    run = Run.open(folder)
    if mirror:
        if format or out or all_series or steps or json or metrics:
            raise InputError("--mirror copies the rows and the training log, and takes no other option.")

        phasetrace.Mirror(run, *mirror).copy()
        return
    wanted = "json" if json else (format or (out.suffix.lstrip(".") if out else "")).lower()
    if wanted in _FOR_PAPERS:
        if all_series or steps:
            raise InputError("--all-series and --steps are for data. Write CSV, JSON or Parquet for those.")
        _export_for_paper(run, _FOR_PAPERS[wanted], metrics or [], out, force)
        return
    if metrics:
        raise InputError("--metric chooses the columns of a LaTeX or Markdown table. Name one with --format or --out.")
    target = OutputFile(out, "rows", inputs=input_files_of(run), force=force) if out else None
    format = table_format(out or Path(), wanted)
    read_rows = run.steps if steps else run.rows
    rows = read_rows(all_series=all_series)
    for warning in outdated_warnings(run):
        warn(warning)
    if omitted := len(read_rows(all_series=True)) - len(rows):
        warn(f"Left out: {plural(omitted, 'row')} of earlier settings or weights. --all-series includes them.")
    if steps:
        if not rows:
            raise InputError(f"{folder} has no log of training steps. Leave out --steps for its measurements.")
        # Steps log different things, and a table needs the same columns in every row.
        columns = dict.fromkeys(name for step in rows for name in step)
        rows = [columns | step for step in rows]
    if target:
        log.info("Wrote %s to %s.", plural(len(rows), "row"), write_table(rows, target, format))
    elif format == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is not text. Name a file with --out.")
    else:
        write_rows(rows, sys.stdout.buffer, format)
        sys.stdout.buffer.flush()


def _export_for_paper(run: "Run", format: str, metrics: list[str], out: Path | None, force: bool) -> None:
    from phasetrace.outputs.output_file import OutputFile, input_files_of
    from phasetrace.report.paper.table import as_latex, as_markdown, checkpoint_table

    target = OutputFile(out, "table", inputs=input_files_of(run), force=force) if out else None
    table = checkpoint_table(run, metrics)
    if not table.rows:
        raise InputError("No checkpoint has a value of those metrics. Export CSV for values at other steps.")
    text = as_latex(table) if format == "latex" else as_markdown(table)
    if target:
        log.info("Wrote %s to %s.", plural(len(table.rows), "row"), target.write(text.encode()))
    else:
        print(text, end="")
