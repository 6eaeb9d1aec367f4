"""Which way each stage moved the geometry, and whether by more than the probe's sampling explains."""

import math
import os
import re
from dataclasses import dataclass

from phasetrace.analysis.phases import current_trace
from phasetrace.analysis.traces import Point, Stage, Trace
from phasetrace.runs.run import Run
from phasetrace.stats.curves.phases import FEWEST_CHECKPOINTS

OTHER_TOKENS = (
    "There is no verdict, since their tokenizers give the texts different ids, which alone can make such a change."
)
_OTHER_RANKS = "There is no verdict on alpha, which was fitted over different ranks. Set them with --alpha-window."
_BRANCH = re.compile(r"[-_](ingredient|seed|branch)[-_]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class StageChange:
    """`low` and `high` bound the paired change `after - before` at 95%; `significant` says that they exclude 0.

    Where the two were measured on different token ids or ranks, all three are None and `reason` says so.
    """

    start: str
    end: str
    metric: str
    before: float
    after: float
    low: float | None
    high: float | None
    significant: bool | None
    reason: str | None = None


def compare_stages(run: str | os.PathLike[str]) -> list[StageChange]:
    """The change in RankMe and in alpha from each stage of a run to the next."""
    return stage_changes_of(current_trace(Run.open(run)))


def stage_changes_of(trace: Trace) -> list[StageChange]:
    shifts: list[StageChange] = []
    parent = latest = None
    family, names = "", dict[Point, str]()
    for stage in trace.stages:
        # OLMo's ingredients are parallel: each leaves from the same parent, not from the one listed before it.
        if _BRANCH.sub("", stage.name) != family:
            parent, family = latest, _BRANCH.sub("", stage.name)
        latest = (names.get(stage.parent, stage.parent.name), stage.parent) if stage.parent else parent
        for anchor in _anchors(stage):
            names[anchor[1]] = anchor[0]
            if latest:
                shifts += [shift for metric in ("rankme", "alpha") if (shift := _shift(latest, anchor, metric))]
            latest = anchor
    return shifts


def _anchors(stage: Stage) -> list[tuple[str, Point]]:
    """A stage long enough for phases is compared by its end, and a shorter one checkpoint by checkpoint."""
    if len(stage.points) == 1:
        return [(stage.name, stage.points[0])]
    if len(stage.points) >= FEWEST_CHECKPOINTS and stage.has("step"):
        return [(f"the end of {stage.name}", max(stage.points, key=lambda point: point.checkpoint.step or 0))]
    return [(point.name, point) for point in stage.points if not point.continues]


def _shift(start: tuple[str, Point], end: tuple[str, Point], metric: str) -> StageChange | None:
    before, after = start[1].value(metric), end[1].value(metric)
    if before is None or after is None:
        return None
    if start[1].details["token_ids"] != end[1].details["token_ids"]:
        return StageChange(start[0], end[0], metric, before, after, None, None, None, OTHER_TOKENS)
    if metric == "alpha" and start[1].alpha_window != end[1].alpha_window:
        return StageChange(start[0], end[0], metric, before, after, None, None, None, _OTHER_RANKS)
    first, second = start[1].spread(metric), end[1].spread(metric)
    if first is None or second is None:
        return StageChange(start[0], end[0], metric, before, after, None, None, None)
    margin = (second - first).margin()
    if metric == "rankme":
        low, high = after * math.exp(-margin) - before, after * math.exp(margin) - before
    else:
        low, high = after - before - margin, after - before + margin
    # Identical weights give a margin of nothing, which rounding alone would then exceed.
    moved = (low > 0 or high < 0) and not math.isclose(before, after, rel_tol=1e-5)
    return StageChange(start[0], end[0], metric, before, after, low, high, moved)
