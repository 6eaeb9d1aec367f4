"""Printing for every command. Results go to standard output; progress, warnings and errors to standard error.

Control characters in users' text are escaped, so that they cannot act on the terminal.
"""

import io
import json
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from phasetrace import keys
from phasetrace.console import Table, log, printable
from phasetrace.distributed import process_group
from phasetrace.errors import PhasetraceWarning


class _StderrHandler(logging.Handler):
    """A logging handler that writes to whatever `sys.stderr` is at the time, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def terminal_logging(*, silent: bool) -> Iterator[None]:
    """Show progress, and each warning once, on standard error.

    `silent` hides results and warnings instead. It is for the ranks other than 0 of a distributed launch.
    """
    if silent:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore", category=PhasetraceWarning):
            yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    handler, level, seen = _StderrHandler(), log.level, set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            print_diagnostic("warning", str(message))

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="always", category=PhasetraceWarning):
            warnings.showwarning = show_warning
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def mirror_to_trackers(run: Path, trackers: Sequence[str] | None) -> AbstractContextManager[object]:
    """Return a context in which the run's new rows are also logged to the trackers that --mirror names, if any."""
    if not (trackers and process_group().is_main):
        return nullcontext()
    from phasetrace.runs.tracker_sync import Mirror

    return Mirror(run, *trackers)


def print_diagnostic(level: str, message: str) -> None:
    """Print a message on standard error, after its level: "error" or "warning"."""
    print(f"{level}: {printable(message)}", file=sys.stderr, flush=True)


def print_json(rows: Iterable[Any]) -> None:
    """Print the rows as one JSON list."""
    print(json.dumps(list(rows), indent=1))


def print_lines(lines: Iterable[str]) -> None:
    """Print each string on its own line, with control characters escaped."""
    for line in lines:
        print(printable(line), flush=True)


def print_table(table: Table) -> None:
    """Print a table at its full width, whatever the terminal's: a number that is cut or wrapped is easily misread."""
    if not table.rows:
        return
    rows = [[printable(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(padded).rstrip())
    print(f"{table.footnote}\n" if table.footnote else "")


def print_rows(rows: Sequence[dict[str, Any]], json: bool) -> None:
    """Print the rows of a grading or a judging as JSON, or as a table with one on each line.

    The table leaves out breakdowns such as `sampled:long`, and shows pass@k only for the powers of two and the largest
    k. So it is not for the rows of a user's own measure, whose variants and metrics can mean anything.
    """
    from phasetrace.report.formatting import with_interval, without_empty_columns
    from phasetrace.runs.checkpoint_labels import short_names
    from phasetrace.runs.records import Checkpoint

    if json:
        print_json(rows)
        return
    rows = [row for row in rows if not keys.is_breakdown(row["variant"])]
    ks = [keys.parse_pass_at(row["metric"]) for row in rows]
    largest_k = max(filter(None, ks), default=None)
    rows = [row for row, k in zip(rows, ks, strict=True) if k is None or k == largest_k or k.bit_count() == 1]
    labels = [name for name in ("checkpoint", "measure", "variant") if len({row[name] for row in rows}) > 1]
    names = short_names([Checkpoint(address) for address in dict.fromkeys(row["checkpoint"] for row in rows)])
    rows = [row | {"checkpoint": names[row["checkpoint"]]} for row in rows]
    cells = [[*(row[name] for name in labels), row["metric"], with_interval(row), f"{row['n']:,}"] for row in rows]
    print_table(without_empty_columns([*map(str.capitalize, labels), "Metric", "Value (95%)", "Count"], cells))
