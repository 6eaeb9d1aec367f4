"""Compute 95% intervals for a spectrum's metrics, by Fay's reweighted half-samples.

A bootstrap repeats some texts and drops others, which lowers the rank. Here each replicate keeps every text: one half
weighs 1.8 and the other 0.2, then the reverse. The lowered rank is common to the two and cancels in their difference.
The halves depend only on the number of texts, so replicates of two checkpoints pair up.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from phasetrace.stats.arrays import Array, Floats
from phasetrace.stats.geometry.feature_samples import FeatureSample
from phasetrace.stats.geometry.spectrum import Spectrum
from phasetrace.stats.geometry.threads import run_in_threads

SPLITS = 64
MIN_UNITS = 8
# One half of a split weighs 1 plus this, and the other 1 minus this.
_TILT = 0.8
# Replicates are diagonalised in this many top directions; the others contribute their variances alone.
_MIN_HEAD_SIZE = 256
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Spread:
    """A metric's sampling error, from which its interval follows.

    Attributes:
        errors: One draw of the error for each split of the texts into halves.
        freedom: The degrees of freedom of their variance.
    """

    errors: Floats
    freedom: int

    def margin(self) -> float:
        """Return half the width of the 95% interval."""
        return float(stdtrit(self.freedom, 0.975) * np.sqrt(np.mean(self.errors**2)))

    def __sub__(self, other: "Spread") -> "Spread":
        """Return the sampling error of the paired difference between two measurements on the same texts."""
        return Spread(self.errors - other.errors, min(self.freedom, other.freedom))


def directions_needed(eigenvalues: Floats, top: int) -> int:
    """Return how many eigenvectors make the replicates reliable at each rank to `top`, and in their entropy.

    The other directions are reweighted together. That misses how variance moves among them, so they must be too small
    or too alike for it to matter: for normal samples, under a thousandth of the entropy's sampling variance.
    """
    shares = eigenvalues / eigenvalues.sum()
    logs = np.log(shares.clip(1e-300))

    def variance(start: int) -> float:
        tail, tail_logs = shares[start:], logs[start:]
        return float(np.sum((tail * (tail_logs - tail @ tail_logs / max(tail.sum(), 1e-300))) ** 2))

    count = _head_size(top)
    while count < len(shares) and variance(count) > _NEGLIGIBLE * variance(0):
        count *= 2
    return min(count, len(shares))


def prepare_replicates(
    sample: FeatureSample, spectrum: Spectrum, basis: Array, *, centred: bool = True, top: int = 0
) -> Callable[[], Floats]:
    """Return a function that computes the reweighted samples' eigenvalues, of shape (splits, 2, size).

    The features are read now, on their device. The function needs only the CPU, so it can run while a GPU goes on.
    `basis` has the spectrum's leading eigenvectors, and `top` is the last rank that must be reliable by itself.
    """
    assert spectrum.mean is not None
    head, rest = min(basis.shape[1], _head_size(top)), spectrum.eigenvalues[basis.shape[1] :]
    subsets = np.vstack([_half_samples(sample.units), np.ones(sample.units, bool)])
    sums = sample.moments(spectrum.mean, basis, subsets, head)
    weightings = [(half, tilt) for half in range(SPLITS) for tilt in (_TILT, -_TILT)]

    def reweighted_mean(part: Floats, half: int, tilt: float) -> Floats:
        """Turn a moment's sums by subset into its mean, with one half weighted 1 + tilt."""
        weights = np.array([2 * tilt, 1 - tilt]) / (2 * tilt * sums.count[half] + (1 - tilt) * sums.count[-1])
        return np.asarray(weights[0] * part[half] + weights[1] * part[-1])

    def head_covariance(half: int, tilt: float) -> Floats:
        mean = reweighted_mean(sums.first, half, tilt)[:head] * centred
        return reweighted_mean(sums.head, half, tilt) - np.outer(mean, mean)

    def top_eigenvalues(half: int) -> Floats:
        # In pairs, because NumPy holds the interpreter's lock through a call that returns 500 numbers or fewer.
        return np.linalg.eigvalsh(np.stack([head_covariance(half, tilt) for tilt in (_TILT, -_TILT)]))[:, ::-1]

    def variances(half: int, tilt: float) -> Floats:
        squares = reweighted_mean(sums.diagonal, half, tilt)
        others = (reweighted_mean(sums.energy, half, tilt) - squares.sum()) * rest / max(rest.sum(), 1e-300)
        return np.concatenate([(squares - reweighted_mean(sums.first, half, tilt) ** 2 * centred)[head:], others])

    def compute_replicates() -> Floats:
        heads = np.vstack(run_in_threads([partial(top_eigenvalues, half) for half in range(SPLITS)], head))
        replicates = np.hstack([heads, [variances(*weighting) for weighting in weightings]])
        return replicates.clip(1e-16 * spectrum.eigenvalues[0]).reshape(SPLITS, 2, -1)

    return compute_replicates


def _head_size(top: int) -> int:
    """Return the number of top directions in which replicates are diagonalised, to be reliable to rank `top`."""
    return max(_MIN_HEAD_SIZE, 2 * top)


def spread_of(metric: Callable[[Floats], float], replicates: Floats, units: int, *, smooth: bool) -> Spread:
    """Return a metric's sampling error, from its values on the replicates' eigenvalues.

    `smooth` says that the metric sums over the whole spectrum, as an entropy does, rather than over some ranks.
    """
    values = np.array([[metric(eigenvalues) for eigenvalues in pair] for pair in replicates])
    errors = (values[:, 0] - values[:, 1]) / (2 * _TILT)
    variance = np.mean(errors**2)
    if smooth and variance > 0:
        # Half-samples count twice what pairs of texts add to the variance, which is most of it on a flat spectrum.
        # The mean of two opposite replicates varies by that part alone.
        paired = values.mean(axis=1).var(ddof=1) / _TILT**4
        errors = errors * np.sqrt(variance / (variance + paired))
    return Spread(errors, min(SPLITS, units - 1))


def _half_samples(units: int) -> NDArray[np.bool_]:
    """Return a mask of shape (splits, units) that marks one half of the units for each split."""
    # A hash, because stored replicates must pair with those of later releases, and NumPy's streams may change.
    draws = [hashlib.shake_128(b"half %d" % split).digest(8 * units) for split in range(SPLITS)]
    keys = np.array([np.frombuffer(draw, "<u8") for draw in draws])
    return np.asarray(np.argsort(keys, axis=1, kind="stable") % 2 == 0)
