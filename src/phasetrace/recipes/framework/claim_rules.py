"""The rules by which claims are judged. A value that is NaN, or an empty list of values, never passes."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


def most(outcomes: Iterable[object]) -> bool:
    """Return whether more than half of the outcomes are true."""
    passes = list(map(bool, outcomes))
    return sum(passes) > len(passes) / 2


def four_in_five(outcomes: Iterable[object]) -> bool:
    """Return whether at least four fifths of the outcomes are true."""
    passes = list(map(bool, outcomes))
    return bool(passes) and 5 * sum(passes) >= 4 * len(passes)


def clearly_above(differences: Sequence[float], least: float) -> bool:
    """Return whether the seeds' differences have a mean over `least`, and a 95% interval that lies above 0."""
    if len(differences) < 2:
        return False
    margin = stdtrit(len(differences) - 1, 0.975) * np.std(differences, ddof=1) / len(differences) ** 0.5
    return bool(np.mean(differences) > max(least, margin))


def every(outcomes: Iterable[object]) -> bool:
    """Return whether all of the outcomes are true. Unlike `all`, it is false if there are none."""
    passes = list(map(bool, outcomes))
    return bool(passes) and all(passes)


def within(values: ArrayLike, targets: ArrayLike, tolerance: float) -> bool:
    """Return whether every value is at most `tolerance` from its target. The two are broadcast together."""
    return every(np.ravel(np.abs(np.asarray(values, float) - np.asarray(targets, float)) <= tolerance))


def most_above(values: Iterable[float], bound: float) -> bool:
    """Return whether more than half of the values are above `bound`."""
    return most(value > bound for value in values)


def most_below(values: Iterable[float], bound: float) -> bool:
    """Return whether more than half of the values are below `bound`."""
    return most(value < bound for value in values)


def in_order(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether the items of `pattern` occur in `names`, each directly after the one before."""
    return any(list(names[start : start + len(pattern)]) == list(pattern) for start in range(len(names)))


def crossing(x: Sequence[float], y: Sequence[float], level: float) -> tuple[float, float] | None:
    """Return the neighbouring `x` between which `y` rises above `level`, or None unless it does so once and stays."""
    above = [value > level for value in y]
    if np.isnan(y).any() or above != sorted(above) or above[0] or not above[-1]:
        return None
    return x[above.index(True) - 1], x[above.index(True)]


def describe_crossing(between: tuple[float, float] | None) -> str:
    """Put the result of `crossing` into words, for a claim."""
    return f"between {between[0]} and {between[1]}" if between else "no single switch"
