"""Estimates the share of GRPO's groups whose rewards are not all equal, and which therefore give a gradient."""

from collections.abc import Sequence

import numpy as np

from phasetrace.analysis.forecast.bootstrap import Array, ratio, resampled_sums
from phasetrace.stats.pass_at_k import pass_curves


def signal_shares(drawn: Array, rewarded: Array, sizes: Sequence[int]) -> Array:
    """Return that share for each group size, in shape (1 + RESAMPLES, sizes), from each problem's counts of samples.

    Up to the number of samples a problem, the estimate is unbiased, as that of pass@k is. For larger groups, the
    problems' chances of a reward are taken to follow the beta distribution with their mean and variance.
    """
    most, problems = int(drawn.min()), resampled_sums(np.ones((len(drawn), 1)))
    wrong, right = (
        resampled_sums(1 - pass_curves(drawn, hits, most)) / problems for hits in (rewarded, drawn - rewarded)
    )
    mean = right[:, :1]
    # The correlation of two samples of one problem.
    rho = np.clip(ratio(right[:, 1:2] - mean**2, mean * (1 - mean)), 0, 1)

    def all_equal(chances: Array, size: int) -> Array:
        draws = np.arange(most, size)
        once_more = (chances[:, :1] * (1 - rho) + draws * rho) / (1 - rho + draws * rho)
        return np.asarray(chances[:, min(size, most) - 1] * once_more.prod(axis=1))

    return np.column_stack([np.clip(1 - all_equal(wrong, size) - all_equal(right, size), 0, 1) for size in sizes])
