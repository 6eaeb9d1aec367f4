"""Whether behaviour and geometry move together across checkpoints."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.analysis.phases import current_trace, phases_of_stage
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import Table, amount
from phasetrace.errors import InputError
from phasetrace.report.sections.alignment import MEM
from phasetrace.report.sections.behaviour import Curve, kind_of, leading_curves, read_behaviour
from phasetrace.runs.run import Run
from phasetrace.stats.curves.correlation import FEWEST_POINTS, FEWEST_TESTED, LEVEL, correlation, log_time

_FOOTNOTE = (
    "Unrelated curves often have a large correlation, so rely only on one with a small p. That is from a test of the "
    "changes between checkpoints, one row at a time. Even a correlation that passes shows no cause."
)
ALL, DETRENDED = "all", "trend removed"


@dataclass(frozen=True)
class Correlation:
    """`scope` is `all`, `trend removed`, or a phase. `geometry` is `rankme` or `alpha`.

    The p-values are from a test of the changes between checkpoints, and are 1 where `n` is under 10.
    """

    behaviour: str
    geometry: str
    scope: str
    n: int
    pearson: float
    pearson_p: float
    spearman: float
    spearman_p: float


def correlate(run: str | os.PathLike[str], metric: str | None = None) -> list[Correlation]:
    """Each leading behaviour and imported score of a run, or each that has this `metric`, against its geometry."""
    opened = Run.open(run)
    found = correlations_of(current_trace(opened), read_behaviour([opened]), metric)
    if not found:
        raise InputError(
            f"{opened.path} has no {metric or 'behaviour'} that varies over {FEWEST_POINTS} or more checkpoints with "
            "geometry. Run `trace` and `evaluate` on the same series, into this run."
        )
    return found


def correlations_of(geometry: Trace, behaviour: Sequence[Trace], metric: str | None = None) -> list[Correlation]:
    times = _times(geometry)
    found, scopes = [], [(scope, [one for one in times if one in points]) for scope, points in _scopes(geometry)]
    for title, values in _behaviours(geometry, behaviour, metric):
        for name in ("rankme", "alpha"):
            for scope, points in scopes:
                used = [one for one in points if one.checkpoint.address in values and one.value(name) is not None]
                pair = [values[one.checkpoint.address] for one in used], [one.value(name) or 0 for one in used]
                clock = [times[point] for point in used]
                trend = _trend(geometry, clock) if scope == DETRENDED else None
                linear, by_rank = (correlation(*pair, ranks=ranks, trend=trend, times=clock) for ranks in (False, True))
                if linear:
                    # Where a behaviour only rises with time, its ranks are the trend, and nothing is left of them.
                    found.append(Correlation(title, name, scope, len(used), *linear, *(by_rank or (0.0, 1.0))))
    return found


def correlation_table(found: Sequence[Correlation]) -> Table:
    rows = [
        [one.behaviour, "RankMe" if one.geometry == "rankme" else "alpha", one.scope, str(one.n)]
        + [
            f"{r:+.2f} (p {p:.2g})" if one.n >= FEWEST_TESTED else f"{r:+.2f} (too few to test)"
            for r, p in ((one.pearson, one.pearson_p), (one.spearman, one.spearman_p))
        ]
        for one in found
    ]
    return Table(["Behaviour", "Against", "Checkpoints", "Count", "Pearson", "Spearman"], rows, _FOOTNOTE)


def correlation_sentences(found: Sequence[Correlation]) -> list[str]:
    """For the behaviours whose correlation with RankMe passes, at a level that Bonferroni's rule shares among them."""
    tested = [one for one in found if (one.geometry, one.scope) == ("rankme", ALL) and one.n >= FEWEST_TESTED]
    passing = sorted((one for one in tested if one.pearson_p < LEVEL / len(tested)), key=lambda one: one.pearson_p)
    sentences = [
        f"Over {one.n} checkpoints, {one.behaviour} has a Pearson correlation of {one.pearson:+.2f} with RankMe, and "
        f"their changes from one checkpoint to the next bear that out (p {one.pearson_p:.2g})."
        for one in passing[:3]
    ]
    return [*sentences, *["A correlation shows no cause."] * bool(sentences)]


def _behaviours(
    geometry: Trace, behaviour: Sequence[Trace], metric: str | None
) -> Iterator[tuple[str, dict[str, float]]]:
    """Values by address."""
    for trace in (one for one in behaviour if one.run is geometry.run):
        keys = dict.fromkeys(key for point in trace.points for key in point.rows if key[1] == metric)
        leading = [Curve(trace, *MEM)] if kind_of(trace) == "alignment" else leading_curves(trace)
        for curve in [Curve(trace, *key) for key in keys] if metric else leading:
            yield (
                curve.title,
                {point.checkpoint.address: row["value"] for point in trace.points if (row := curve.row(point))},
            )
    scores: dict[str, dict[str, float]] = {}
    places = {
        (stage, axis, getattr(point.checkpoint, axis)): point
        for stage in geometry.stages
        for point in stage.points
        for axis in ("step", "tokens")
    }
    for stage, row in geometry.scores:
        axis = "tokens" if row["step"] is None else "step"
        if (
            stage
            and metric in (None, row["metric"])
            and "loss" not in row["metric"] * (not metric)
            and (point := places.get((stage, axis, row[axis])))
        ):
            scores.setdefault(f"{row['metric']} (imported)", {})[point.checkpoint.address] = row["value"]
    yield from scores.items()


def _scopes(trace: Trace) -> Iterator[tuple[str, set[Point]]]:
    yield ALL, set(trace.points)
    yield DETRENDED, set(trace.points)
    for stage in trace.stages:
        for phase in phases_of_stage(trace, stage).phases:
            inside = {
                point.continues or point
                for point in stage.points
                if phase.start <= getattr(point.checkpoint, phase.axis) <= phase.end
            }
            of = f"{stage.name}: " * (len(trace.stages) > 1)
            yield f"{of}{phase.name} to {amount(phase.end)}", inside


def _times(trace: Trace) -> dict[Point, float]:
    """Each point's training so far, in rising order. A stage's counter goes on from the end of the stage before.

    Where a stage has neither tokens nor steps, it is mere order.
    """
    axis = next((axis for axis in ("tokens", "step") if all(stage.has(axis) for stage in trace.stages)), None)
    if axis is None:
        return {point: at for at, point in enumerate(trace.points, 1)}
    times: dict[Point, float] = {}
    for stage in trace.stages:
        start = max(times.values(), default=0)
        for point in sorted(stage.points, key=lambda point: getattr(point.checkpoint, axis)):
            if not point.continues:
                times[point] = start + getattr(point.checkpoint, axis)
    return times


def _trend(trace: Trace, times: Sequence[float]) -> Any:
    """The logarithm of training time. Across stages, each of which starts slowly again, mere order."""
    is_timed = len(trace.stages) == 1 and any(map(trace.stages[0].has, ("tokens", "step")))
    return log_time(times) if is_timed else range(len(times))
