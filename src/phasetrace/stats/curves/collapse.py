"""Tell, from no later step, whether RankMe has collapsed after warm-up. docs/methods/geometry.md states the rule."""

from collections.abc import Sequence

# A collapse is a fall to under this share of a recent value.
_COLLAPSE = 0.5
# Values within this factor of each other are level, and a move by more than the second is a rise or a fall.
_LEVEL, _MOVE = 1.15, 1.25
# A learning rate's own warm-up keeps RankMe level for some dozens of steps before its first fall.
_FIRST_SETTLED_STEP = 50


def find_collapses(steps: Sequence[float], rankmes: Sequence[float], *, from_init: bool) -> list[tuple[int, int]]:
    """Return the index of each point at which RankMe collapses, after the index of the point that it fell from.

    Each verdict uses only that point and earlier ones. A collapse that lasts is given once.

    Args:
        steps: The steps, in rising order.
        rankmes: RankMe at each.
        from_init: Whether the curve starts near initialisation, so that its first fall is warm-up.
    """
    # The first point that a collapse can be measured from.
    settled: int | None = None if from_init else 0
    collapses: list[tuple[int, int]] = []
    for index, (step, value) in enumerate(zip(steps, rankmes, strict=True)):
        if settled is None:
            settled = index if _warm_up_is_over(steps[: index + 1], rankmes[: index + 1]) else None
            continue
        # Compression may halve RankMe too, but over a tenfold of steps or more.
        recent = [earlier for earlier in range(settled, index) if 2 * steps[earlier] >= step]
        if not recent and settled < index and (4 * steps[index - 1] >= step or steps[index - 1] == 0):
            recent = [index - 1]
        peak = max(recent, key=lambda earlier: rankmes[earlier], default=None)
        if peak is not None and value < _COLLAPSE * rankmes[peak]:
            # A fall that only goes on from the last collapse is the same one.
            if not collapses or rankmes[peak] > _MOVE * min(rankmes[collapses[-1][1] : peak + 1]):
                collapses.append((peak, index))
            settled = index
    return collapses


def _warm_up_is_over(steps: Sequence[float], rankmes: Sequence[float]) -> bool:
    has_fallen = max(rankmes) > _MOVE * min(rankmes[rankmes.index(max(rankmes)) :])
    has_risen = rankmes[-1] > (_LEVEL if has_fallen else _MOVE) * min(rankmes)
    # Over a doubling of steps, since close points of a smooth fall are level too.
    recent = [value for step, value in zip(steps, rankmes, strict=True) if 2 * step >= steps[-1]]
    recent = [*rankmes[-3:], *recent]
    is_level = len(rankmes) >= 3 and max(recent) <= _LEVEL * min(recent)
    return has_risen or (is_level and (has_fallen or steps[-1] >= _FIRST_SETTLED_STEP))
