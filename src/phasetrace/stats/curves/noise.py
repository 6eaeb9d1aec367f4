"""The priors on the size and the autocorrelation of the noise in a curve over checkpoints."""

import numpy as np
from numpy.typing import NDArray

from phasetrace.stats.arrays import Floats

Indices = NDArray[np.intp]

# The sizes that the noise may have, as standard deviations of ln RankMe.
SIZES = np.geomspace(0.003, 3, 32)
USUAL_SIZE = 0.03
# How fast a size becomes less likely, as a power of its ratio to the usual one.
_SMALLER, _LARGER = 1.0, 2.0
_NEIGHBOUR_CORRELATIONS = (0.0, 0.4, 0.65, 0.8, 0.88)
# Noise that takes over a fifth of the series to forget itself cannot be told from a trend.
_LONGEST_MEMORY = 0.2
_INDEPENDENT_SHARES = (0.0, 0.1, 0.5)


def log_prior_of_sizes(usual: float) -> Floats:
    """Return the log prior of each noise size in `SIZES`, up to a constant. It peaks near `usual`."""
    ratio = SIZES / (1.3 * usual)
    return np.asarray(-np.log(ratio**-_SMALLER + ratio**_LARGER))


def correlations(edges: Indices) -> Floats:
    """Return for each kind of noise of variance 1 the covariance of its means over the bins between `edges`.

    The shape is (kinds, bins, bins). The kinds are first-order autoregressions. In a long series, the slow ones also
    come mixed with independent noise, whose jitter would otherwise hide how far they wander.
    """
    kinds = [bin_covariance(edges, rho) for rho in _NEIGHBOUR_CORRELATIONS]
    independent, memory = kinds[0], 5.0
    while memory <= _LONGEST_MEMORY * edges[-1]:
        slow = bin_covariance(edges, np.exp(-1 / memory))
        kinds += [share * independent + (1 - share) * slow for share in _INDEPENDENT_SHARES]
        memory *= 3
    return np.array(kinds)


def bin_covariance(edges: Indices, rho: float) -> Floats:
    """Return the covariance of the bins' means, where points that are d apart have the covariance rho^d."""
    lengths = np.abs(edges[:, None] - edges)
    variance_of_sum = lengths * (1 + rho) / (1 - rho) - 2 * rho * (1 - rho**lengths) / (1 - rho) ** 2
    counts = np.diff(edges)
    return np.asarray(-np.diff(np.diff(variance_of_sum, axis=0), axis=1) / (2 * np.outer(counts, counts)))
