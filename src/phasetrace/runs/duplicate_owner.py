"""Which of several checkpoints with the same weights those weights belong to, judged by the run's curves."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import median

# Values by address.
Curve = Mapping[str, float]

# The first holder gives way only to one that fits the curves better by this many of their usual steps.
_MARGIN = 0.5
# A curve may well turn after its last sound checkpoint, but hardly jumps away and straight back.
_AT_AN_END = 0.25


def best_placed(
    members: Sequence[str], stage: Sequence[str], curves: Sequence[Curve], repeated: Collection[str]
) -> str:
    """`members` and `stage` are addresses in the order of training. Nothing that is `repeated` is trusted."""
    misfits = {member: sum(_misfit(member, stage, curve, repeated) for curve in curves) for member in members}
    best = min(reversed(members), key=misfits.__getitem__)
    return best if misfits[members[0]] > 2 * misfits[best] + _MARGIN else members[0]


def _misfit(member: str, stage: Sequence[str], curve: Curve, repeated: Collection[str]) -> float:
    """How far it lies outside its sound neighbours, in the curve's usual steps.

    Beyond the last sound checkpoint, the curve may stay level or go on at up to twice its pace.
    """
    sound = [(at, curve[one]) for at, one in enumerate(stage) if one in curve and one not in repeated]
    if len(sound) < 3 or member not in curve:
        return 0.0
    place = stage.index(member)
    before, after = [one for one in reversed(sound) if one[0] < place], [one for one in sound if one[0] > place]
    if before and after:
        bounds = before[0][1], after[0][1]
    else:
        (near, level), (far, earlier) = (before or after)[:2]
        bounds = level, level + 2 * (level - earlier) * (place - near) / (near - far)
    outside = max(min(bounds) - curve[member], curve[member] - max(bounds), 0)
    usual = median(abs(second[1] - first[1]) for first, second in pairwise(sound))
    return outside / max(usual, 1e-9) * (1 if before and after else _AT_AN_END)
