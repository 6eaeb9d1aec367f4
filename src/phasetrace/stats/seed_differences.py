"""Estimate the difference between two groups of runs, against the spread between their seeds."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def seed_margin(before: Sequence[float], after: Sequence[float]) -> float | None:
    """Return half the width of the 95% interval for the difference of two means, or None with one run on each side.

    It is Welch's interval. A lone run is taken to vary as much as those of the other group do.
    """
    sizes = np.array([len(before), len(after)])
    if sizes.max() < 2:
        return None
    variances = np.array([np.var(values, ddof=1) for values in (before, after) if len(values) > 1]) / sizes
    if not variances.any():
        return 0.0
    freedom = sizes.max() - 1 if sizes.min() == 1 else variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return float(stdtrit(freedom, 0.975) * variances.sum() ** 0.5)
