"""Correlate two curves over checkpoints, with a test that allows for their autocorrelation."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, special, stats

from phasetrace.stats.arrays import Floats

MIN_POINTS = 4
# With fewer, one jump that both curves share cannot be told from many changes that they share.
MIN_TESTED = 10
SIGNIFICANCE = 0.05
_NEGLIGIBLE = 1e-9
# The width, in checkpoints, of the window that gives a change its usual size.
_WINDOW = 2.0
# A short series has no freedom to spare for waves, and too few changes for a shared trend to add up.
_CHANGES_WITHOUT_WAVES, _CHANGES_PER_WAVE, _MAX_WAVES = 22, 3, 100


def correlation(
    first: ArrayLike, second: ArrayLike, *, ranks: bool, trend: ArrayLike | None = None, times: ArrayLike | None = None
) -> tuple[float, float] | None:
    """Return Pearson's r of two curves, or with `ranks` Spearman's, and a p-value; or None if r is undefined.

    With a `trend`, r is the partial correlation: that of what a straight line in the trend leaves of each. `times` are
    the checkpoints' rising steps or tokens, and are evenly spaced if left out.

    Two unrelated curves often have a large r, so the p-value is that of their prewhitened changes. It is two-sided, and
    1 where those go against the sign of r, or where there are fewer than `MIN_TESTED` points.
    """
    columns = [np.asarray(column, float) for column in (first, second, *([] if trend is None else [trend]))]
    if len(columns[0]) < MIN_POINTS + len(columns[2:]) or not np.isfinite(columns).all():
        return None
    x, y, *control = [stats.rankdata(column) for column in columns] if ranks else columns
    residuals = [_unit_residuals(curve, [np.ones(len(x)), *control])[0] for curve in (x, y)]
    if residuals[0] is None or residuals[1] is None:
        return None
    r = float(np.clip(residuals[0] @ residuals[1], -1, 1))
    if len(x) < MIN_TESTED:
        return r, 1.0
    order = np.arange(len(x), dtype=float)
    clock = order if times is None else np.asarray(times, float)
    drifts = [np.diff(column) for column in (order, clock, log_time(clock), *columns[2:])]
    r_of_changes, p = _test_of_changes(columns[0], columns[1], drifts)
    return r, p if r_of_changes * r > 0 else 1.0


def log_time(times: ArrayLike) -> Floats:
    """Return the logarithms of steps or tokens, with 0 put at half of the smallest positive one."""
    values = np.asarray(times, float)
    return np.log(np.where(values > 0, values, min(values[values > 0], default=2) / 2))


def _slow_waves(size: int) -> list[Floats]:
    """Return cosines that can follow a smooth trend, which a change's neighbours cannot in a noisy curve."""
    count = min((size - _CHANGES_WITHOUT_WAVES) // _CHANGES_PER_WAVE, _MAX_WAVES)
    return [np.cos(np.pi * wave * (np.arange(size) + 0.5) / size) for wave in range(1, count + 1)]


def _test_of_changes(first: Floats, second: Floats, drifts: list[Floats]) -> tuple[float, float]:
    """Return the correlation of the prewhitened changes, and a t-test's p-value at their effective number."""
    waves = _slow_waves(len(first) - 1)
    (x, x_fitted), (y, y_fitted) = (_prewhitened(curve, drifts + waves) for curve in (first, second))
    if x is None or y is None:
        return 0.0, 1.0
    r, size = float(x @ y), len(x)
    # The variance of r grows where both curves make their large changes at the same places,
    uneven = max(1.0, size * float(np.square(x * y).sum()))
    # and, by Bartlett's formula, where both are still autocorrelated.
    lags = range(1, min(size // 4, int(10 * math.log10(size))) + 1)
    serial = max(1.0, 1 + 2 * sum(float(x[lag:] @ x[:-lag]) * float(y[lag:] @ y[:-lag]) for lag in lags))
    # The waves cost more than their number, since they also spread one large change over its neighbours in both curves.
    freedom = (size - max(x_fitted, y_fitted) - len(waves) / 3) / (uneven * serial) - 1
    return r, float(special.betainc(freedom / 2, 0.5, max(_NEGLIGIBLE, 1 - r * r))) if freedom > 0 else 1.0


def _prewhitened(curve: Floats, drifts: list[Floats]) -> tuple[Floats | None, int]:
    """Return the part of each change that the drifts and its two neighbours do not predict, as `_unit_residuals` does.

    Each is divided by the usual size of a change in that place. The neighbours take out a trend of any smooth shape,
    and the reversals that noise in a measurement makes.
    """
    changes = np.diff(curve)
    turns = np.pad(np.square(np.diff(changes)), 1, "edge")
    if not turns.any():
        return None, 0
    variances = ndimage.gaussian_filter1d(turns[1:] + turns[:-1], _WINDOW)
    # The floor gives a stretch that is exactly flat a finite weight.
    weights = (variances + 1e-6 * turns.mean()) ** -0.5
    padded = np.pad(changes, 1, "reflect")
    return _unit_residuals(changes * weights, [column * weights for column in (*drifts, padded[2:] + padded[:-2])])


def _unit_residuals(values: Floats, columns: list[Floats]) -> tuple[Floats | None, int]:
    """Return the least-squares residuals at length 1, or None if they vanish, and the number of terms fitted."""
    basis = np.column_stack([column / (np.linalg.norm(column) or 1) for column in columns])
    coefficients, _, fitted, _ = np.linalg.lstsq(basis, values, rcond=_NEGLIGIBLE)
    rest = values - basis @ coefficients
    size = np.linalg.norm(rest)
    return (rest / size if size > _NEGLIGIBLE * np.linalg.norm(values) else None), int(fitted)
