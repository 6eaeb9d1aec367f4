"""Format text and numbers for people, and show progress on standard error."""

import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("phasetrace")

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# An interval that needs more decimals than this is as good as none, as between two copies of one model.
_MOST_DECIMALS = 6


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, to be printed on a terminal or put in the report."""

    header: list[str]
    rows: list[list[str]]
    footnote: str = ""


def printable(text: str) -> str:
    """Return the text with an escape for each character that would move the cursor, recolour or reverse a line."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float) -> str:
    """Format a metric's value with about four significant digits, and with an exponent only if it is extreme."""
    size = abs(value)
    if size >= 1e6 or 0 < size < 1e-3:
        return f"{value:.3g}"
    return f"{value:,.{0 if size >= 1000 else 1 if size >= 100 else 2 if size >= 10 else 3}f}"


def three_digits(value: float) -> str:
    """Format a value that is known to a few percent, such as RankMe, where its interval is not at hand."""
    if 0 < abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


def digits_like(value: float, row: Mapping[str, Any] | None) -> str:
    """Format a value with the digits that a row's interval supports, or with three if there is no interval."""
    low, high = (row.get("low"), row.get("high")) if row else (None, None)
    return three_digits(value) if interval_decimals(low, high) is None else rounded([value], low, high)[0]


def rounded(values: Sequence[float], low: float | None, high: float | None, *, signed: bool = False) -> list[str]:
    """Format values with the digits of an interval: one of its margin, or two if the first is a 1."""
    decimals = interval_decimals(low, high)
    if decimals is None:
        return [f"+{number(value)}" if signed and value > 0 else number(value) for value in values]
    # Adding 0.0 turns a negative zero into a plain one.
    shown = [round(value, decimals) + 0.0 for value in values]
    return [f"{value:{'+' if signed and value else ''},.{max(decimals, 0)}f}" for value in shown]


def interval_decimals(low: float | None, high: float | None) -> int | None:
    """Return the number of decimals that an interval supports, or None if there is no usable interval."""
    if low is None or high is None or not 0 < high - low < 1e6:
        return None
    decimals = -math.floor(math.log10(float(f"{(high - low) / 4:.3g}")))
    return decimals if decimals <= _MOST_DECIMALS else None


def amount(value: float) -> str:
    """Format a count of steps or tokens, as in `512`, `143,000`, `2.1M` and `300B`."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if value >= unit * 0.9995:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:,.0f}" if value == round(value) else f"{value:g}"


def byte_size(count: float) -> str:
    """Format a number of bytes in decimal units, as in `1.5 GB`."""
    for unit, suffix in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {suffix}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours, whichever suits it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def upper_first(text: str) -> str:
    """Make the first letter a capital. Unlike `str.capitalize`, this leaves a later `RankMe` as it is."""
    return text[:1].upper() + text[1:]


def plural(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or the plural, as in `1 step` and `1,000 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_and(names: Sequence[str], limit: int = 4) -> str:
    """Join names as in `a and b`. A list that is well over `limit` is cut, as in `a, b, c, d and 7 more`."""
    shown = [*names[:limit], f"{len(names) - limit} more"] if len(names) > limit + 1 else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


class StatusLine:
    """A line of progress. On a terminal it is overwritten in place, and elsewhere it is logged now and then."""

    def __init__(self, seconds_between_lines: float = 30) -> None:
        self._seconds_between_lines = seconds_between_lines
        self._live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._last_line = time.monotonic()

    def show(self, line: str) -> None:
        """Replace the status with this line. An empty line clears it."""
        if self._live:
            print(f"\r\x1b[K{line}\r", end="", file=sys.stderr, flush=True)
        elif line and time.monotonic() - self._last_line > self._seconds_between_lines:
            self.keep(line)

    def keep(self, line: str) -> None:
        """Log a line that stays on the screen."""
        self.show("")
        self._last_line = time.monotonic()
        log.info("%s", line)


class Progress:
    """Shows which of `total` items of similar size is being worked on, and estimates the time that remains."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._started = time.monotonic()
        self._line = StatusLine()

    @contextmanager
    def item(self, label: str, finished: int) -> Iterator[None]:
        """Announce an item, and show what `report_progress` is told inside the block.

        `finished` counts the items that are already done, including those of other workers.
        """

        def remaining(share: float) -> str:
            return time_left(self._started, (finished + share) / self._total)

        def show(share: float) -> None:
            self._line.show(f"  {share:.0%} of the forward passes{remaining(share)}" if share < 1 else "")

        self._line.keep(f"[{finished + 1}/{self._total}] {printable(label)}{remaining(0)}")
        try:
            with _reporting_to(show):
                yield
        finally:
            self._line.show("")


def time_left(started: float, share: float) -> str:
    """Return a suffix such as ` (about 5 min left)`, for work begun at `started` by `time.monotonic`.

    `share` is how much of the work is done. While that is 0, the suffix is empty.
    """
    return f" (about {duration((time.monotonic() - started) * (1 - share) / share)} left)" if share > 0 else ""


_reporter: ContextVar[Callable[[float], None]] = ContextVar("progress_reporter", default=lambda share: None)


def report_progress(share: float) -> None:
    """Report what share of the current item is done. It does nothing if no progress is being shown."""
    _reporter.get()(share)


def progress_between(start: float, end: float) -> AbstractContextManager[None]:
    """Map the progress that is reported inside the block, from 0 to 1, to this part of the current item."""
    outer = _reporter.get()
    return _reporting_to(lambda share: outer(start + share * (end - start)))


@contextmanager
def _reporting_to(reporter: Callable[[float], None]) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
