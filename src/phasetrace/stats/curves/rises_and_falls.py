"""Find rises and falls of a curve that are too smooth to be noise.

Straight segments fit a smooth bend badly, and that misfit passes for noise. Second differences hardly see a bend, so
they tell how little noise a stretch really has.
"""

import numpy as np
from scipy.special import stdtrit

from phasetrace.stats.arrays import Floats

_MIN_STEPS = 4
# A step back that is no larger than this does not end a stretch.
_TIE = 0.003
# Where neighbours correlate at 0.8, noise moves a curve by up to `FAIRLY_SMOOTH` times its second differences.
# Under 1% of such curves have a stretch that passes at `VERY_SMOOTH`.
FAIRLY_SMOOTH, VERY_SMOOTH = 1.5, 3.0
# The t-test's level, which is shared among the places at which a stretch could begin.
_LEVEL = 0.05
# For a test of one given stretch: its level, and the weight of the usual noise, counted in second differences.
_SINGLE_TEST_LEVEL, _PRIOR_WEIGHT = 0.01, 3


def find_smooth_moves(levels: Floats, factor: float) -> list[tuple[int, int]]:
    """Return the first and last index of each stretch that moves one way throughout, and far beyond its noise.

    The noise is taken to be `factor` times the root mean square of the stretch's second differences.
    """
    moves = []
    for heights in (levels, -levels):
        for stretch in np.split(np.arange(len(levels)), np.flatnonzero(np.diff(heights) < -_TIE) + 1):
            low, high = stretch[[heights[stretch].argmin(), heights[stretch].argmax()]].tolist()
            if high - low >= _MIN_STEPS:
                roughness = np.sqrt(np.mean(np.diff(heights[stretch], 2) ** 2))
                quantile = stdtrit(len(stretch) - 2, 1 - _LEVEL / len(levels))
                if heights[high] - heights[low] > quantile * factor * roughness:
                    moves.append((low, high))
    return moves


def exceeds_own_noise(change: float, levels: Floats, usual_noise: float) -> bool:
    """Return whether the change over a few checkpoints passes a t-test against their second differences.

    Those are pooled with the usual noise, since they are few.
    """
    bends = np.diff(levels, 2)
    freedom = _PRIOR_WEIGHT + len(bends)
    error = np.sqrt((_PRIOR_WEIGHT * 2 * usual_noise**2 + bends @ bends) / freedom)
    return bool(abs(change) > stdtrit(freedom, 1 - _SINGLE_TEST_LEVEL) * error)
