"""Choose which of several checkpoints with the same weights is the original, by where those fit the run's curves."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import median

# A metric's values, by the checkpoint's address.
Curve = Mapping[str, float]

# The first checkpoint gives way only to another that fits the curves better by this many of their usual steps.
_MARGIN = 0.5
# A curve may well turn after its last trusted checkpoint, but hardly jumps away and straight back.
# So a misfit at an end has only this weight.
_WEIGHT_AT_AN_END = 0.25


def choose_original(
    members: Sequence[str], stage: Sequence[str], curves: Sequence[Curve], repeated: Collection[str]
) -> str:
    """Return the original among `members`: the first, unless another fits the curves clearly better.

    `members` and `stage` are addresses in training order. The values of `repeated` checkpoints are not trusted.
    """
    misfits = {member: sum(_misfit(member, stage, curve, repeated) for curve in curves) for member in members}
    best = min(reversed(members), key=misfits.__getitem__)
    return best if misfits[members[0]] > 2 * misfits[best] + _MARGIN else members[0]


def _misfit(member: str, stage: Sequence[str], curve: Curve, repeated: Collection[str]) -> float:
    """Return how far a checkpoint lies outside its trusted neighbours, counted in the curve's usual steps.

    Beyond the last trusted checkpoint, the curve may stay level or go on at up to twice its slope.
    """
    addresses = curve.keys() - repeated
    trusted = [(index, curve[address]) for index, address in enumerate(stage) if address in addresses]
    if len(trusted) < 3 or member not in curve:
        return 0.0
    place = stage.index(member)
    before = [point for point in reversed(trusted) if point[0] < place]
    after = [point for point in trusted if point[0] > place]
    if before and after:
        bounds = before[0][1], after[0][1]
    else:
        (near, level), (far, earlier) = (before or after)[:2]
        bounds = level, level + 2 * (level - earlier) * (place - near) / (near - far)
    outside = max(min(bounds) - curve[member], curve[member] - max(bounds), 0)
    usual = median(abs(second[1] - first[1]) for first, second in pairwise(trusted))
    return outside / max(usual, 1e-9) * (1 if before and after else _WEIGHT_AT_AN_END)
