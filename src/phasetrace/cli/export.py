import sys
from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.console import counted, log
from phasetrace.errors import InputError, warn


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="csv, json, jsonl or parquet. Default: by --out's extension, or csv."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    all_series: Annotated[
        bool,
        typer.Option("--all-series", help="Include earlier settings and earlier trainings, with a series column."),
    ] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Write a training's log instead: a row a step.")] = False,
    force: options.Force = False,
    mirror: options.Mirror = None,
    json: options.Json = False,
) -> None:
    """Write a run's measurements as a table, or copy them to a tracker."""
    from phasetrace.outputs.tables import format_of, write_rows, write_table
    from phasetrace.outputs.targets import Target, sources_of
    from phasetrace.runs.run import Run, outdated

    opened = Run.open(run)
    if mirror:
        if format or out or all_series or steps or json:
            raise InputError("--mirror copies the rows and the log of steps, and takes no other option.")
        from phasetrace.runs.tracker_sync import Mirror

        Mirror(opened, *mirror).copy()
        return
    target = Target(out, "rows", inputs=sources_of(opened), force=force) if out else None
    format = format_of(out or Path(), "json" if json else format and format.lower())
    read = opened.steps if steps else opened.rows
    rows = read(all_series=all_series)
    for caution in outdated(opened):
        warn(caution)
    if earlier := len(read(all_series=True)) - len(rows):
        warn(f"Left out: {counted(earlier, 'row')} of earlier settings or weights. --all-series includes them.")
    if steps:
        if not rows:
            raise InputError(f"{run} has no log of training steps.")
        columns = dict.fromkeys(name for step in rows for name in step)
        rows = [columns | step for step in rows]
    if target:
        log.info("Wrote %s to %s.", counted(len(rows), "row"), write_table(rows, target, format))
    elif format == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is not text. Name a file with --out.")
    else:
        write_rows(rows, sys.stdout.buffer, format)
        sys.stdout.buffer.flush()
