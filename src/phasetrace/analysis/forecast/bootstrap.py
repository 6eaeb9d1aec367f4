"""The Bayesian bootstrap over problems (Rubin, 1981), which gives a forecast its intervals.

A "resampled" array has 1 + RESAMPLES entries along its first axis: the value for the samples as they are, and then the
value under each random weighting of the problems.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

RESAMPLES = 400


def resampled_sums(values: Array) -> Array:
    """Sum an array of shape (problems, ...) over its problems, and return shape (1 + RESAMPLES, ...).

    The weights are the same at every call, so that all parts of one resample belong together.
    """
    generator, flat = np.random.default_rng(0), values.reshape(len(values), -1).astype(float)
    sums = [flat.sum(axis=0), *(generator.exponential(size=len(flat)) @ flat for _ in range(RESAMPLES))]
    return np.reshape(sums, (-1, *values.shape[1:]))


def estimate(values: Array) -> dict[str, Any]:
    """Return the `value`, and the 95% bounds `low` and `high`, of a resampled number. An infinite one becomes None."""
    low, high = np.quantile(values[1:], [0.025, 0.975], method="inverted_cdf")
    parts = {"value": values[0], "low": min(low, values[0]), "high": max(high, values[0])}
    return {name: float(value) if np.isfinite(value) else None for name, value in parts.items()}


def ratio(numerator: Array, denominator: Array, otherwise: Any = 0.0) -> Array:
    """Divide two arrays, giving `otherwise` wherever the denominator is not positive."""
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), otherwise)
