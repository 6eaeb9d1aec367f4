"""Whether behaviour and geometry move together across the checkpoints of a run."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from phasetrace.analysis.behaviour_curves import MEM, Curve, leading_curves
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import Point, Trace, latest_geometry, read_behaviour
from phasetrace.console import amount
from phasetrace.errors import InputError
from phasetrace.runs.run import Run
from phasetrace.stats.curves.correlation import MIN_POINTS, MIN_TESTED, SIGNIFICANCE, correlation, log_time

_ALL, _DETRENDED = "all", "trend removed"


@dataclass(frozen=True)
class Correlation:
    """The correlation of one behaviour with RankMe or alpha, over some of a run's checkpoints.

    Attributes:
        behaviour: The title of the behaviour's curve, such as `gsm8k greedy accuracy`.
        geometry: `rankme` or `alpha`.
        scope: Which checkpoints count: `all`; `trend removed`, which is all of them with the trend in training time
            taken out of both sides; or those of one phase.
        n: The number of checkpoints.
        pearson: Pearson's correlation.
        pearson_p: Its p-value, from a test of the changes between checkpoints. It is 1 where `n` is under 10.
        spearman: Spearman's rank correlation.
        spearman_p: Its p-value, from the same test.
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
    """Correlate a run's behaviour and imported scores with its RankMe and alpha, across checkpoints.

    Args:
        run: A run that has a geometry and at least one other measure or imported score, or its folder.
        metric: Correlate every curve that has this metric, such as `pass@16` or `length`. By default, those are each
            built-in measure's leading metrics, every metric of a user's own measure, and imported scores but losses.

    Returns:
        A record for each curve, each of RankMe and alpha, and each scope: all checkpoints, all with the trend in
        training time removed, and each phase.
    """
    opened = Run.open(run)
    correlations = correlations_of(latest_geometry(opened), read_behaviour([opened]), metric)
    if not correlations:
        raise InputError(
            f"{opened.path} has no {metric or 'behaviour'} that varies over {MIN_POINTS} or more checkpoints with "
            "geometry. Run `trace` and `evaluate` on the same series, into this run."
        )
    return correlations


def correlations_of(geometry: Trace, behaviour: Sequence[Trace], metric: str | None = None) -> list[Correlation]:
    """Return what `correlate` does, for traces that are already read. Only behaviour of the geometry's run counts."""
    times, correlations = _training_times(geometry), []
    scopes = [(scope, [point for point in times if point in points]) for scope, points in _scopes(geometry)]
    for title, values in [*_measured_values(geometry.run, behaviour, metric), *_imported_values(geometry, metric)]:
        for name, (scope, points) in product(("rankme", "alpha"), scopes):
            used = [point for point in points if point.checkpoint.address in values and point.row(name)]
            pair = [values[point.checkpoint.address] for point in used], [point.value(name) or 0 for point in used]
            clock = [times[point] for point in used]
            trend = _trend(geometry, clock) if scope == _DETRENDED else None
            linear, by_rank = (correlation(*pair, ranks=ranks, trend=trend, times=clock) for ranks in (False, True))
            if linear:
                # Where a behaviour only rises with time, its ranks are the trend, and nothing is left of them.
                correlations.append(Correlation(title, name, scope, len(used), *linear, *(by_rank or (0.0, 1.0))))
    return correlations


def significant_correlations(correlations: Sequence[Correlation]) -> list[Correlation]:
    """Return the overall correlations with RankMe that pass their test, with the smallest p-value first.

    The level of the test is shared among the behaviours by Bonferroni's rule.
    """
    overall = [result for result in correlations if (result.geometry, result.scope) == ("rankme", _ALL)]
    tested = sorted((result for result in overall if result.n >= MIN_TESTED), key=lambda result: result.pearson_p)
    return [result for result in tested if result.pearson_p < SIGNIFICANCE / len(tested)]


def _measured_values(run: Run, traces: Sequence[Trace], metric: str | None) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the title of each curve to correlate, and its values by checkpoint address."""
    for trace in (trace for trace in traces if trace.run is run):
        leading = [Curve(trace, *MEM)] if trace.kind == "alignment" else leading_curves(trace)
        for curve in [Curve(trace, *key) for key in trace.row_keys if key[1] == metric] if metric else leading:
            values = {point.checkpoint.address: row["value"] for point in trace.points if (row := curve.row(point))}
            yield curve.title, values


def _imported_values(geometry: Trace, metric: str | None) -> list[tuple[str, dict[str, float]]]:
    """Return the title of each imported score to correlate, and its values by checkpoint address."""
    scores: dict[str, dict[str, float]] = {}
    points = {
        (stage, axis, getattr(point.checkpoint, axis)): point
        for stage in geometry.stages
        for point in stage.points
        for axis in ("step", "tokens")
    }
    for stage, row in geometry.scores:
        axis = "tokens" if row["step"] is None else "step"
        is_wanted = row["metric"] == metric if metric else "loss" not in row["metric"]
        if stage and is_wanted and (point := points.get((stage, axis, row[axis]))):
            scores.setdefault(f"{row['metric']} (imported)", {})[point.checkpoint.address] = row["value"]
    return list(scores.items())


def _scopes(trace: Trace) -> Iterator[tuple[str, set[Point]]]:
    """Yield the name and the points of each set of checkpoints to correlate over."""
    yield _ALL, set(trace.points)
    yield _DETRENDED, set(trace.points)
    for stage in trace.stages:
        for phase in phases_of_stage(trace, stage).phases:
            inside = [
                point for point in stage.points if phase.start <= getattr(point.checkpoint, phase.axis) <= phase.end
            ]
            prefix = f"{stage.name}: " if len(trace.stages) > 1 else ""
            yield f"{prefix}{phase.name} to {amount(phase.end)}", {point.continues or point for point in inside}


def _training_times(trace: Trace) -> dict[Point, float]:
    """Return how much training each point has had, in rising order: in tokens, else steps, else as a plain index.

    A stage's count goes on from the end of the stage before.
    """
    axis = next((axis for axis in ("tokens", "step") if all(stage.has_axis(axis) for stage in trace.stages)), None)
    if axis is None:
        return {point: index for index, point in enumerate(trace.points, 1)}
    times: dict[Point, float] = {}
    for stage in trace.stages:
        start = max(times.values(), default=0)
        for point in sorted(stage.points, key=lambda point: getattr(point.checkpoint, axis)):
            if not point.continues:
                times[point] = start + getattr(point.checkpoint, axis)
    return times


def _trend(trace: Trace, times: Sequence[float]) -> Any:
    """Return the trend to remove: the logarithm of training time, or plain order if there are several stages."""
    is_timed = len(trace.stages) == 1 and any(map(trace.stages[0].has_axis, ("tokens", "step")))
    return log_time(times) if is_timed else range(len(times))
