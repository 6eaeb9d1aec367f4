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
        str | None, typer.Option(metavar="NAME", help="csv, json or parquet. Default: by --out's extension, or csv.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    all_series: Annotated[
        bool, typer.Option("--all-series", help="Include rows made under earlier settings, with a series column.")
    ] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Write a training's log instead: a row a step.")] = False,
    mirror: options.Mirror = None,
    json: options.Json = False,
) -> None:
    """Write a run's measurements as a table, or copy them to a tracker."""
    from phasetrace.runs.export import encode_rows, export_rows
    from phasetrace.runs.run import Run, outdated

    opened = Run.open(run)
    if mirror:
        if format or out or all_series or steps or json:
            raise InputError("--mirror copies the rows and the log of steps, and takes no other option.")
        from phasetrace.runs.mirroring import Mirror

        Mirror(opened, *mirror).copy()
        return
    rows = opened.rows(all_series=all_series)
    for caution in outdated(opened):
        warn(caution)
    if earlier := len(opened.rows(all_series=True)) - len(rows):
        warn(f"Left out: {counted(earlier, 'row')} made under earlier settings. --all-series includes them.")
    if steps:
        logged = opened.steps()
        if not logged:
            raise InputError(f"{run} has no log of training steps.")
        columns = dict.fromkeys(name for step in logged for name in step)
        rows = [columns | step for step in logged]
    format = "json" if json else format and format.lower()
    if out:
        log.info("Wrote %s to %s.", counted(len(rows), "row"), export_rows(rows, out, format=format))
    elif format == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is not text. Name a file with --out.")
    else:
        sys.stdout.buffer.write(encode_rows(rows, format or "csv"))
        sys.stdout.buffer.flush()
