"""Two checkpoints on the same problems: the paired difference, where pass@k crosses, and what only one solves."""

import os
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from phasetrace.analysis.stage_changes import OTHER_TOKENS
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import counted, listed, number
from phasetrace.errors import InputError
from phasetrace.report.sections.behaviour import Curve, kind_of, leading_curves, read_behaviour
from phasetrace.report.sections.geometry_findings import signed
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.runs.storage.results import read_arrays
from phasetrace.stats.means import paired_estimate, ratio_change_estimate
from phasetrace.stats.pass_at_k import pass_curves
from phasetrace.stats.rank_agreement import change_estimate


@dataclass(frozen=True)
class Comparison:
    """`low` and `high` bound the paired change `after - before` at 95%.

    `only_before` and `only_after` are the problems, by their places from 0, that one side gets right at least once and
    the other never. For pass@k, `crossings` are the k at which the lead changes sides, and `crossing_is_clear` says
    that each side leads somewhere by more than the interval at that k. `reason` says why a change has no interval.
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


def compare_checkpoints(
    run: str | os.PathLike[str], first: Checkpoint | str | None = None, second: Checkpoint | str | None = None
) -> list[Comparison]:
    """Each task and loss of a run, between two of its checkpoints: by default each stage's last and the next one's.

    A checkpoint is named by its address, its name in the tables, or its stage, which means that stage's last.
    """
    if (first is None) != (second is None):
        raise InputError("Name two checkpoints to compare, or none.")
    return [one for one, _ in comparisons_in(Run.open(run), first, second)]


def comparisons_in(run: Run, first: Any = None, second: Any = None) -> list[tuple[Comparison, Curve]]:
    traces, found = read_behaviour([run]), []
    for trace in traces:
        named = [] if first is None else [_named(trace, one) for one in (first, second)]
        pairs = usual_pairs(trace) if first is None else [(named[0], named[1])] if named[0] and named[1] else []
        found += [(one, curve) for pair in pairs for curve in leading_curves(trace) if (one := compared(curve, *pair))]
    if not found:
        known = listed(list(dict.fromkeys(point.name for trace in traces for point in trace.points)), 8) or "none"
        raise InputError(f"{run.path} has no task or loss that two such checkpoints share. Those evaluated: {known}.")
    return found


def usual_pairs(trace: Trace) -> list[tuple[Point, Point]]:
    """Each stage's end, after the point that the stage started from, or else after the end of the one before."""
    ends = [stage.points[-1] for stage in trace.stages]
    if len(ends) == 1 and not trace.stages[0].parent:
        return list(pairwise(dict.fromkeys([trace.points[0], *ends])))
    starts = [stage.parent or before for stage, before in zip(trace.stages, [None, *ends], strict=False)]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start]


def compared(curve: Curve, start: Point, end: Point) -> Comparison | None:
    rows, arrays = [curve.row(point) for point in (start, end)], [_arrays_of(point) for point in (start, end)]
    if not (rows[0] and rows[1]):
        return None
    only: list[list[int]] = [[], []]
    crossings: list[int] = []
    change, clear, reason = {"low": None, "high": None}, False, None
    if all(f"{curve.variant}/correct" in one for one in arrays):
        counts = [one[f"{curve.variant}/samples"] for one in arrays]
        right = [one[f"{curve.variant}/{'correct' if curve.metric == 'accuracy' else 'passes'}"] for one in arrays]
        if curve.metric == "accuracy":
            change = paired_estimate(right[0] / counts[0], right[1] / counts[1])
        else:
            before, after = (pass_curves(n, c, int(curve.metric[5:])).T for n, c in zip(counts, right, strict=True))
            changes = list(map(paired_estimate, before, after))
            change, (crossings, clear) = changes[-1], _crossings(changes)
        only = [np.flatnonzero((mine > 0) & (other == 0)).tolist() for mine, other in (right, right[::-1])]
    elif kind_of(curve.trace) == "loss":
        reason = _why_unpaired(curve.metric, start, end, arrays)
        change = change if reason else _loss_change(curve.metric, *arrays)
    elif (name := f"{curve.variant}/resampled") in arrays[0].keys() & arrays[1].keys():
        change = change_estimate(rows[1]["value"] - rows[0]["value"], arrays[1][name] - arrays[0][name])
    labels = (curve.trace.series.measure, curve.variant, curve.metric, start.name, end.name)
    values = (rows[0]["value"], rows[1]["value"], change["low"], change["high"])
    return Comparison(*labels, *values, only[0], only[1], crossings, clear, reason)


def _why_unpaired(metric: str, start: Point, end: Point, arrays: list[dict[str, Any]]) -> str | None:
    if not np.array_equal(*(one.get("held-out/places", np.arange(len(one["held-out/tokens"]))) for one in arrays)):
        return "There is no verdict, since some rows were too long for one of the two only. Raise max_tokens."
    same_counts = np.array_equal(*(one["held-out/tokens"] for one in arrays))
    same_ids = same_counts and start.details.get("token_ids") == end.details.get("token_ids")
    return OTHER_TOKENS if metric == "loss" and not same_ids else None


def _loss_change(metric: str, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    sides = []
    for one in (before, after):
        logprobs = one["held-out/logprobs"]
        if metric == "margin":
            sides.append((logprobs[:, 0] - logprobs[:, 1], np.ones(len(logprobs))))
        elif metric == "loss":
            sides.append((-logprobs[:, 0], one["held-out/tokens"]))
        else:
            sides.append((-logprobs[:, 0] / np.log(2), one["held-out/bytes"]))
    return ratio_change_estimate(*sides)


def _arrays_of(point: Point) -> dict[str, Any]:
    return (
        read_arrays(point.run, point.key)
        if point.details.get("kind") in ("accuracy", "forecast", "loss", "alignment")
        else {}
    )


def comparison_sentences(one: Comparison, title: str) -> list[str]:
    sentence = f"From {one.start} to {one.end}, {title} goes from {number(one.before)} to {number(one.after)}"
    if one.low is not None and one.high is not None:
        verdict = "more than" if one.low > 0 or one.high < 0 else "within"
        sentence += f", {verdict} the uncertainty of the change ({signed(one.low)} to {signed(one.high)})"
    if not one.metric.startswith("pass@"):
        return [f"{sentence}. {one.reason or ''}".rstrip()]
    solved = f"Only the first solves {counted(len(one.only_before), 'problem')}, "
    solved += f"and only the second {len(one.only_after):,}."
    doubt = "" if one.crossing_is_clear else ", but the leads are within their uncertainty on one side or both"
    crossing = f"cross at k = {listed(list(map(str, one.crossings)))}{doubt}" if one.crossings else "do not cross"
    return [f"{sentence}. {solved} Their pass@k curves {crossing}."]


def _crossings(changes: list[dict[str, Any]]) -> tuple[list[int], bool]:
    leads = [(k, change["value"] > 0) for k, change in enumerate(changes, 1) if abs(change["value"]) > 1e-12]
    clear = any(change["low"] > 0 for change in changes) and any(change["high"] < 0 for change in changes)
    return [k for (_, before), (k, after) in pairwise(leads) if before != after], clear


def _named(trace: Trace, name: Checkpoint | str) -> Point | None:
    wanted = name.address if isinstance(name, Checkpoint) else name
    spellings = {wanted, os.path.abspath(wanted)}  # noqa: PTH100 - a link's own name is the address
    exact = [point for point in trace.points if spellings & {point.name, point.checkpoint.address}]
    return next(reversed(exact or [point for point in trace.points if point.checkpoint.stage == wanted]), None)
