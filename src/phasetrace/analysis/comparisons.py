"""Comparisons of two checkpoints, within a run or between two runs, on every measure that they share."""

import os
from dataclasses import asdict, dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import Curve, leading_curves
from phasetrace.analysis.geometry_changes import Span, named_span, stage_spans, whole_span
from phasetrace.analysis.paired_change import PairedChange, excludes_zero, paired_change, problem_scores
from phasetrace.analysis.rollouts.gain import GainSplit, split_gain
from phasetrace.analysis.traces import Point, Trace, find_point, read_behaviour, read_traces, run_names
from phasetrace.console import join_and
from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.stats.mean_intervals import paired_estimate


@dataclass(frozen=True)
class Comparison:
    """How one metric moved from one checkpoint to another, or from one group of seeds to another.

    Attributes:
        measure: The measure's name.
        variant: The variant of the rows that are compared, such as `greedy`.
        metric: Their metric, such as `accuracy` or `pass@16`.
        start: The name of the first checkpoint.
        end: The name of the second.
        before: The value at `start`.
        after: The value at `end`.
        low: The lower end of the 95% interval for the paired change `after - before`, or None if there is none.
        high: The upper end of that interval.
        only_before: The problems, counted from 0, that `start` gets right at least once and `end` never.
        only_after: The problems that `end` gets right at least once and `start` never.
        crossings: For pass@k, each k at which the lead changes sides.
        crossing_is_clear: For pass@k, whether each side leads at some k by more than the interval at that k.
        reason: Why there is no interval, or what else limits the comparison.
        split: For sampled accuracy, how much of the change is form, one factor on all odds, and the rest.
        significant: Whether the interval excludes 0, or None if there is no interval.
        parts: For RankMe, the change split among the ranks `top`, `2-10`, `11-100` and `tail`.
        seeds: For two groups, each one's values. `before` and `after` are then their means.
    """

    measure: str
    variant: str
    metric: str
    start: str
    end: str
    before: float
    after: float
    low: float | None
    high: float | None
    only_before: list[int]
    only_after: list[int]
    crossings: list[int]
    crossing_is_clear: bool
    reason: str | None = None
    split: GainSplit | None = None
    significant: bool | None = None
    parts: dict[str, float] | None = None
    seeds: list[list[float]] | None = None


def compare_checkpoints(
    run: str | os.PathLike[str], first: Checkpoint | str | None = None, second: Checkpoint | str | None = None
) -> list[Comparison]:
    """Compare two checkpoints of a run on each of its tasks, losses and other measures, but not on geometry.

    Args:
        run: A run, or its folder.
        first: The checkpoint to start from: a `Checkpoint`, its address, its name in the report's tables, or a stage,
            which means that stage's last checkpoint. By default, each stage's last is compared with the next stage's,
            and a lone stage's first checkpoint with its last.
        second: The checkpoint to compare it with, named in the same way. Give both or neither.

    Returns:
        A record for each pair of checkpoints and each leading metric. A user's own measure has one for every metric.
    """
    if (first is None) != (second is None):
        raise InputError("Name two checkpoints to compare, or none.")
    if not (comparisons := comparisons_in(saved := Run.open(run), first, second)):
        names = dict.fromkeys(point.name for trace in read_behaviour([saved]) for point in trace.points)
        known = join_and(list(names), 8) or "none"
        raise InputError(f"{saved.path} has no task or loss that two such checkpoints share. Those evaluated: {known}.")
    return [comparison for comparison, _ in comparisons]


def comparisons_in(run: Run, first: Any = None, second: Any = None) -> list[tuple[Comparison, Curve]]:
    """Return what `compare_checkpoints` does, each record with the curve that it is about."""
    traces, comparisons = read_behaviour([run]), []
    for trace in traces:
        if first is None:
            comparisons += compare_curves(leading_curves(trace), default_pairs(trace))
        elif (start := find_point(trace, first)) and (end := find_point(trace, second)):
            comparisons += compare_curves(leading_curves(trace), [(start, end)])
    return comparisons


def comparisons_between(before: Run, after: Run) -> list[tuple[Comparison, str]]:
    """Compare the last checkpoints of two runs on all but geometry, where both measured alike, and give each title."""
    return [
        (comparison, curve.title)
        for span in _last_points(before, after, geometry=False)
        for curve in leading_curves(span.trace)
        if (comparison := _compare(curve, span.start, span.end, span.names))
    ]


def geometry_between(before: Run, after: Run) -> list[Span]:
    """Return a span from one run's last checkpoint to another's, for each geometry that both measured alike."""
    return _last_points(before, after, geometry=True)


def geometry_in(run: Run, first: str | None, second: str | None) -> list[Span]:
    """Return the spans of a run's geometries: between two checkpoints, or its stages, or else its two ends."""
    traces = [trace for trace in read_traces([run]) if not trace.superseded]
    return [
        span
        for trace in traces
        for span in (named_span(trace, first, second) if first else stage_spans(trace) or whole_span(trace))
    ]


def comparisons_of(span: Span) -> list[Comparison]:
    """Return the changes over a geometry's span, at every layer, in the form of any other measure's."""
    no_problems: dict[str, Any] = {"only_before": [], "only_after": [], "crossings": [], "crossing_is_clear": False}
    measure = span.trace.series.measure
    return [Comparison(measure, **asdict(change), **no_problems) for change in span.changes(all_layers=True)]


def _last_points(before: Run, after: Run, *, geometry: bool) -> list[Span]:
    names = run_names([before, after])
    traces = [
        [trace for trace in read_traces([run], geometry=geometry) if not trace.superseded] for run in (before, after)
    ]
    return [
        Span(
            first,
            start := first.points[-1],
            end := second.points[-1],
            (f"{names[before]} {start.name}", f"{names[after]} {end.name}"),
        )
        for first, second in product(*traces)
        if first.series.curve == second.series.curve
    ]


def default_pairs(trace: Trace) -> list[tuple[Point, Point]]:
    """Return the checkpoints to compare when the user names none.

    Each stage's end is paired with the point that the stage started from, or else with the end of the stage before.
    A lone stage's first checkpoint is paired with its last.
    """
    ends = [stage.points[-1] for stage in trace.stages]
    if len(ends) == 1 and not trace.stages[0].parent:
        return list(pairwise(dict.fromkeys([trace.points[0], *ends])))
    starts = [stage.parent or before for stage, before in zip(trace.stages, [None, *ends], strict=False)]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start]


def compare_curves(curves: list[Curve], pairs: list[tuple[Point, Point]]) -> list[tuple[Comparison, Curve]]:
    """Return a comparison, with its curve, for each pair of checkpoints and each curve that both of them have."""
    return [(comparison, curve) for pair in pairs for curve in curves if (comparison := _compare(curve, *pair))]


def _compare(curve: Curve, start: Point, end: Point, names: tuple[str, str] | None = None) -> Comparison | None:
    if not (change := paired_change(start, end, curve.metric, curve.variant)):
        return None
    scores, split = problem_scores(start, end, curve.metric, curve.variant), None
    if scores and curve.metric == "accuracy" and keys.is_sampled(curve.variant):
        cut = [point.value("truncated", curve.variant) or 0 for point in (start, end)]
        drawn, right = (
            np.rint([point.arrays[f"{curve.variant}/{name}"] for point in (start, end)])
            for name in ("samples", "correct")
        )
        split = split_gain(drawn, right, fewer_cut_off=cut[0] - cut[1])
    labels = (curve.trace.series.measure, curve.variant, curve.metric, *(names or (start.name, end.name)))
    return compare_problems(labels, change, scores, split)


def compare_problems(
    labels: tuple[str, str, str, str, str],
    change: PairedChange,
    scores: list[Any],
    split: GainSplit | None = None,
    numbers: Any = None,
) -> Comparison:
    """Return a comparison, given its first five fields and both sides' `problem_scores`, which may be unknown.

    `numbers` are those of the scores' problems, if they are not simply counted from 0.
    """
    # With no scores for single problems, there is no problem that only one side solves, and no crossing.
    before, after = scores or (np.zeros((0, 0)), np.zeros((0, 0)))
    numbers = np.arange(before.shape[1]) if numbers is None else numbers
    solved_before, solved_after = before.any(axis=0), after.any(axis=0)
    changes_by_k = list(map(paired_estimate, before, after))
    leads = [(k, at_k["value"] > 0) for k, at_k in enumerate(changes_by_k, 1) if abs(at_k["value"]) > 1e-12]
    each_leads = any(at_k["low"] > 0 for at_k in changes_by_k) and any(at_k["high"] < 0 for at_k in changes_by_k)
    return Comparison(
        *labels,
        **asdict(change),
        only_before=numbers[solved_before & ~solved_after].tolist(),
        only_after=numbers[solved_after & ~solved_before].tolist(),
        crossings=[k for (_, earlier_lead), (k, lead) in pairwise(leads) if lead != earlier_lead],
        crossing_is_clear=each_leads,
        split=split,
        significant=excludes_zero(change.low, change.high),
    )
