"""Split a change in RankMe into the parts that bands of eigenvalues are responsible for."""

import math
from itertools import permutations

import numpy as np

from phasetrace.stats.arrays import Floats
from phasetrace.stats.geometry.conventions import Convention
from phasetrace.stats.geometry.metrics import ZERO_SHARE

BANDS = {"top": slice(0, 1), "2-10": slice(1, 10), "11-100": slice(10, 100), "tail": slice(100, None)}


def rankme_parts(before: Floats, after: Floats, convention: Convention) -> dict[str, float]:
    """Return each band's part of the change in RankMe between two spectra. The parts add up to the change.

    One growing direction shrinks every other's share, so terms of the entropy cannot be assigned to directions.
    Instead each band takes on its new eigenvalues in turn, and its effect is averaged over the orders: a Shapley value.
    """
    size = max(len(before), len(after))
    before, after = (np.pad(values, (0, size - len(values))) for values in (before, after))
    # RankMe ignores the features' scale, so a factor that most ranks share belongs to no band.
    shared = (before > ZERO_SHARE * before[0]) & (after > ZERO_SHARE * after[0])
    after = after / np.exp(np.median(np.log(after[shared] / before[shared])))
    effects, orders = dict.fromkeys(BANDS, 0.0), list(permutations(BANDS))
    start, end = convention.entropy(before), convention.entropy(after)
    for order in orders:
        mixed, entropy = before.copy(), start
        for band in order:
            mixed[BANDS[band]] = after[BANDS[band]]
            earlier, entropy = entropy, convention.entropy(mixed)
            effects[band] += (entropy - earlier) / len(orders)
    # The effects are on ln RankMe.
    scale = math.exp(start) * (math.expm1(end - start) / (end - start) if end != start else 1)
    return {band: effect * scale for band, effect in effects.items()}
