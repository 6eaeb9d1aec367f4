"""Comparisons within a run: of geometry from stage to stage, and of behaviour between two checkpoints.

Both take their numbers from `paired_change`, and differ only in which checkpoints and metrics they choose.
"""

import math
import os
import re
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import Curve, leading_curves
from phasetrace.analysis.paired_change import PairedChange, paired_change, problem_scores
from phasetrace.analysis.rollouts.gain import GainSplit, split_gain
from phasetrace.analysis.traces import Point, Stage, Trace, latest_geometry, read_behaviour, read_traces, run_names
from phasetrace.console import join_and
from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS
from phasetrace.stats.mean_intervals import paired_estimate

_BRANCH_NUMBER = re.compile(r"[-_](ingredient|seed|branch)[-_]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class StageChange:
    """How RankMe or alpha moved from one stage of a run to the next.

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


@dataclass(frozen=True)
class Comparison:
    """How one metric of a measure other than geometry moved from one checkpoint to another.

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


def compare_stages(run: str | os.PathLike[str]) -> list[StageChange]:
    """Compute the change in RankMe and in alpha from each stage of a run to the next.

    Args:
        run: A run that has a geometry, or its folder.

    Returns:
        A record for each pair of stages and each of the two metrics, with a paired 95% interval for the change.
    """
    return stage_changes_of(latest_geometry(Run.open(run)))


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
    return [comparison for comparison, _ in comparisons_in(Run.open(run), first, second)]


def stage_changes_of(trace: Trace) -> list[StageChange]:
    """Return the change in RankMe and in alpha from each stage of a geometry to the next."""
    changes: list[StageChange] = []
    branch_parent = previous = None
    branch_name, names = "", dict[Point, str]()
    for stage in trace.stages:
        # OLMo's ingredients are parallel: each leaves from the same parent, not from the one listed before it.
        if _BRANCH_NUMBER.sub("", stage.name) != branch_name:
            branch_parent, branch_name = previous, _BRANCH_NUMBER.sub("", stage.name)
        previous = stage.parent or branch_parent
        for point, name in _points_to_compare(stage).items():
            names[point] = name
            for metric in ("rankme", "alpha"):
                if previous and (change := paired_change(previous, point, metric)):
                    significant = excludes_zero(change.low, change.high)
                    # Identical weights give a margin of nothing, which rounding alone would then exceed.
                    significant = significant and not math.isclose(change.before, change.after, rel_tol=1e-5)
                    start = names.get(previous, previous.name)
                    changes.append(StageChange(start, name, metric, significant=significant, **asdict(change)))
            previous = point
    return changes


def comparisons_in(run: Run, first: Any = None, second: Any = None) -> list[tuple[Comparison, Curve]]:
    """Return what `compare_checkpoints` does, each record with the curve that it is about."""
    traces, comparisons = read_behaviour([run]), []
    for trace in traces:
        if first is None:
            comparisons += compare_curves(leading_curves(trace), default_pairs(trace))
        elif (start := _find_point(trace, first)) and (end := _find_point(trace, second)):
            comparisons += compare_curves(leading_curves(trace), [(start, end)])
    if not comparisons:
        known = join_and(list(dict.fromkeys(point.name for trace in traces for point in trace.points)), 8) or "none"
        raise InputError(f"{run.path} has no task or loss that two such checkpoints share. Those evaluated: {known}.")
    return comparisons


def comparisons_between(before: Run, after: Run) -> list[tuple[Comparison, str]]:
    """Compare the last checkpoints of two runs on all that both measured alike, and give each curve's title."""
    comparisons, names = [], run_names([before, after])
    traces = [[trace for trace in read_traces([run]) if not trace.superseded] + read_behaviour([run]) for run in names]
    for first, second in ((first, second) for first in traces[0] for second in traces[-1]):
        if first.series.curve != second.series.curve:
            continue
        start, end = first.points[-1], second.points[-1]
        is_geometry = first.kind == "geometry"
        curves = (
            [Curve(first, start.headline, name) for name in ("rankme", "alpha")]
            if is_geometry
            else leading_curves(first)
        )
        for curve in curves:
            if comparison := _compare(
                curve, start, end, (f"{names[before]} {start.name}", f"{names[after]} {end.name}")
            ):
                comparisons.append((comparison, curve.title))
    return comparisons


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


def excludes_zero(low: float | None, high: float | None) -> bool | None:
    """Return whether an interval lies wholly above or below 0, or None if there is no interval."""
    return None if low is None or high is None else low > 0 or high < 0


def _points_to_compare(stage: Stage) -> dict[Point, str]:
    """Return the end of a stage that is long enough for phases, or every point of a shorter one, each with a name."""
    if len(stage.points) == 1:
        return {stage.points[0]: stage.name}
    if len(stage.points) >= MIN_CHECKPOINTS and stage.has_axis("step"):
        return {stage.last_by_step: f"the end of {stage.name}"}
    return {point: point.name for point in stage.points if not point.continues}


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
    )


def _find_point(trace: Trace, name: Checkpoint | str) -> Point | None:
    wanted = name.address if isinstance(name, Checkpoint) else name
    spellings = {wanted, os.path.abspath(wanted)}  # noqa: PTH100 - a link's own name is the address
    exact = [point for point in trace.points if spellings & {point.name, point.checkpoint.address}]
    return next(reversed(exact or [point for point in trace.points if point.checkpoint.stage == wanted]), None)
