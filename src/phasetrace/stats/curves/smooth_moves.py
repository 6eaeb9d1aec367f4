"""Rises and falls that are too smooth to be noise.

Straight segments fit a smooth bend badly, and that misfit passes for noise. Second differences hardly see a bend, so
they tell how little noise a stretch really has.
"""

import numpy as np
from scipy.special import stdtrit

from phasetrace.stats.geometry.conventions import Floats

_FEWEST_STEPS = 4
# A step back that is no larger than this does not end a stretch.
_TIE = 0.003
# Where neighbours correlate at 0.8, noise moves a curve by up to `FAIRLY` times its second differences. Under 1% of
# such curves have a stretch that passes at `VERY`.
FAIRLY, VERY = 1.5, 3.0
# The t-test's level, which is shared among the places at which a stretch could begin.
_LEVEL = 0.05
# For one given stretch: that level, and as how many second differences the usual noise counts beside its own.
_OWN_LEVEL, _PRIOR_WEIGHT = 0.01, 3


def smooth_moves(levels: Floats, factor: float) -> list[tuple[int, int]]:
    """The first and last index of each stretch that moves one way at every step, by far more than its roughness."""
    found = []
    for heights in (levels, -levels):
        for run in np.split(np.arange(len(levels)), np.flatnonzero(np.diff(heights) < -_TIE) + 1):
            low, high = run[[heights[run].argmin(), heights[run].argmax()]].tolist()
            if high - low >= _FEWEST_STEPS:
                roughness = np.sqrt(np.mean(np.diff(heights[run], 2) ** 2))
                quantile = stdtrit(len(run) - 2, 1 - _LEVEL / len(levels))
                if heights[high] - heights[low] > quantile * factor * roughness:
                    found.append((low, high))
    return found


def exceeds_own_noise(change: float, levels: Floats, usual_noise: float) -> bool:
    """A t-test of the change over a few checkpoints, whose roughness is pooled with the usual noise."""
    bends = np.diff(levels, 2)
    freedom = _PRIOR_WEIGHT + len(bends)
    error = np.sqrt((_PRIOR_WEIGHT * 2 * usual_noise**2 + bends @ bends) / freedom)
    return bool(abs(change) > stdtrit(freedom, 1 - _OWN_LEVEL) * error)
