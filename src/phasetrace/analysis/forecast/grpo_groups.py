"""Estimates the share of GRPO's groups that have both right and wrong answers, and which therefore give a gradient."""

from typing import Any

import numpy as np

from phasetrace.analysis.forecast.bootstrap import estimate
from phasetrace.stats.beta_binomial import Counts


def signal_share(counts: Counts, size: int) -> dict[str, Any]:
    """Return that share for groups of this size, with its interval. Each problem needs two samples or more.

    Up to the number of samples a problem, the estimate is unbiased, as that of pass@k is. Past it, it is extrapolated.
    """
    if size <= counts.most:
        share = estimate(np.clip(1 - counts.misses()[:, size] - counts.misses(of_right=False)[:, size], 0, 1))
        # The rule of three, since resampling problems of which none teaches would leave no doubt.
        return share | {"high": min(1.0, max(share["high"], 3 * size / float(counts.problems @ counts.drawn)))}
    all_equal = np.add(counts.miss_beyond(size), counts.miss_beyond(size, of_right=False))
    value, high, low = np.clip(1 - all_equal, 0, 1).tolist()
    # A larger group never teaches less often.
    return {"value": value, "low": min(value, max(low, signal_share(counts, counts.most)["low"])), "high": high}


def signal_if_alike(accuracy: float, size: int) -> float:
    """Return the naive baseline for that share, which takes all problems to be equally hard."""
    return 1 - accuracy**size - (1 - accuracy) ** size
