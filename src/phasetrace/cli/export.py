"""`phasetrace export`: a run's rows as CSV, JSON or Parquet, or in a tracker."""

import sys
from pathlib import Path
from typing import Annotated

import phasetrace
from phasetrace.cli.options import Force, Json, RunFolder, Trackers, option
from phasetrace.console import log, plural
from phasetrace.errors import InputError, warn


def export(
    folder: RunFolder,
    format: Annotated[
        str | None, option("--format NAME", "csv, json, jsonl or parquet. Default: by --out's extension, or csv.")
    ] = None,
    out: Annotated[Path | None, option("--out FILE", "The file to write. Default: standard output.")] = None,
    all_series: Annotated[
        bool, option("--all-series", "Include the rows of earlier settings and trainings, with a series column.")
    ] = False,
    steps: Annotated[bool, option("--steps", "Write the training log instead, with one row for each step.")] = False,
    force: Force = False,
    mirror: Trackers = None,
    json: Json = False,
) -> None:
    """Write a run's measurements as a table, or copy them to TensorBoard or Weights & Biases."""
    from phasetrace.outputs.output_file import OutputFile, input_files_of
    from phasetrace.outputs.tables import table_format, write_rows, write_table
    from phasetrace.runs.run import Run, outdated_warnings

    run = Run.open(folder)
    if mirror:
        if format or out or all_series or steps or json:
            raise InputError("--mirror copies the rows and the training log, and takes no other option.")

        phasetrace.Mirror(run, *mirror).copy()
        return
    target = OutputFile(out, "rows", inputs=input_files_of(run), force=force) if out else None
    format = table_format(out or Path(), "json" if json else format and format.lower())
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
