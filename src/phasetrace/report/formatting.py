"""How numbers, intervals, checkpoints and tables are written, on the page and in the terminal alike."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from phasetrace.analysis.traces import Point
from phasetrace.console import Table, amount, number
from phasetrace.runs.records import Row

_Item = TypeVar("_Item")

PHASE_TITLES = {"warmup": "Warm-up", "expansion": "Expansion", "compression": "Compression"}
METRIC_TITLES = {"rankme": "RankMe", "alpha": "alpha"}


def with_interval(row: Row | None) -> str:
    """Return a row's value with its interval, such as `0.500 (0.400 to 0.600)`, or an empty text for no row."""
    if row is None:
        return ""
    return number(row["value"]) + ("" if row["low"] is None else f" ({number(row['low'])} to {number(row['high'])})")


def significance_clause(low: float | None, high: float | None, significant: bool | None) -> str:
    """Return the words to follow a change, which say whether it exceeds its interval. With no interval, none."""
    if low is None or high is None:
        return ""
    low_text, high_text = (f"+{number(bound)}" if bound > 0 else number(bound) for bound in (low, high))
    return f", {'more than' if significant else 'within'} the uncertainty of the change ({low_text} to {high_text})"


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
