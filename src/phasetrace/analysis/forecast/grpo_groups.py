"""The share of GRPO's groups whose rewards are not all alike, and so teach something."""

from collections.abc import Sequence

import numpy as np

from phasetrace.analysis.forecast.sample_counts import Array, ratio, resampled
from phasetrace.stats.pass_at_k import pass_curves


def signal_shares(drawn: Array, rewarded: Array, sizes: Sequence[int]) -> Array:
    """With the first axis of `resampled`, and a column a size. Up to the samples a problem, it is without bias.

    Past that, the problems' chances are taken to have the beta distribution with their mean and variance.
    """
    most = int(drawn.min())
    alike = [resampled(1 - pass_curves(drawn, hits, most)) for hits in (rewarded, drawn - rewarded)]
    problems = resampled(np.ones((len(drawn), 1)))
    wrong, right = (one / problems for one in alike)
    mean = right[:, :1]
    # The correlation of two samples of one problem.
    shared = np.clip(ratio(right[:, 1:2] - mean**2, mean * (1 - mean)), 0, 1)

    def all_alike(seen: Array, size: int) -> Array:
        draws = np.arange(most, size)
        once_more = (seen[:, :1] * (1 - shared) + draws * shared) / (1 - shared + draws * shared)
        found: Array = seen[:, min(size, most) - 1] * once_more.prod(axis=1)
        return found

    return np.column_stack([np.clip(1 - all_alike(wrong, size) - all_alike(right, size), 0, 1) for size in sizes])
