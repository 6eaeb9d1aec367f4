"""Find single checkpoints that lie off a curve of logarithms, judging by their neighbours alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from phasetrace.stats.arrays import Floats
from phasetrace.stats.curves.trend import MIN_FOR_OUTLIERS

# RankMe falls by more than this factor from initialisation.
COLLAPSE = 2.0
# An outlier is this far off at least. In a long series, it is also this many usual steps away.
MIN_OUTLIER_DISTANCE, _SPIKE_STEPS = 0.05, 6.0
_MIN_SHORT_SERIES = 5


def outlier_of_short_series(level: Floats, from_init: bool, first_is_sound: bool) -> int | None:
    """Return the index of the outlier in a series that is too short for the trend to judge, if it has one.

    The outlier is the one checkpoint without which the series is level or goes one way. An end counts only if the rest
    is level, and a dip right after initialisation is the warm-up's collapse.
    """
    if not _MIN_SHORT_SERIES <= len(level) < MIN_FOR_OUTLIERS:
        return None
    distances = {}
    for index in range(int(first_is_sound), len(level)):
        rest = np.delete(level, index)
        neighbours, steps = rest[max(index - 1, 0) : index + 1], np.diff(rest)
        is_level = np.ptp(rest) < 2 * MIN_OUTLIER_DISTANCE
        goes_one_way = len(neighbours) == 2 and min(-steps.min(), steps.max()) < MIN_OUTLIER_DISTANCE
        is_collapse = from_init and index == 1 and level[1] < level[0]
        if is_level or (goes_one_way and not is_collapse):
            distances[index] = max(neighbours.min() - level[index], level[index] - neighbours.max())
    furthest = max(distances, key=distances.__getitem__, default=None)
    return furthest if furthest is not None and distances[furthest] > 2 * MIN_OUTLIER_DISTANCE else None


def running_medians(means: Floats) -> Floats:
    """Return the running median of three bins, but keep the bottom of a collapse.

    Sparse checkpoints may catch a collapse only once, and a median would erase it.
    """
    medians = median_filter(means, 3, mode="nearest")
    before, middle, after, later = sliding_window_view(means, 4).T
    # After a dip that is only an outlier, the curve is back where it was, or goes on falling.
    is_bottom = (middle < after) & (before - after > np.maximum(np.log(COLLAPSE), 10 * (after - later)))
    medians[1:-2] = np.where(is_bottom, middle, medians[1:-2])
    return np.asarray(medians)


def find_spikes(level: Floats) -> NDArray[np.bool_]:
    """Mark the checkpoints that are far from the median of the five around them (Hampel's filter).

    These are the outliers that a bin's mean would hide. The first checkpoints have bins of their own, and are left to
    the trend.
    """
    around = sliding_window_view(np.pad(level, 2, mode="reflect"), 5)
    steps = np.abs(np.diff(level))
    local = np.median(sliding_window_view(np.pad(steps, (6, 5), mode="reflect"), 11), axis=1)
    limit = np.maximum(_SPIKE_STEPS * np.maximum(local, np.median(steps)), MIN_OUTLIER_DISTANCE)
    spikes = np.abs(level - np.median(around, axis=1)) > limit
    spikes[:5] = False
    return np.asarray(spikes)
