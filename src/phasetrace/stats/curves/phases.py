"""Warm-up, expansion and compression, found in a curve of RankMe and alpha. docs/phases.md gives the rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from phasetrace.stats.curves.outliers import COLLAPSE, odd_one_of_few
from phasetrace.stats.curves.smoothing import Smoothed
from phasetrace.stats.geometry.conventions import Floats

FEWEST_CHECKPOINTS = 4
MIN_CHANGE = 0.05
_ENOUGH = 10
# A rise or fall counts if the trend is this unlikely to go the other way.
_DOUBT = 0.005
# A knot goes where the noise makes a move look largest, so each end that is one divides that by this.
_FOR_A_CHOSEN_END = 3
_SLIGHT = 0.2
# A plateau has this many checkpoints at least, and moves at most this fast beside the phase that it borders.
_PLATEAU_CHECKPOINTS, _PLATEAU_PACE = 4, 0.25
_LONGER_THAN_A_TURN = 6
# A move of ln RankMe that is larger may be too doubtful for a phase, but is not level.
_MOST_ON_A_PLATEAU = 0.15


@dataclass(frozen=True)
class Phase:
    """Positions are in the units of the x axis. A boundary could be any checkpoint from its `_low` to its `_high`.

    `alpha_agrees` says whether alpha moved against RankMe, as the phase's definition has it; None without alpha.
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
    """The phases, and the positions of the outliers that were set aside. A plateau is a gap between phases.

    `x` increases strictly. `uncertainty` is the standard error of ln RankMe, where that is known. With
    `first_is_sound`, the first checkpoint is known to be where the training began, and is never an outlier.
    """
    if len(x) < FEWEST_CHECKPOINTS:
        return [], []
    if (odd := odd_one_of_few(np.log(rankme), from_init, first_is_sound)) is not None:
        x_odd, kept = float(x[odd]), np.arange(len(x)) != odd
        x, rankme, alpha = x[kept], rankme[kept], None if alpha is None else alpha[kept]
        return detect_phases(x, rankme, alpha, from_init=from_init, uncertainty=uncertainty)[0], [x_odd]
    curve = Smoothed(np.log(rankme), uncertainty)
    least = max(np.log1p(MIN_CHANGE), 2 * uncertainty)
    turns = _turning_points(curve, least)
    if curve.knots[0] > 0:
        fall = curve.means[0] - curve.means[curve.knots[0]]
        # One high checkpoint before a flat curve may be an outlier. Before a phase, it is the untrained model.
        collapses = from_init and turns and curve.means[0] - curve.means[turns[0]] >= np.log(COLLAPSE)
        if collapses or (first_is_sound and abs(fall) > _MOST_ON_A_PLATEAU):
            curve.keep_first()
            turns = _turning_points(curve, least)
    if from_init and len(turns) > 2 and 0 < curve.change(*turns[:2]) < -_SLIGHT * curve.change(*turns[1:3]):
        # A slight rise before the collapse is not the expansion that would make the collapse a compression.
        del turns[1]
    # Relative changes, as for RankMe; the floor keeps an alpha near zero from looking volatile.
    flatness = None if alpha is None else curve.binned(-np.log(np.maximum(alpha, 0.05)))
    borders = [_borders(curve, turns, at, least, flatness) for at in range(len(turns))]
    phases = []
    for piece, ((_, start), (end, _)) in enumerate(pairwise(borders)):
        rises = curve.change(turns[piece], turns[piece + 1]) > 0
        first, last = curve.checkpoints[[start.best, end.best]]
        phases.append(
            Phase(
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
        )
    return phases, x[curve.outliers].tolist()


def plateaus_of(x: Floats, rankme: Floats, phases: Sequence[Phase]) -> list[tuple[float, float]]:
    """The level gaps that the phases leave in a series, by their first and last position."""
    ends = [float(x[0]), *(end for phase in phases for end in (phase.start, phase.end)), float(x[-1])]
    found = []
    for first, last in zip(ends[::2], ends[1::2], strict=True) if phases else []:
        levels = np.log(rankme[(first <= x) & (x <= last)])
        if len(levels) >= _PLATEAU_CHECKPOINTS:
            thirds = [np.median(part) for part in np.array_split(levels, 3)]
            found += [(first, last)] * bool(np.ptp(thirds) <= _MOST_ON_A_PLATEAU)
    return found


def too_few_to_tell(x: Floats, rankme: Floats, *, uncertainty: float = 0.0) -> bool:
    """Whether the series shows no phase and is too short for that to mean that it has none."""
    return len(x) < _ENOUGH and not detect_phases(x, rankme, None, from_init=False, uncertainty=uncertainty)[0]


def _is_real(curve: Smoothed, start: int, end: int, least: float) -> bool:
    if curve.keeps_a_first_jump(start, end) and abs(curve.change(start, end)) >= least:
        return True
    if abs(curve.change(start, end)) < least or curve.rests_on_one(start, end):
        return False
    if curve.smooth_change(start, end) >= least or curve.is_clear_beside_steep_bends(start, end):
        return True
    chosen = sum(knot not in (curve.knots[0], curve.knots[-1]) for knot in (start, end))
    fitted = np.sign(curve.change(start, end)) * (curve.trend.fitted[end] - curve.trend.fitted[start])
    return bool(fitted >= least and curve.trend.doubt(start, end) <= _DOUBT / _FOR_A_CHOSEN_END**chosen)


def _turning_points(curve: Smoothed, least: float) -> list[int]:
    """The knots between which the trend rises and falls in turn, each time by more than noise explains."""
    turns = list(curve.knots)
    while True:
        signs = np.sign([curve.change(*pair) for pair in pairwise(turns)])
        turns = [turn for at, turn in enumerate(turns) if at in (0, len(signs)) or signs[at - 1] != signs[at]]
        weak = [at for at, pair in enumerate(pairwise(turns)) if not _is_real(curve, *pair, least)]
        if not weak or len(turns) == 2:
            return [] if weak else turns
        at = min(weak, key=lambda at: abs(curve.change(turns[at], turns[at + 1])))
        # Without its smaller half a wiggle merges into the stretches around it. At an end there is only one of those.
        if at == 0 or at == len(turns) - 2:
            del turns[0 if at == 0 else -1]
        else:
            del turns[at + (abs(curve.change(*turns[at - 1 : at + 1])) > abs(curve.change(*turns[at + 1 : at + 3])))]


def _borders(
    curve: Smoothed, turns: list[int], at: int, least: float, flatness: Floats | None
) -> tuple[_Boundary, _Boundary]:
    """Where the phase before a turning point ends and where the next starts. They differ across a plateau."""
    turn, is_first, is_last = turns[at], at == 0, at == len(turns) - 1
    left = curve.first if is_first else _flat_until(curve, turn, turns[at - 1], least)
    right = curve.last if is_last else _flat_until(curve, turn, turns[at + 1], least)
    if curve.count(left, right) >= _PLATEAU_CHECKPOINTS and (
        is_first or is_last or not _is_rounded_turn(curve, left, right)
    ):
        return _Boundary(left, *curve.range_of(left)), _Boundary(right, *curve.range_of(right))
    if is_first or is_last:
        # A phase takes in the few checkpoints up to the series' end, unless they go far the other way.
        sign = np.sign(curve.change(*(turns[:2] if is_first else turns[-2:])))
        goes_back = sign * (curve.means[left] - curve.means[right]) > _MOST_ON_A_PLATEAU
        inner, outer = (right, left) if is_first else (left, right)
        boundary = _Boundary(inner, inner, inner) if goes_back else _Boundary(outer, left, right)
    else:
        boundary = _turn(curve, turns[at - 1], turn, turns[at + 1], flatness)
    return boundary, boundary


def _is_rounded_turn(curve: Smoothed, left: int, right: int) -> bool:
    """Such a turn is level for a few checkpoints too, or has two sides of one height with a bend between them."""
    count = curve.count(left, right)
    is_bent = np.ptp(curve.medians[left : right + 1]) > _MOST_ON_A_PLATEAU
    return bool(count < min(_LONGER_THAN_A_TURN, curve.size / 4) or (is_bent and count < 2 * _LONGER_THAN_A_TURN))


def _flat_until(curve: Smoothed, turn: int, other: int, least: float) -> int:
    """The furthest knot towards the turning point `other` up to which the trend stays level with `turn`."""
    reach = turn
    for knot in sorted((k for k in curve.knots if min(turn, other) < k < max(turn, other)), reverse=other < turn):
        moved = max(abs(curve.change(turn, knot)), abs(curve.medians[knot] - curve.medians[turn]))
        if moved > _MOST_ON_A_PLATEAU or _is_real(curve, turn, knot, least):
            break
        if curve.smooth_change(turn, knot) > _SLIGHT * abs(curve.change(turn, other)):
            break
        if curve.pace(turn, knot) <= _PLATEAU_PACE * curve.pace(knot, other) and _is_real(curve, knot, other, least):
            reach = knot
    return reach


def _turn(curve: Smoothed, before: int, turn: int, after: int, flatness: Floats | None) -> _Boundary:
    """Straight segments miss the tip of a rounded turn, so the checkpoints beside the knot have their say."""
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
    low, high = curve.range_of(turn if turn in curve.trend.knots else best)
    low, high = min(low, best, plausible[0]), max(high, best, plausible[-1])
    if flatness is not None:
        inner = np.arange(before + 1, after)
        inner = inner[~curve.is_outlier[inner] | (inner == turn)]
        own = int(inner[np.argmax(sign * flatness[inner])])
        if sign * (flatness[own] - flatness[best]) > 2 * MIN_CHANGE:
            low, high = min(low, own), max(high, own)
    return _Boundary(best, int(low), int(high))
