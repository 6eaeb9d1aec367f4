"""95% intervals for a spectrum's metrics, by Fay's reweighted half-samples.

A bootstrap repeats some texts and drops others, which lowers the rank. Here each replicate keeps every text: one half
weighs 1.8 and the other 0.2, then the reverse. The lowered rank is common to the two and cancels in their difference.
The halves depend only on the number of texts, so replicates of two checkpoints pair up.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from phasetrace.stats.geometry.arrays import Array
from phasetrace.stats.geometry.conventions import Floats
from phasetrace.stats.geometry.eigen import eigenvalues_of
from phasetrace.stats.geometry.samples import FeatureSample
from phasetrace.stats.geometry.spectrum import Spectrum
from phasetrace.stats.geometry.threads import side_by_side

SPLITS = 64
FEWEST_UNITS = 8
_TILT = 0.8
# Replicates are diagonalised in this many top directions; the others contribute their variances alone.
_HEAD = 256
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Spread:
    """One draw of a metric's sampling error for each split, and the degrees of freedom behind them."""

    errors: Floats
    freedom: int

    def margin(self) -> float:
        return float(stdtrit(self.freedom, 0.975) * np.sqrt(np.mean(self.errors**2)))

    def __sub__(self, other: "Spread") -> "Spread":
        """The spread of a difference between two measurements on the same texts."""
        return Spread(self.errors - other.errors, min(self.freedom, other.freedom))


def directions_needed(eigenvalues: Floats, top: int) -> int:
    """How many eigenvectors the replicates need, to be reliable rank by rank down to `top`, and in their entropy.

    The other directions are reweighted together. That misses how variance moves among them, so they must be too small
    or too alike for it to matter: for normal samples, under a thousandth of the entropy's sampling variance.
    """
    shares = eigenvalues / eigenvalues.sum()
    logs = np.log(shares.clip(1e-300))

    def variance(start: int) -> float:
        own, own_logs = shares[start:], logs[start:]
        return float(np.sum((own * (own_logs - own @ own_logs / max(own.sum(), 1e-300))) ** 2))

    count = _head(top)
    while count < len(shares) and variance(count) > _NEGLIGIBLE * variance(0):
        count *= 2
    return min(count, len(shares))


def replicates_of(
    sample: FeatureSample, spectrum: Spectrum, basis: Array, *, centred: bool = True, top: int = 0
) -> Callable[[], Floats]:
    """Takes what it needs of the sample. The rest, on the host, gives eigenvalues of shape (splits, 2, size)."""
    assert spectrum.mean is not None
    head, rest = min(basis.shape[1], _head(top)), spectrum.eigenvalues[basis.shape[1] :]
    sums = sample.moments(spectrum.mean, basis, np.vstack([_halves(sample.units), np.ones(sample.units, bool)]), head)
    tilts = [(half, tilt) for half in range(SPLITS) for tilt in (_TILT, -_TILT)]

    def tilted(part: Floats, half: int, tilt: float) -> Floats:
        """A mean over the reweighted samples."""
        weights = np.array([2 * tilt, 1 - tilt]) / (2 * tilt * sums.count[half] + (1 - tilt) * sums.count[-1])
        mean: Floats = weights[0] * part[half] + weights[1] * part[-1]
        return mean

    def top_eigenvalues(half: int, tilt: float) -> Floats:
        mean = tilted(sums.first, half, tilt)[:head] * centred
        return eigenvalues_of(tilted(sums.head, half, tilt) - np.outer(mean, mean))

    def variances(half: int, tilt: float) -> Floats:
        squares = tilted(sums.diagonal, half, tilt)
        others = (tilted(sums.energy, half, tilt) - squares.sum()) * rest / max(rest.sum(), 1e-300)
        return np.concatenate([(squares - tilted(sums.first, half, tilt) ** 2 * centred)[head:], others])

    def finish() -> Floats:
        tops = side_by_side([partial(top_eigenvalues, *one) for one in tilts], head)
        found = np.hstack([tops, [variances(*one) for one in tilts]]).clip(1e-16 * spectrum.eigenvalues[0])
        return found.reshape(SPLITS, 2, -1)

    return finish


def _head(top: int) -> int:
    return max(_HEAD, 2 * top)


def spread_of(metric: Callable[[Floats], float], replicates: Floats, units: int, *, smooth: bool) -> Spread:
    """`smooth` says that the metric sums over the whole spectrum, as an entropy does, rather than over some ranks."""
    values = np.array([[metric(eigenvalues) for eigenvalues in pair] for pair in replicates])
    errors = (values[:, 0] - values[:, 1]) / (2 * _TILT)
    variance = np.mean(errors**2)
    if smooth and variance > 0:
        # Half-samples count twice what pairs of texts add to the variance, which is most of it on a flat spectrum.
        # The mean of two opposite replicates varies by that part alone.
        paired = values.mean(axis=1).var(ddof=1) / _TILT**4
        errors = errors * np.sqrt(variance / (variance + paired))
    return Spread(errors, min(SPLITS, units - 1))


def _halves(units: int) -> NDArray[np.bool_]:
    # A hash, because stored replicates must pair with those of later releases, and NumPy's streams may change.
    draws: Sequence[bytes] = [hashlib.shake_128(b"half %d" % split).digest(8 * units) for split in range(SPLITS)]
    keys = np.array([np.frombuffer(draw, "<u8") for draw in draws])
    halves: NDArray[np.bool_] = np.argsort(keys, axis=1, kind="stable") % 2 == 0
    return halves
