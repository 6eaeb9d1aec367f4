"""How numbers, intervals, checkpoints and tables are written, on the page and in the terminal alike."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from phasetrace.analysis.paired_change import excludes_zero, is_clear_change
from phasetrace.analysis.traces import Point
from phasetrace.console import Table, amount, interval_decimals, number, rounded
from phasetrace.runs.records import Row

_Item = TypeVar("_Item")

PHASE_TITLES = {"warmup": "Warm-up", "expansion": "Expansion", "compression": "Compression"}
METRIC_TITLES = {"rankme": "RankMe", "alpha": "alpha"}


class Change(Protocol):
    """Two values of one metric. `low` and `high` bound their difference at 95%, if that is known."""

    @property
    def before(self) -> float: ...
    @property
    def after(self) -> float: ...
    @property
    def low(self) -> float | None: ...
    @property
    def high(self) -> float | None: ...


def with_interval(row: Row | None) -> str:
    """Return a row's value with its interval, such as `0.50 (0.40 to 0.60)`, or an empty text for no row."""
    if row is None:
        return ""
    if row["low"] is None:
        return number(row["value"])
    return "{} ({} to {})".format(*rounded([row["value"], row["low"], row["high"]], row["low"], row["high"]))


def supported(row: Row | None) -> str:
    """Return a row's value alone, with the digits that its interval supports, or an empty text for no row.

    With no interval it keeps four digits, which a loss or a CKA near 1 needs. For RankMe, see `digits_like`.
    """
    return rounded([row["value"]], row["low"], row["high"])[0] if row else ""


def signed_with_interval(value: float, low: float | None, high: float | None, label: str = "") -> str:
    """Return a difference with its interval, such as `+2.2 (+0.9 to +3.5)`. `label` opens the brackets."""
    if low is None or high is None:
        return rounded([value], None, None, signed=True)[0]
    texts = rounded([value, low, high], low, high, signed=True)
    if excludes_zero(low, high):
        # A number that is rounded to 0 would hide on which side of 0 the interval lies.
        texts = [
            text if text.strip("0.") else f"{exact:+.1g}" for text, exact in zip(texts, (value, low, high), strict=True)
        ]
    return "{} ({label}{} to {})".format(*texts, label=label)


def _is_clear(change: Change) -> bool | None:
    return is_clear_change(change.before, change.after, change.low, change.high)


def two_levels(change: Change) -> list[str]:
    """Format the values before and after a change. Its paired interval is narrow, but makes neither more exact."""
    levels = [change.before, change.after]
    by_interval, usual = rounded(levels, change.low, change.high), list(map(number, levels))
    hides_change = _is_clear(change) and usual[0] == usual[1]
    return by_interval if hides_change or len("".join(by_interval)) < len("".join(usual)) else usual


def describe_change(name: str, change: Change) -> str:
    """Return a clause such as `RankMe rises from 29.6 to 31.8: +2.2 (95% interval +0.9 to +3.5)`.

    Only a change beyond its interval rises or falls. One with no interval gets no verdict either way.
    """
    before, after = two_levels(change)
    if interval_decimals(change.low, change.high) is None and not _is_clear(change):
        return f"{name} stays at {after}" if before == after else f"{name} goes from {before} to {after}"
    difference = signed_with_interval(change.after - change.before, change.low, change.high, "95% interval ")
    if not _is_clear(change):
        return f"{name} shows no clear change from {before}: {difference}"
    return f"{name} {'rises' if change.after > change.before else 'falls'} from {before} to {after}: {difference}"


def phase_boundary(best: float, low: float, high: float) -> str:
    """Return a phase's start or end, with its range in brackets if it is uncertain."""
    return amount(best) if low == high else f"{amount(best)} ({amount(low)} to {amount(high)})"


def shortened(text: str, length: int) -> str:
    """Return a text without its middle if it is too long. The end is kept, since that is where an answer is."""
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"


def evenly_spaced(points: Sequence[_Item], most: int = 8) -> list[_Item]:
    """Return at most this many of the checkpoints, the first and last among them, for a view that cannot show all."""
    return [
        points[index] for index in sorted({round(index) for index in np.linspace(0, len(points) - 1, most) if points})
    ]


def marked_name(point: Point) -> str:
    """Return a checkpoint's name for a table, with a dagger if it is a stale copy."""
    return f"{point.name} †" if point.stale else point.name


def stale_footnote(points: Sequence[Point]) -> str:
    """Return the footnote that explains the dagger, if any of these checkpoints has one."""
    return "† A stale copy of another checkpoint." if any(point.stale for point in points) else ""


def without_empty_columns(header: Sequence[str], rows: list[list[str]], footnote: str = "") -> Table:
    """Return a table of only those columns in which some row has a text."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return Table([header[column] for column in used], [[row[column] for column in used] for row in rows], footnote)
