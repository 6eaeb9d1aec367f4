"""Single checkpoints that lie off a curve of logarithms, judged by their neighbours alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from phasetrace.stats.curves.trend import FEWEST_FOR_OUTLIERS
from phasetrace.stats.geometry.conventions import Floats

# RankMe falls by more than this factor from initialisation.
COLLAPSE = 2.0
# An outlier is this far off at least. In a long series, it is also this many usual steps away.
LEAST_OUTLIER, _SPIKE = 0.05, 6.0
_FEWEST_WITH_AN_ODD_ONE = 5


def odd_one_of_few(level: Floats, from_init: bool, first_is_sound: bool) -> int | None:
    """In a series too short for the trend to judge, the one checkpoint without which it is level or goes one way.

    An end counts only beside a level rest, and a dip right after initialisation is the collapse.
    """
    if not _FEWEST_WITH_AN_ODD_ONE <= len(level) < FEWEST_FOR_OUTLIERS:
        return None
    off = {}
    for at in range(int(first_is_sound), len(level)):
        rest = np.delete(level, at)
        beside, steps = rest[max(at - 1, 0) : at + 1], np.diff(rest)
        is_level = np.ptp(rest) < 2 * LEAST_OUTLIER
        goes_one_way = len(beside) == 2 and min(-steps.min(), steps.max()) < LEAST_OUTLIER
        is_collapse = from_init and at == 1 and level[1] < level[0]
        if is_level or (goes_one_way and not is_collapse):
            off[at] = max(beside.min() - level[at], level[at] - beside.max())
    odd = max(off, key=off.__getitem__, default=None)
    return odd if odd is not None and off[odd] > 2 * LEAST_OUTLIER else None


def running_medians(means: Floats) -> Floats:
    """Over three bins. The bottom of a collapse is kept, since sparse checkpoints may catch it only once."""
    medians = median_filter(means, 3, mode="nearest")
    before, own, after, later = sliding_window_view(means, 4).T
    # After a dip that is only an outlier, the curve is back where it was, or goes on falling.
    is_bottom = (own < after) & (before - after > np.maximum(np.log(COLLAPSE), 10 * (after - later)))
    medians[1:-2] = np.where(is_bottom, own, medians[1:-2])
    return np.asarray(medians)


def spikes_in(level: Floats) -> NDArray[np.bool_]:
    """The outliers that a bin's mean would hide: far from the median of the five checkpoints around (Hampel's filter).

    The first checkpoints have bins of their own, and are left to the trend.
    """
    around = sliding_window_view(np.pad(level, 2, mode="reflect"), 5)
    steps = np.abs(np.diff(level))
    local = np.median(sliding_window_view(np.pad(steps, (6, 5), mode="reflect"), 11), axis=1)
    limit = np.maximum(_SPIKE * np.maximum(local, np.median(steps)), LEAST_OUTLIER)
    spikes = np.abs(level - np.median(around, axis=1)) > limit
    spikes[:5] = False
    return np.asarray(spikes)
