"""Reduce a curve over any number of checkpoints to its trend and its outliers."""

import numpy as np
from numpy.typing import NDArray

from phasetrace.stats.arrays import Floats
from phasetrace.stats.curves.noise import USUAL_SIZE, Indices
from phasetrace.stats.curves.outliers import MIN_OUTLIER_DISTANCE, find_spikes, running_medians
from phasetrace.stats.curves.rises_and_falls import FAIRLY_SMOOTH, VERY_SMOOTH, exceeds_own_noise, find_smooth_moves
from phasetrace.stats.curves.trend import MIN_FOR_OUTLIERS, STEEPENING, Trend, continues_move

_MAX_BINS = 160
# An outlier lies further off than the trend moves in this many steps beside it.
_OUTLIER_STEPS = 1.5
# With more checkpoints than this, segments follow any bend; over more steps than that, slow noise can move far.
_MAX_WITH_MISFIT, _MAX_SHORT_MOVE = 40, 8
# Only a curve that spans this factor, with hardly a doubt, has bends that segments fit badly.
_LARGE_SPAN, _SPAN_P_WRONG_SIGN = 1.5, 0.002


class SmoothedCurve:
    """A curve's trend, corrected for outliers and smooth bends, with the questions that phase detection asks of it.

    A long series is averaged in bins, and in a short one each checkpoint is a bin. Every index is that of a bin, except
    where the attributes say otherwise.

    Args:
        level: The logarithm of a metric at each checkpoint.
        uncertainty: The standard error of `level`.

    Attributes:
        means: The mean level of each bin.
        medians: The running median of the means.
        blended: The average of each bin's mean and its trend, or the trend alone at an outlier.
        knots: The trend's knots, without an end that stands alone.
        is_outlier: A mask of the bins that are outliers.
        outliers: A mask of the checkpoints that are outliers.
        checkpoints: The index of the checkpoint that stands for each bin.
        first: The first bin that is no outlier.
        last: The last bin that is no outlier.
    """

    def __init__(self, level: Floats, uncertainty: float) -> None:
        self.size, self._edges = len(level), _bin_edges(len(level))
        self._spikes = find_spikes(level) if self.size > _MAX_BINS else np.zeros(self.size, bool)
        self.means = self.bin_means(level)
        self._usual_noise = max(USUAL_SIZE, uncertainty)
        self.trend = Trend(self.means, self._edges, self._usual_noise)
        last = len(self.means) - 1
        self.checkpoints = _middle_checkpoints(self._edges, self._spikes)
        self.knots = list(self.trend.knots)
        self.is_outlier = np.zeros(last + 1, bool)
        for index in self.trend.outliers:
            step = np.abs(np.diff(self.trend.fitted[max(index - 1, 0) : index + 2])).max()
            distance = abs(self.means[index] - self.trend.fitted[index])
            self.is_outlier[index] = distance > max(MIN_OUTLIER_DISTANCE, _OUTLIER_STEPS * step)
        self.medians = self.means
        if self.size >= MIN_FOR_OUTLIERS:
            self.medians = running_medians(self.means)
            self._set_end_aside(0, 1)
            self._set_end_aside(last, -1)
            self.knots = sorted({self._supported_knot(knot) for knot in self.knots})
        self.outliers = self._spikes.copy()
        for index in np.flatnonzero(self.is_outlier).tolist():
            members = np.arange(*self._edges[index : index + 2])
            self.outliers[members[np.abs(level[members] - self.trend.fitted[index]).argmax()]] = True
        self.first, self.last = int(self.is_outlier[0]), last - int(self.is_outlier[last])
        self._heights = self.trend.fitted.copy()
        low, high = int(self._heights.argmin()), int(self._heights.argmax())
        spans_far = self.size <= _MAX_WITH_MISFIT and self.change(low, high) >= np.log(_LARGE_SPAN)
        self._has_misfit = spans_far and self.trend.p_wrong_sign(low, high) <= _SPAN_P_WRONG_SIGN
        self._first_jump = 0.0
        self._smooth = self._smooth_moves(VERY_SMOOTH)
        for start, end in self._smooth_moves(FAIRLY_SMOOTH) if self._has_misfit else self._smooth:
            self._heights[start : end + 1] = self.means[start : end + 1]
            self.knots = sorted({*self.knots, *range(start, end + 1)})
        self.blended = np.where(self.is_outlier, self.trend.fitted, (self._heights + self.means) / 2)

    def _smooth_moves(self, factor: float) -> list[tuple[int, int]]:
        moves = find_smooth_moves(self.means, factor)
        return [(start, end) for start, end in moves if not self.is_outlier[start : end + 1].any()]

    def keep_first(self) -> None:
        """Trust the first checkpoint, however far it lies from the others."""
        self.first, self.is_outlier[0], self.outliers[0] = 0, False, False
        self._heights[0] = self.blended[0] = self.means[0]
        self._first_jump = self.change(0, self.knots[0])
        self.knots.insert(0, 0)

    def keeps_a_first_jump(self, start: int, end: int) -> bool:
        """Return whether a move begins at a trusted first checkpoint, and goes the way of its jump."""
        return min(start, end) == 0 and self._first_jump * self.change(0, max(start, end)) > 0

    def _set_end_aside(self, end: int, inward: int) -> None:
        """Judge whether an end that the trend does not follow is an outlier, and move its knot inward.

        A knot beside an end frees that end from the trend, just as calling it an outlier does.
        """
        neighbour, fitted = end + inward, self.trend.fitted
        if (neighbour in self.knots or end in self.trend.outliers) and not continues_move(self.means[::-inward]):
            self.knots = sorted({*self.knots, neighbour} - {end})
            step = fitted[neighbour] - fitted[neighbour + inward]
            jump = self.means[end] - fitted[neighbour]
            allowed = STEEPENING * abs(step) if jump * step > 0 else 0
            self.is_outlier[end] = abs(jump) > max(MIN_OUTLIER_DISTANCE, allowed)

    def _supported_knot(self, knot: int) -> int:
        """Return the knot, or the bin beside it if the knot is a peak or trough that no neighbour follows.

        This keeps a phase from resting on one checkpoint.
        """
        if knot in (self.knots[0], self.knots[-1]):
            return knot
        if abs(self.means[knot] - self.medians[knot]) < MIN_OUTLIER_DISTANCE:
            return knot
        three = self.trend.fitted[knot - 1 : knot + 2]
        return knot - 1 + int(np.argsort(three, kind="stable")[1])

    def bin_means(self, values: Floats) -> Floats:
        """Return the mean of the values in each bin, with each spike interpolated from its neighbours."""
        kept = np.flatnonzero(~self._spikes)
        filled = np.interp(np.arange(self.size), kept, values[kept])
        return np.asarray(np.add.reduceat(filled, self._edges[:-1]) / np.diff(self._edges))

    def change(self, start: int, end: int) -> float:
        """Return how far the smoothed level rises from one bin to another."""
        return float(self._heights[end] - self._heights[start])

    def smooth_change(self, start: int, end: int) -> float:
        """Return the largest part of the change between two bins that is made with hardly any noise."""
        start, end = sorted((start, end))
        parts = [(max(start, first), min(end, last)) for first, last in self._smooth]
        sign = np.sign(self.change(start, end))
        return max((float(sign * self.change(first, last)) for first, last in parts if first < last), default=0)

    def is_clear_beside_steep_bends(self, start: int, end: int) -> bool:
        """Return whether a short move stands out from its own noise.

        It applies only to a series with steep bends, whose misfit makes the trend overestimate the noise.
        """
        start, end = sorted((start, end))
        if not self._has_misfit or end - start > _MAX_SHORT_MOVE:
            return False
        levels = np.where(self.is_outlier, self._heights, self.means)[start : end + 1]
        change = min(abs(self.change(start, end)), abs(levels[-1] - levels[0]))
        return exceeds_own_noise(change, levels, self._usual_noise)

    def rests_on_one_bin(self, start: int, end: int) -> bool:
        """Return whether a move is gone from the running median, as that of an outlier on a slope is."""
        return bool(np.sign(self.change(start, end)) * (self.medians[end] - self.medians[start]) <= 0)

    def slope_size(self, start: int, end: int) -> float:
        """Return how far the trend moves per checkpoint between two bins, without its sign."""
        return float(abs(self.change(start, end) / (self.trend.places[end] - self.trend.places[start])))

    def count(self, start: int, end: int) -> int:
        """Return the number of checkpoints from one bin to another, both included."""
        return int(self._edges[end + 1] - self._edges[start])

    def knot_interval(self, knot: int) -> tuple[int, int]:
        """Return the first and the last bin at which a knot could lie. Only the fit's inner knots can move."""
        return self.trend.knot_interval(knot) if knot in self.trend.knots[1:-1] else (knot, knot)


def _bin_edges(size: int) -> Indices:
    """Return the edges of the bins, counted in checkpoints.

    Half of the bins are spent evenly, and half on a log axis, since a model changes fastest at first.
    """
    indices = np.arange(size + 1)
    if size <= _MAX_BINS:
        return indices
    progress = (indices / size + np.log1p(indices) / np.log1p(size)) / 2
    return np.unique(np.searchsorted(progress, np.linspace(0, progress[-1], _MAX_BINS + 1)))


def _middle_checkpoints(edges: Indices, spikes: NDArray[np.bool_]) -> Indices:
    """Return each bin's middle checkpoint and the last bin's last, or the nearest that is no spike."""
    middles = np.append((edges[:-2] + edges[1:-1] - 1) // 2, edges[-1] - 1)
    for index in np.flatnonzero(spikes[middles]):
        members = np.arange(*edges[index : index + 2])
        middles[index] = members[np.argmin(np.abs(members - middles[index]) + len(members) * spikes[members])]
    return middles
