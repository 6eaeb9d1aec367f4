"""A curve of any length over checkpoints, reduced to its trend and its outliers."""

import numpy as np
from numpy.typing import NDArray

from phasetrace.stats.curves.noise import USUAL_SIZE, Indices
from phasetrace.stats.curves.outliers import LEAST_OUTLIER, running_medians, spikes_in
from phasetrace.stats.curves.smooth_moves import FAIRLY, VERY, exceeds_own_noise, smooth_moves
from phasetrace.stats.curves.trend import FEWEST_FOR_OUTLIERS, STEEPENING, Trend, carries_on
from phasetrace.stats.geometry.conventions import Floats

_MOST_BINS = 160
# An outlier lies further off than the trend moves in this many steps beside it.
_STEPS = 1.5
# With more checkpoints than this, segments follow any bend; over more steps than that, slow noise can move far.
_MOST_WITH_MISFIT, _SHORT = 40, 8
# Only a curve that spans this factor, with hardly a doubt, has bends that segments fit badly.
_LARGE_SPAN, _SPAN_DOUBT = 1.5, 0.002


class Smoothed:
    """`level` is the logarithm of a metric at each checkpoint, with the standard error `uncertainty`.

    `outliers` marks checkpoints, and `checkpoints` has the one that stands for each bin. Every other index is that of
    a bin; in a short series, each checkpoint has its own. `knots` are the trend's, without an end that stands alone.
    """

    def __init__(self, level: Floats, uncertainty: float) -> None:
        self.size, self._edges = len(level), _bin_edges(len(level))
        self._spikes = spikes_in(level) if self.size > _MOST_BINS else np.zeros(self.size, bool)
        self.means = self.binned(level)
        self._usual_noise = max(USUAL_SIZE, uncertainty)
        self.trend = Trend(self.means, self._edges, self._usual_noise)
        last = len(self.means) - 1
        self.checkpoints = _middles(self._edges, self._spikes)
        self.knots = list(self.trend.knots)
        self.is_outlier = np.zeros(last + 1, bool)
        for at in self.trend.outliers:
            step = np.abs(np.diff(self.trend.fitted[max(at - 1, 0) : at + 2])).max()
            self.is_outlier[at] = abs(self.means[at] - self.trend.fitted[at]) > max(LEAST_OUTLIER, _STEPS * step)
        self.medians = self.means
        if self.size >= FEWEST_FOR_OUTLIERS:
            self.medians = running_medians(self.means)
            self._set_end_aside(0, 1)
            self._set_end_aside(last, -1)
            self.knots = sorted({self._supported(knot) for knot in self.knots})
        self.outliers = self._spikes.copy()
        for at in np.flatnonzero(self.is_outlier).tolist():
            members = np.arange(*self._edges[at : at + 2])
            self.outliers[members[np.abs(level[members] - self.trend.fitted[at]).argmax()]] = True
        self.first, self.last = int(self.is_outlier[0]), last - int(self.is_outlier[last])
        self._heights = self.trend.fitted.copy()
        low, high = int(self._heights.argmin()), int(self._heights.argmax())
        spans_far = self.change(low, high) >= np.log(_LARGE_SPAN) and self.trend.doubt(low, high) <= _SPAN_DOUBT
        self._has_misfit = self.size <= _MOST_WITH_MISFIT and spans_far
        self._first_jump = 0.0
        self._smooth = self._smooth_moves(VERY)
        for start, end in self._smooth_moves(FAIRLY) if self._has_misfit else self._smooth:
            self._heights[start : end + 1] = self.means[start : end + 1]
            self.knots = sorted({*self.knots, *range(start, end + 1)})
        self.blended = np.where(self.is_outlier, self.trend.fitted, (self._heights + self.means) / 2)

    def _smooth_moves(self, factor: float) -> list[tuple[int, int]]:
        return [(a, b) for a, b in smooth_moves(self.means, factor) if not self.is_outlier[a : b + 1].any()]

    def keep_first(self) -> None:
        """Take the first checkpoint at its word, however far it lies from the others."""
        self.first, self.is_outlier[0], self.outliers[0] = 0, False, False
        self._heights[0] = self.blended[0] = self.means[0]
        self._first_jump = self.change(0, self.knots[0])
        self.knots.insert(0, 0)

    def keeps_a_first_jump(self, start: int, end: int) -> bool:
        """Whether a move begins at a first checkpoint that was taken at its word, and goes the way of its jump."""
        return min(start, end) == 0 and self._first_jump * self.change(0, max(start, end)) > 0

    def _set_end_aside(self, end: int, inward: int) -> None:
        """A knot beside an end frees that end from the trend, just as calling it an outlier does."""
        beside, fitted = end + inward, self.trend.fitted
        if (beside in self.knots or end in self.trend.outliers) and not carries_on(self.means[::-inward]):
            self.knots = sorted({*self.knots, beside} - {end})
            step = fitted[beside] - fitted[beside + inward]
            jump = self.means[end] - fitted[beside]
            allowed = STEEPENING * abs(step) if jump * step > 0 else 0
            self.is_outlier[end] = abs(jump) > max(LEAST_OUTLIER, allowed)

    def _supported(self, knot: int) -> int:
        """A peak or trough counts only as far as a neighbour follows it, so that no phase rests on one checkpoint."""
        if knot in (self.knots[0], self.knots[-1]):
            return knot
        if abs(self.means[knot] - self.medians[knot]) < LEAST_OUTLIER:
            return knot
        three = self.trend.fitted[knot - 1 : knot + 2]
        return knot - 1 + int(np.argsort(three, kind="stable")[1])

    def binned(self, values: Floats) -> Floats:
        """The mean over each bin, with each spike replaced by what its neighbours suggest."""
        kept = np.flatnonzero(~self._spikes)
        mended = np.interp(np.arange(self.size), kept, values[kept])
        return np.asarray(np.add.reduceat(mended, self._edges[:-1]) / np.diff(self._edges))

    def change(self, start: int, end: int) -> float:
        return float(self._heights[end] - self._heights[start])

    def smooth_change(self, start: int, end: int) -> float:
        """The largest part of the change from one bin to another that is made in a stretch with hardly any noise."""
        start, end = sorted((start, end))
        parts = [(max(start, first), min(end, last)) for first, last in self._smooth]
        sign = np.sign(self.change(start, end))
        return max((float(sign * self.change(first, last)) for first, last in parts if first < last), default=0)

    def is_clear_beside_steep_bends(self, start: int, end: int) -> bool:
        """Whether a short move stands out from its own noise, in a series whose steep bends swell the trend's."""
        start, end = sorted((start, end))
        if not self._has_misfit or end - start > _SHORT:
            return False
        levels = np.where(self.is_outlier, self._heights, self.means)[start : end + 1]
        change = min(abs(self.change(start, end)), abs(levels[-1] - levels[0]))
        return exceeds_own_noise(change, levels, self._usual_noise)

    def rests_on_one(self, start: int, end: int) -> bool:
        """Whether the trend's move is gone from the running median of three, as that of an outlier on a slope is."""
        return bool(np.sign(self.change(start, end)) * (self.medians[end] - self.medians[start]) <= 0)

    def pace(self, start: int, end: int) -> float:
        """How far the trend moves from one checkpoint to the next."""
        return float(abs(self.change(start, end) / (self.trend.places[end] - self.trend.places[start])))

    def count(self, start: int, end: int) -> int:
        """The checkpoints from one bin to another, with both."""
        return int(self._edges[end + 1] - self._edges[start])

    def range_of(self, knot: int) -> tuple[int, int]:
        return self.trend.range_of(knot) if knot in self.trend.knots[1:-1] else (knot, knot)


def _bin_edges(size: int) -> Indices:
    """Half of the bins are spent evenly, and half on a log axis, since a model changes fastest at first."""
    indices = np.arange(size + 1)
    if size <= _MOST_BINS:
        return indices
    progress = (indices / size + np.log1p(indices) / np.log1p(size)) / 2
    return np.unique(np.searchsorted(progress, np.linspace(0, progress[-1], _MOST_BINS + 1)))


def _middles(edges: Indices, spikes: NDArray[np.bool_]) -> Indices:
    """The middle checkpoint of each bin and the last of the last, or the nearest in the bin that is no spike."""
    middles = np.append((edges[:-2] + edges[1:-1] - 1) // 2, edges[-1] - 1)
    for at in np.flatnonzero(spikes[middles]):
        members = np.arange(*edges[at : at + 2])
        middles[at] = members[np.argmin(np.abs(members - middles[at]) + len(members) * spikes[members])]
    return middles
