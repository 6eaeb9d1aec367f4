"""Estimate means and shares with 95% intervals, where one unit, such as a problem, may contribute several values.

Each estimate is a dictionary with a row's `value`, `low`, `high` and `n`.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

_Z = float(ndtri(0.975))


def mean_estimate(sums: ArrayLike, counts: ArrayLike) -> dict[str, Any]:
    """Estimate the mean Σ sums / Σ counts, with a t-interval that treats each entry as an independent unit.

    With fewer than two units, `low` and `high` are None.
    """
    value, variance, units, n = _ratio(sums, counts)
    if units < 2:
        return {"value": value, "low": None, "high": None, "n": n}
    margin = float(stdtrit(units - 1, 0.975) * np.sqrt(variance))
    return {"value": value, "low": value - margin, "high": value + margin, "n": n}


def nonnegative_mean_estimate(sums: ArrayLike, counts: ArrayLike) -> dict[str, Any]:
    """Return `mean_estimate` for a length, a loss or the like, whose interval must not reach below 0."""
    estimate = mean_estimate(sums, counts)
    if estimate["low"] is not None:
        # Rounding can leave a divergence of nothing just under 0.
        estimate["low"] = max(estimate["low"], min(0.0, estimate["value"]))
    return estimate


def share_estimate(hits: ArrayLike, counts: ArrayLike) -> dict[str, Any]:
    """Estimate the share Σ hits / Σ counts with Wilson's interval. Each entry is an independent unit.

    A unit's trials may be correlated, so the interval uses the number of independent trials that would give the
    variance seen between units.
    """
    value, variance, units, n = _ratio(hits, counts)
    trials = float(np.clip(value * (1 - value) / variance, units, n)) if variance > 0 else units
    centre = (value + _Z**2 / (2 * trials)) / (1 + _Z**2 / trials)
    margin = _Z * float(np.sqrt(value * (1 - value) / trials + (_Z / (2 * trials)) ** 2)) / (1 + _Z**2 / trials)
    low, high = (0.0 if value == 0 else centre - margin), (1.0 if value == 1 else centre + margin)
    return {"value": value, "low": low, "high": high, "n": n}


def ratio_change_estimate(before: tuple[ArrayLike, ArrayLike], after: tuple[ArrayLike, ArrayLike]) -> dict[str, Any]:
    """Estimate the paired change between two means over the same units, each given as (sums, counts).

    A unit's count may differ between the two, so the interval is by the delta method.
    """
    values, errors = [], []
    for sums, counts in (before, after):
        numerators, denominators = np.asarray(sums, float), np.asarray(counts, float)
        values.append(numerators.sum() / denominators.sum())
        errors.append((numerators - values[-1] * denominators) / denominators.mean())
    return mean_estimate(values[1] - values[0] + errors[1] - errors[0], np.ones(len(errors[0])))


def _ratio(sums: ArrayLike, counts: ArrayLike) -> tuple[float, float, int, int]:
    """Return Σ sums / Σ counts, its variance, the number of units that have any values, and the number of values."""
    numerators, denominators = np.asarray(sums, float), np.asarray(counts, float)
    value, units = numerators.sum() / denominators.sum(), int(np.count_nonzero(denominators))
    variance = ((numerators - value * denominators) ** 2).sum() / denominators.sum() ** 2 * units / max(1, units - 1)
    return float(value), float(variance), units, int(denominators.sum())


def paired_estimate(before: ArrayLike, after: ArrayLike) -> dict[str, Any]:
    """Estimate the mean change between two sets of scores, from 0 to 1, on the same problems.

    As in Agresti and Min's interval, half a problem is added for each kind of outcome, so that no change among few
    problems does not look certain. Those outcomes are scaled to the smallest step in which a score moves.
    """
    first, second = np.asarray(before, float), np.asarray(after, float)
    changes, scores = second - first, np.concatenate([first, second])
    step = 1.0 if np.isin(scores, (0, 1)).all() else float(np.abs(changes).max() or scores[scores > 0].min())
    count = len(changes) + 2
    centre = changes.sum() / count
    margin = float(stdtrit(count, 0.975) * np.sqrt((changes**2).sum() + step**2 - count * centre**2) / count)
    value = float(changes.mean())
    low, high = min(value, max(-1.0, centre - margin)), max(value, min(1.0, centre + margin))
    return {"value": value, "low": float(low), "high": float(high), "n": len(changes)}
