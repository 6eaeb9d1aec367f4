"""Detect warm-up, expansion and compression in a curve of RankMe and alpha. docs/methods/geometry.md gives the rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from phasetrace.stats.arrays import Floats
from phasetrace.stats.curves.outliers import COLLAPSE, outlier_of_short_series
from phasetrace.stats.curves.smoothing import SmoothedCurve

MIN_CHECKPOINTS = 4
MIN_CHANGE = 0.05
# From this many checkpoints on, finding no phase means that there is none.
_ENOUGH_CHECKPOINTS = 10
# A rise or fall counts if the trend is this unlikely to go the other way.
_P_WRONG_SIGN = 0.005
# A knot goes where the noise makes a move look largest, so each end that is one divides that by this.
_FOR_A_CHOSEN_END = 3
# A move is slight beside another if it is under this share of it.
_SLIGHT = 0.2
# A plateau has this many checkpoints at least, and moves at most this fast beside the phase that it borders.
_PLATEAU_CHECKPOINTS, _PLATEAU_SLOPE = 4, 0.25
_LONGER_THAN_A_TURN = 6
# A move of ln RankMe that is larger may be too doubtful for a phase, but is not level.
_MAX_PLATEAU_CHANGE = 0.15


@dataclass(frozen=True)
class Phase:
    """A stretch of training over which RankMe clearly rises or falls. Positions are in the units of `axis`.

    Attributes:
        name: `warmup`, `expansion` or `compression`.
        start: The position of its first checkpoint.
        end: The position of its last checkpoint.
        start_low: The earliest checkpoint at which it could start.
        start_high: The latest checkpoint at which it could start.
        end_low: The earliest checkpoint at which it could end.
        end_high: The latest checkpoint at which it could end.
        rankme_start: RankMe at `start`.
        rankme_end: RankMe at `end`.
        alpha_start: Alpha at `start`, or None without alpha.
        alpha_end: Alpha at `end`, or None without alpha.
        alpha_agrees: Whether alpha moved against RankMe, as the phase's definition has it, or None without alpha.
        stage: The stage of training that it lies in.
        axis: What the positions count, such as `step` or `tokens`.
    """

    name: str
    start: float
    end: float
    start_low: float
    start_high: float
    end_low: float
    end_high: float
    rankme_start: float
    rankme_end: float
    alpha_start: float | None
    alpha_end: float | None
    alpha_agrees: bool | None
    stage: str | None = None
    axis: str = "step"


@dataclass(frozen=True)
class _Boundary:
    """The best, earliest and latest bin for one end of a phase."""

    best: int
    low: int
    high: int


def detect_phases(
    x: Floats,
    rankme: Floats,
    alpha: Floats | None,
    *,
    from_init: bool,
    uncertainty: float = 0.0,
    first_is_sound: bool = False,
) -> tuple[list[Phase], list[float]]:
    """Return a curve's phases, and the positions of the outliers that were set aside.

    A plateau is left as a gap between phases.

    Args:
        x: The checkpoints' positions, which increase strictly.
        rankme: RankMe at each checkpoint.
        alpha: Alpha at each checkpoint, if it is known.
        from_init: Whether the curve starts near initialisation, which makes a first fall the warm-up.
        uncertainty: The standard error of ln RankMe, if it is known.
        first_is_sound: Whether the first checkpoint is known to be where the training began, and so is no outlier.
    """
    if len(x) < MIN_CHECKPOINTS:
        return [], []
    if (outlier := outlier_of_short_series(np.log(rankme), from_init, first_is_sound)) is not None:
        outlier_x, kept = float(x[outlier]), np.arange(len(x)) != outlier
        x, rankme, alpha = x[kept], rankme[kept], None if alpha is None else alpha[kept]
        return detect_phases(x, rankme, alpha, from_init=from_init, uncertainty=uncertainty)[0], [outlier_x]
    curve = SmoothedCurve(np.log(rankme), uncertainty)
    threshold = max(np.log1p(MIN_CHANGE), 2 * uncertainty)
    turns = _turning_points(curve, threshold)
    if curve.knots[0] > 0:
        fall = curve.means[0] - curve.means[curve.knots[0]]
        # One high checkpoint before a flat curve may be an outlier. Before a phase, it is the untrained model.
        collapses = from_init and turns and curve.means[0] - curve.means[turns[0]] >= np.log(COLLAPSE)
        if collapses or (first_is_sound and abs(fall) > _MAX_PLATEAU_CHANGE):
            curve.keep_first()
            turns = _turning_points(curve, threshold)
    if from_init and len(turns) > 2 and 0 < curve.change(*turns[:2]) < -_SLIGHT * curve.change(*turns[1:3]):
        # A slight rise before the collapse is not the expansion that would make the collapse a compression.
        del turns[1]
    # Relative changes, as for RankMe; the floor keeps an alpha near zero from looking volatile.
    flatness = None if alpha is None else curve.bin_means(-np.log(np.maximum(alpha, 0.05)))
    borders = [_borders(curve, turns, index, threshold, flatness) for index in range(len(turns))]
    phases = []
    for piece, ((_, start), (end, _)) in enumerate(pairwise(borders)):
        rises = curve.change(turns[piece], turns[piece + 1]) > 0
        first, last = curve.checkpoints[[start.best, end.best]]
        phase = Phase(
            "expansion" if rises else "warmup" if piece == 0 and from_init else "compression",
            start=float(x[first]),
            start_low=float(x[curve.checkpoints[start.low]]),
            start_high=float(x[curve.checkpoints[start.high]]),
            end=float(x[last]),
            end_low=float(x[curve.checkpoints[end.low]]),
            end_high=float(x[curve.checkpoints[end.high]]),
            rankme_start=float(rankme[first]),
            rankme_end=float(rankme[last]),
            alpha_start=None if alpha is None else float(alpha[first]),
            alpha_end=None if alpha is None else float(alpha[last]),
            alpha_agrees=None if alpha is None else bool((alpha[first] - alpha[last]) * (1 if rises else -1) > 0),
        )
        phases.append(phase)
    return phases, x[curve.outliers].tolist()


def find_plateaus(x: Floats, rankme: Floats, phases: Sequence[Phase]) -> list[tuple[float, float]]:
    """Return the first and the last position of each level gap that the phases leave in a series."""
    ends = [float(x[0]), *(end for phase in phases for end in (phase.start, phase.end)), float(x[-1])]
    plateaus = []
    for first, last in zip(ends[::2], ends[1::2], strict=True) if phases else []:
        levels = np.log(rankme[(first <= x) & (x <= last)])
        if len(levels) >= _PLATEAU_CHECKPOINTS:
            thirds = [np.median(part) for part in np.array_split(levels, 3)]
            if np.ptp(thirds) <= _MAX_PLATEAU_CHANGE:
                plateaus.append((first, last))
    return plateaus


def too_few_to_tell(x: Floats, rankme: Floats, *, uncertainty: float = 0.0) -> bool:
    """Return whether a series shows no phase, but is too short for that to mean that it has none."""
    is_short = len(x) < _ENOUGH_CHECKPOINTS
    return is_short and not detect_phases(x, rankme, None, from_init=False, uncertainty=uncertainty)[0]


def _is_significant(curve: SmoothedCurve, start: int, end: int, threshold: float) -> bool:
    """Return whether the move between two knots is at least `threshold`, and more than noise explains."""
    if curve.keeps_a_first_jump(start, end) and abs(curve.change(start, end)) >= threshold:
        return True
    if abs(curve.change(start, end)) < threshold or curve.rests_on_one_bin(start, end):
        return False
    if curve.smooth_change(start, end) >= threshold or curve.is_clear_beside_steep_bends(start, end):
        return True
    chosen = sum(knot not in (curve.knots[0], curve.knots[-1]) for knot in (start, end))
    fitted = np.sign(curve.change(start, end)) * (curve.trend.fitted[end] - curve.trend.fitted[start])
    allowed = _P_WRONG_SIGN / _FOR_A_CHOSEN_END**chosen
    return bool(fitted >= threshold and curve.trend.p_wrong_sign(start, end) <= allowed)


def _turning_points(curve: SmoothedCurve, threshold: float) -> list[int]:
    """Return the knots between which the trend rises and falls in turn, each time significantly."""
    turns = list(curve.knots)
    while True:
        signs = np.sign([curve.change(*pair) for pair in pairwise(turns)])
        turns = [
            turn for index, turn in enumerate(turns) if index in (0, len(signs)) or signs[index - 1] != signs[index]
        ]
        weak = [index for index, pair in enumerate(pairwise(turns)) if not _is_significant(curve, *pair, threshold)]
        if not weak or len(turns) == 2:
            return [] if weak else turns
        index = min(weak, key=lambda index: abs(curve.change(turns[index], turns[index + 1])))
        # Without its smaller half a wiggle merges into the stretches around it. At an end there is only one of those.
        if index == 0 or index == len(turns) - 2:
            del turns[0 if index == 0 else -1]
        else:
            before, after = (abs(curve.change(*turns[start : start + 2])) for start in (index - 1, index + 1))
            del turns[index + 1 if before > after else index]


def _borders(
    curve: SmoothedCurve, turns: list[int], index: int, threshold: float, flatness: Floats | None
) -> tuple[_Boundary, _Boundary]:
    """Return where the phase before a turning point ends and where the next starts. They differ across a plateau."""
    turn, is_first, is_last = turns[index], index == 0, index == len(turns) - 1
    left = curve.first if is_first else _flat_until(curve, turn, turns[index - 1], threshold)
    right = curve.last if is_last else _flat_until(curve, turn, turns[index + 1], threshold)
    is_end = is_first or is_last
    if curve.count(left, right) >= _PLATEAU_CHECKPOINTS and (is_end or not _is_rounded_turn(curve, left, right)):
        return _Boundary(left, *curve.knot_interval(left)), _Boundary(right, *curve.knot_interval(right))
    if is_end:
        # A phase takes in the few checkpoints up to the series' end, unless they go far the other way.
        sign = np.sign(curve.change(*(turns[:2] if is_first else turns[-2:])))
        goes_back = sign * (curve.means[left] - curve.means[right]) > _MAX_PLATEAU_CHANGE
        inner, outer = (right, left) if is_first else (left, right)
        boundary = _Boundary(inner, inner, inner) if goes_back else _Boundary(outer, left, right)
    else:
        boundary = _locate_turn(curve, turns[index - 1], turn, turns[index + 1], flatness)
    return boundary, boundary


def _is_rounded_turn(curve: SmoothedCurve, left: int, right: int) -> bool:
    """Return whether a level stretch between two phases is only the top or bottom of a rounded turn.

    Such a turn is level for a few checkpoints too, or has two sides of one height with a bend between them.
    """
    count = curve.count(left, right)
    is_bent = np.ptp(curve.medians[left : right + 1]) > _MAX_PLATEAU_CHANGE
    return bool(count < min(_LONGER_THAN_A_TURN, curve.size / 4) or (is_bent and count < 2 * _LONGER_THAN_A_TURN))


def _flat_until(curve: SmoothedCurve, turn: int, other: int, threshold: float) -> int:
    """Return the furthest knot towards the turning point `other` up to which the trend stays level with `turn`."""
    reach = turn
    between = [knot for knot in curve.knots if min(turn, other) < knot < max(turn, other)]
    for knot in sorted(between, reverse=other < turn):
        moved = max(abs(curve.change(turn, knot)), abs(curve.medians[knot] - curve.medians[turn]))
        if moved > _MAX_PLATEAU_CHANGE or _is_significant(curve, turn, knot, threshold):
            break
        if curve.smooth_change(turn, knot) > _SLIGHT * abs(curve.change(turn, other)):
            break
        is_slow = curve.slope_size(turn, knot) <= _PLATEAU_SLOPE * curve.slope_size(knot, other)
        if is_slow and _is_significant(curve, knot, other, threshold):
            reach = knot
    return reach


def _locate_turn(curve: SmoothedCurve, before: int, turn: int, after: int, flatness: Floats | None) -> _Boundary:
    """Return the boundary at a turning point, with the range of bins at which it could lie.

    Straight segments miss the tip of a rounded turn, so the checkpoints beside the knot count too. The range reaches to
    alpha's turn, if `flatness`, which is -ln alpha by bin, clearly has it elsewhere.
    """
    sign = np.sign(curve.change(before, turn))
    # Each boundary keeps to its own half of a phase, so that two of them never cross.
    around = np.arange((before + turn) // 2 + 1, (turn + after + 1) // 2)
    around = around[~curve.is_outlier[around] | (around == turn)]
    heights = sign * np.array([curve.blended[around], curve.means[around]])
    below_top = heights.max(axis=1, keepdims=True) - heights
    plausible = around[(below_top <= MIN_CHANGE / 2).any(axis=0)]
    # The highest of several level checkpoints is so by chance, and their middle is nearer to the true turn.
    middle = np.average(around, weights=np.exp(-below_top.mean(axis=0) / MIN_CHANGE))
    best = int(around[np.abs(around - middle).argmin()])
    low, high = curve.knot_interval(turn if turn in curve.trend.knots else best)
    low, high = min(low, best, plausible[0]), max(high, best, plausible[-1])
    if flatness is not None:
        inner = np.arange(before + 1, after)
        inner = inner[~curve.is_outlier[inner] | (inner == turn)]
        alpha_turn = int(inner[np.argmax(sign * flatness[inner])])
        if sign * (flatness[alpha_turn] - flatness[best]) > 2 * MIN_CHANGE:
            low, high = min(low, alpha_turn), max(high, alpha_turn)
    return _Boundary(best, int(low), int(high))
