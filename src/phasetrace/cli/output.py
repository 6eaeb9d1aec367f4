"""Results go to standard output; progress, warnings and errors to standard error. Users' text stays text."""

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

from phasetrace.console import Table, log, printable
from phasetrace.distributed import process_group
from phasetrace.errors import PhasetraceWarning


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def speaking(*, aloud: bool = True) -> Iterator[None]:
    """In a launch, only the first process speaks aloud."""
    if not aloud:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore", category=PhasetraceWarning):
            yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    handler, level, said = _ToStandardError(), log.level, set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            complain("warning", str(message))

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="always", category=PhasetraceWarning):
            warnings.showwarning = show
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def mirroring(run: Path, trackers: Sequence[str] | None) -> AbstractContextManager[object]:
    if not (trackers and process_group().is_main):
        return nullcontext()
    from phasetrace.runs.tracker_sync import Mirror

    return Mirror(run, *trackers)


def complain(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)


def print_json(rows: Iterable[Any]) -> None:
    print(json.dumps(list(rows), indent=1))


def print_sentences(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(printable(sentence), flush=True)


def print_previews(previews: Sequence[Any], *, aside: bool = False) -> None:
    """`aside` sends them to standard error, where standard output is JSON."""
    from phasetrace.sweep.prompt_preview import LEGEND

    lines = ["", *(line for one in previews for line in one.lines()), LEGEND] * bool(previews)
    with redirect_stdout(sys.stderr) if aside else nullcontext():
        print_sentences(lines)


def print_table(table: Table) -> None:
    """At full width, whatever the terminal's: a number that is cut or folded is easily misread."""
    if not table.rows:
        return
    rows = [[printable(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )
    print(f"{table.footnote}\n" if table.footnote else "")


def print_rows(rows: Iterable[dict[str, Any]]) -> None:
    """Measurements, one a line. Of pass@k, only the powers of two and the largest k."""
    from phasetrace.report.sections.geometry_findings import shown
    from phasetrace.report.sections.geometry_tables import without_empty_columns

    found = [row for row in rows if ":" not in row["variant"]]
    ks = {row["metric"]: int(row["metric"][5:]) for row in found if row["metric"].startswith("pass@")}
    found = [row for row in found if (k := ks.get(row["metric"], 1)).bit_count() == 1 or k == max(ks.values())]
    labels = [name for name in ("checkpoint", "measure", "variant") if len({row[name] for row in found}) > 1]
    cells = [[*(row[name] for name in labels), row["metric"], shown(row), f"{row['n']:,}"] for row in found]
    print_table(without_empty_columns([*map(str.capitalize, labels), "Metric", "Value (95%)", "Count"], cells))
