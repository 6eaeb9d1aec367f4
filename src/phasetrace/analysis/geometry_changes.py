"""How a geometry moved between two checkpoints: by stage or by phase, at each layer, and by band of eigenvalues."""

import os
import re
from dataclasses import asdict, dataclass

from phasetrace.analysis.paired_change import is_clear_change, paired_change
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import Point, Stage, Trace, find_point, latest_geometry
from phasetrace.console import join_and
from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS
from phasetrace.stats.geometry.conventions import get_convention
from phasetrace.stats.geometry.rankme_parts import rankme_parts

_BRANCH_NUMBER = re.compile(r"[-_](ingredient|seed|branch)[-_]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class StageChange:
    """How RankMe or alpha moved from one stage or checkpoint of a run to another.

    Attributes:
        start: The name of the earlier stage or checkpoint.
        end: The name of the later one.
        metric: `rankme` or `alpha`.
        before: The metric's value at `start`.
        after: Its value at `end`.
        low: The lower end of the 95% interval for the paired change `after - before`, or None if there is none.
        high: The upper end of that interval.
        significant: Whether the interval excludes 0, or None if there is no interval.
        reason: Why there is no interval, where the two were measured on different token ids or ranks.
        variant: The layer, such as `last` or `layer-3`.
        parts: For RankMe, the change split among the ranks `top`, `2-10`, `11-100` and `tail`.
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
    variant: str = "last"
    parts: dict[str, float] | None = None


@dataclass(frozen=True)
class Span:
    """Two points of a geometry, with the names that sentences give them."""

    trace: Trace
    start: Point
    end: Point
    names: tuple[str, str]

    def changes(self, *, all_layers: bool = False) -> list[StageChange]:
        """Return the changes in RankMe and alpha, at the headline layer or at each one that both points have."""
        layers = self.end.layers if all_layers else [self.end.headline]
        found = (self.change(metric, layer) for layer in layers for metric in ("rankme", "alpha"))
        return list(filter(None, found))

    def change(self, metric: str, layer: str) -> StageChange | None:
        """Return the change in a metric at a layer, or None if either point lacks it."""
        if not (change := paired_change(self.start, self.end, metric, layer)):
            return None
        significant, parts = is_clear_change(change.before, change.after, change.low, change.high), None
        rules = get_convention(self.trace.series.settings["convention"])
        # The stored eigenvalues are of centred features, and Garrido's RankMe is not.
        if metric == "rankme" and not rules.uncentred_singular_values:
            before, after = (point.arrays[f"{layer}/eigenvalues"] for point in (self.start, self.end))
            parts = rankme_parts(before, after, rules)
        return StageChange(*self.names, metric, significant=significant, **asdict(change), variant=layer, parts=parts)


def compare_stages(
    run: str | os.PathLike[str],
    first: Checkpoint | str | None = None,
    second: Checkpoint | str | None = None,
    *,
    all_layers: bool = False,
) -> list[StageChange]:
    """Compute the change in RankMe and in alpha from each stage of a run to the next, or between two checkpoints.

    Args:
        run: A run that has a geometry, or its folder.
        first: The checkpoint to start from, named as for `compare_checkpoints`.
        second: The checkpoint to compare it with. Give both or neither.
        all_layers: Whether to give every layer that was measured, and not just the deepest.

    Returns:
        A record for each pair and each of the two metrics, with a paired 95% interval for the change.
    """
    trace = latest_geometry(Run.open(run))
    spans = stage_spans(trace) if first is None and second is None else named_span(trace, first, second)
    if not spans and (first or second):
        known = join_and([point.name for point in trace.points], 8)
        raise InputError(f"Name two checkpoints of {run} to compare, or none. It has {known}.")
    return [change for span in spans for change in span.changes(all_layers=all_layers)]


def named_span(trace: Trace, first: Checkpoint | str | None, second: Checkpoint | str | None) -> list[Span]:
    """Return the span between two named checkpoints in a list, which is empty if the trace lacks either."""
    start, end = (find_point(trace, name) if name else None for name in (first, second))
    return [Span(trace, start, end, (start.name, end.name))] if start and end else []


def stage_spans(trace: Trace) -> list[Span]:
    """Return the spans from each stage of a geometry to the next."""
    spans: list[Span] = []
    branch_parent = previous = None
    branch_name, names = "", dict[Point, str]()
    for stage in trace.stages:
        # OLMo's ingredients are parallel: each leaves from the same parent, not from the one listed before it.
        if _BRANCH_NUMBER.sub("", stage.name) != branch_name:
            branch_parent, branch_name = previous, _BRANCH_NUMBER.sub("", stage.name)
        previous = stage.parent or branch_parent
        for point, name in _points_to_compare(stage).items():
            names[point] = name
            if previous:
                spans.append(Span(trace, previous, point, (names.get(previous, previous.name), name)))
            previous = point
    return spans


def whole_span(trace: Trace) -> list[Span]:
    """Return the span from a geometry's first checkpoint to its last in a list, which is empty if it has only one."""
    start, end = trace.points[0], trace.points[-1]
    return [Span(trace, start, end, (start.name, end.name))] if start is not end else []


def spans_to_explain(trace: Trace, from_init: bool | None = None) -> list[Span]:
    """Return the spans of a geometry's phases and those between its stages, or failing both its whole span."""
    spans = []
    for stage in (stage for stage in trace.stages if len(stage.points) >= MIN_CHECKPOINTS):
        for phase in phases_of_stage(trace, stage, from_init=from_init).phases:
            by_time = {getattr(point.checkpoint, phase.axis): point for point in stage.points}
            start, end = (by_time[min(by_time, key=lambda time: abs(time - at))] for at in (phase.start, phase.end))
            spans.append(Span(trace, start, end, (start.name, end.name)))
    order = {point: index for index, point in enumerate(trace.measured)}
    return sorted([*spans, *stage_spans(trace)], key=lambda span: order[span.end]) or whole_span(trace)


def _points_to_compare(stage: Stage) -> dict[Point, str]:
    """Return the end of a stage that is long enough for phases, or every point of a shorter one, each with a name."""
    if len(stage.points) == 1:
        return {stage.points[0]: stage.name}
    if len(stage.points) >= MIN_CHECKPOINTS and stage.has_axis("step"):
        return {stage.last_by_step: f"the end of {stage.name}"}
    return {point: point.name for point in stage.points if not point.continues}
