"""The rules by which claims are judged. A value that is missing, or no values at all, never passes."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike


def most(outcomes: Iterable[object]) -> bool:
    """More than half."""
    found = [bool(one) for one in outcomes]
    return sum(found) > len(found) / 2


def every(outcomes: Iterable[object]) -> bool:
    found = [bool(one) for one in outcomes]
    return bool(found) and all(found)


def within(values: ArrayLike, targets: ArrayLike, tolerance: float) -> bool:
    return every(np.ravel(np.abs(np.asarray(values, float) - np.asarray(targets, float)) <= tolerance))


def most_above(values: Iterable[float], bound: float) -> bool:
    return most(value > bound for value in values)


def most_below(values: Iterable[float], bound: float) -> bool:
    return most(value < bound for value in values)


def in_order(found: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether `wanted` come one directly after another."""
    return any(list(found[at : at + len(wanted)]) == list(wanted) for at in range(len(found)))


def crossing(x: Sequence[float], y: Sequence[float], level: float) -> tuple[float, float] | None:
    """The neighbours between which `y` goes above `level`; None unless it does so once, and stays there."""
    above = [value > level for value in y]
    if np.isnan(y).any() or above != sorted(above) or above[0] or not above[-1]:
        return None
    return x[above.index(True) - 1], x[above.index(True)]
