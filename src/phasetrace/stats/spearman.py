"""Spearman's rank correlation over items, plain or partial, with bootstrap intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

RESAMPLES = 1000
_CELLS_AT_ONCE = 2**20
_ALMOST_ONE = 1 - 1e-6
_NEGLIGIBLE_VARIANCE = 1e-9


def resampled_spearman(
    first: ArrayLike, second: ArrayLike, controls: Sequence[ArrayLike] = ()
) -> tuple[float, NDArray[np.float64]]:
    """Return the correlation with the `controls` held fixed, and its value in each bootstrap resample.

    A value is NaN where the correlation is undefined. The resamples depend only on the number of items, so those of two
    models on the same items are paired.
    """
    levels = [np.unique(np.asarray(values), return_inverse=True)[1] for values in (first, second, *controls)]
    size, generator, resampled = len(levels[0]), np.random.default_rng(0), []
    for start in range(0, RESAMPLES, rows := max(1, _CELLS_AT_ONCE // size)):
        samples = generator.integers(size, size=(min(rows, RESAMPLES - start), size))
        resampled.append(_partial_correlations(levels, samples))
    return float(_partial_correlations(levels, np.arange(size)[None])[0]), np.concatenate(resampled)


def correlation_estimate(value: float, resampled: NDArray[np.float64], n: int) -> dict[str, Any]:
    """Return a correlation's `value`, `n`, and 95% bounds `low` and `high` from its resampled values.

    The interval is normal on Fisher's z scale, which covers more truly than the resamples' percentiles do.
    """
    centre, transformed = (np.arctanh(np.clip(r, -_ALMOST_ONE, _ALMOST_ONE)) for r in (value, resampled))
    low, high = _bounds(float(centre), transformed)
    if low is not None and high is not None:
        low, high = min(value, math.tanh(low)), max(value, math.tanh(high))
    return {"value": value, "low": low, "high": high, "n": n}


def change_estimate(change: float, resampled_changes: NDArray[np.float64], candidates: int = 1) -> dict[str, Any]:
    """Return the 95% bounds `low` and `high` of a change in a correlation, from its resampled values.

    For a change that was picked from several `candidates`, the interval is widened by Bonferroni's rule.
    """
    return dict(zip(("low", "high"), _bounds(change, resampled_changes, candidates), strict=True))


def _bounds(centre: float, resampled: NDArray[np.float64], candidates: int = 1) -> tuple[float | None, float | None]:
    """Return a normal interval with the resamples' standard deviation, or Nones if over 5% of them are undefined."""
    defined = resampled[np.isfinite(resampled)]
    if len(defined) < 0.95 * len(resampled):
        return None, None
    margin = float(ndtri(1 - 0.025 / candidates) * defined.std(ddof=1))
    return centre - margin, centre + margin


def _partial_correlations(levels: list[NDArray[Any]], samples: NDArray[Any]) -> NDArray[np.float64]:
    """Return the partial rank correlation of the first two `levels` in each row of `samples`.

    `levels` has each variable's values as integers from 0, and `samples` has item indices, of shape (resamples, items).
    """
    ranks = np.stack([_centred_ranks(column[samples], int(column.max()) + 1) for column in levels], axis=1)
    products = ranks @ ranks.transpose(0, 2, 1)
    initial = np.diagonal(products, axis1=1, axis2=2).copy()
    # One control at a time is regressed out. One that repeats the others has no variance left, and is skipped.
    for control in range(2, len(levels)):
        residual, along = products[:, control, control], products[:, control]
        has_variance = residual > _NEGLIGIBLE_VARIANCE * initial[:, control]
        scale = np.divide(1, residual, out=np.zeros_like(residual), where=has_variance)
        products = products - along[:, :, None] * along[:, None, :] * scale[:, None, None]
    variances = np.diagonal(products, axis1=1, axis2=2)[:, :2]
    defined = (variances > _NEGLIGIBLE_VARIANCE * initial[:, :2]).all(axis=1)
    scale_product = np.sqrt(np.where(defined, variances.prod(axis=1), np.nan))
    return np.asarray(np.clip(products[:, 0, 1] / scale_product, -1, 1), np.float64)


def _centred_ranks(levels: NDArray[Any], count: int) -> NDArray[np.float64]:
    """Return the ranks within each row, less their mean. Ties share their mean rank. It counts, with no sort."""
    cells = levels + count * np.arange(len(levels))[:, None]
    tallies = np.bincount(cells.ravel(), minlength=count * len(levels)).reshape(-1, count)
    return np.asarray((tallies.cumsum(axis=1) - tallies / 2 - levels.shape[1] / 2).ravel()[cells], np.float64)
