"""Whether behaviour and geometry move together across the checkpoints of a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from phasetrace.analysis.behaviour_curves import MEM, Curve, leading_curves
from phasetrace.analysis.imported_scores import (
    ImportedCurve,
    imported_curves,
    imported_in,
    runs_and_others,
    score_title,
)
from phasetrace.analysis.phases import geometry_curves, phases_of_curve, phases_of_stage
from phasetrace.analysis.traces import Point, Trace, read_behaviour, read_traces
from phasetrace.console import amount
from phasetrace.data.logs.sources import ScoreSources, as_sources, read_scores
from phasetrace.errors import InputError, warn
from phasetrace.runs.imported_rows import likeness
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run
from phasetrace.stats.curves.correlation import MIN_POINTS, MIN_TESTED, SIGNIFICANCE, correlation, log_time
from phasetrace.stats.curves.phases import Phase

_GEOMETRY = ("rankme", "alpha")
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


def correlate(run: ScoreSources, metric: str | None = None, *, scores: ScoreSources = ()) -> list[Correlation]:
    """Correlate behaviour and imported scores with RankMe and alpha, across checkpoints.

    Args:
        run: A run that has a geometry, or its folder; or logs, results and tables, of which one has RankMe by step.
        metric: Correlate every curve that has this metric, such as `pass@16`, `acc` or `sciq acc`. By default,
            each built-in measure's leading metrics, every metric of a user's own, and imported scores but losses.
        scores: More logs, results and tables, in any form that `import_results` takes. They are not stored.

    Returns:
        A record for each curve, each of RankMe and alpha, and each scope: all checkpoints, all with the trend in
        training time removed, and each phase.
    """
    runs, others = runs_and_others(run)
    if len(runs) > 1:
        raise InputError("Name one run at a time.")
    added = read_scores([*others, *as_sources(scores)])
    imported = imported_in(next(iter(runs), None), added)
    for message in imported.warnings:
        warn(message)
    if traces := read_traces(runs):
        correlations = correlations_of(traces[0], read_behaviour(runs), metric, imported.current)
    elif geometry_curves(imported_curves(imported.current)):
        correlations = correlations_of_imported(imported.current, metric)
    else:
        subject = f"{runs[0].path} has no geometry yet" if runs else "None of these has values of rankme by step"
        raise InputError(f"{subject}. Run `phasetrace trace` first, or add a table of RankMe.")
    if not correlations:
        raise InputError(
            f"There is no {metric or 'behaviour'} that varies over {MIN_POINTS} or more checkpoints with geometry. "
            "Run `trace` and `evaluate` on the same series, into one run, or import scores at the same steps."
        )
    return correlations


def correlations_of(
    geometry: Trace, behaviour: Sequence[Trace], metric: str | None = None, imported: Sequence[Row] | None = None
) -> list[Correlation]:
    """Return what `correlate` does, for traces that are already read. Only behaviour of the geometry's run counts.

    `imported` stands in for the rows that the run has imported.
    """
    times = _training_times(geometry)
    names = {point: point.checkpoint.address for point in times}
    is_timed = len(geometry.stages) == 1 and any(map(geometry.stages[0].has_axis, ("tokens", "step")))
    imported = imported_in(geometry.run).current if imported is None else imported
    return _correlate(
        [*_measured_values(geometry.run, behaviour, metric), *_imported_values(geometry, imported, metric)],
        {name: {names[point]: point.value(name) or 0 for point in times if point.row(name)} for name in _GEOMETRY},
        {names[point]: time for point, time in times.items()},
        [(scope, {names[point] for point in points if point in names}) for scope, points in _phases(geometry)],
        log_time if is_timed else lambda clock: range(len(clock)),
    )


def correlations_of_imported(rows: Sequence[Row], metric: str | None) -> list[Correlation]:
    """Correlate each imported curve of RankMe, and its alpha, with the other imported curves at the same steps.

    Those are the curves of the training whose name fits best. Where none fits, all count, each under its own name.
    """
    curves = imported_curves(rows)
    geometries, correlations = geometry_curves(curves), []
    others = [curve for curve in curves if not any(map(curve.is_metric, _GEOMETRY))]
    for name, rankme, alpha in geometries:
        axis, fits = rankme.axis, {curve: likeness(curve.name, rankme.name) for curve in others}
        # A curve that fits another geometry's name better is that one's.
        rivals = {curve: max(likeness(curve.name, other.name) for _, other, _ in geometries) for curve in others}
        named = {curve.title for curve in others if fits[curve]}
        chosen = [
            curve for curve in others if fits[curve] == rivals[curve] and (fits[curve] or curve.title not in named)
        ]
        chosen = [curve for curve in chosen if _is_wanted(curve.metric, curve.title, metric)]
        is_plain = len(geometries) == 1 and len({curve.title for curve in chosen}) == len(chosen)

        def values(curve: ImportedCurve | None, axis: str = axis) -> dict[Any, float]:
            return {row[axis]: row["value"] for row in (curve.rows if curve else ()) if row[axis] is not None}

        suffix, times = f", against {name}" if len(geometries) > 1 else "", sorted(values(rankme))
        with suppress(InputError):
            phases = phases_of_curve(rankme, None, name, None, axis).phases
            correlations += _correlate(
                [(f"{c.title} ({'imported' if is_plain else c.name + suffix})", values(c)) for c in chosen],
                {"rankme": values(rankme), "alpha": values(alpha)},
                {time: time for time in times},
                [(_phase_scope(p, ""), {time for time in times if p.start <= time <= p.end}) for p in phases],
                log_time,
            )
    return correlations


def _correlate(
    behaviours: Sequence[tuple[str, Mapping[Any, float]]],
    geometry: Mapping[str, Mapping[Any, float]],
    times: Mapping[Any, float],
    phases: Sequence[tuple[str, set[Any]]],
    trend_of: Callable[[list[float]], Any],
) -> list[Correlation]:
    """Correlate each behaviour with each metric of the geometry, in each scope.

    Args:
        behaviours: Each one's title, and its values by checkpoint.
        geometry: The values of RankMe and alpha, by checkpoint.
        times: How much training each checkpoint has had, in rising order.
        phases: The name and the checkpoints of each phase.
        trend_of: Gives the trend to remove, from some checkpoints' times.
    """
    scopes, correlations = [(_ALL, set(times)), (_DETRENDED, set(times)), *phases], []
    for (title, values), name, (scope, inside) in product(behaviours, _GEOMETRY, scopes):
        used = [point for point in times if point in inside and point in values and point in geometry[name]]
        pair = [values[point] for point in used], [geometry[name][point] for point in used]
        clock = [times[point] for point in used]
        trend = trend_of(clock) if scope == _DETRENDED else None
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


def _imported_values(geometry: Trace, rows: Sequence[Row], metric: str | None) -> list[tuple[str, dict[str, float]]]:
    """Return the title of each imported score and logged value to correlate, and its values by checkpoint address."""
    scores: dict[str, dict[str, float]] = {}
    points = {
        (stage, axis, getattr(point.checkpoint, axis)): point
        for stage in geometry.stages
        for point in stage.points
        for axis in ("step", "tokens")
    }
    for stage, row in geometry.training_logs:
        axis = "tokens" if row["step"] is None else "step"
        if stage and _is_wanted(row["metric"], "", metric) and (point := points.get((stage, axis, row[axis]))):
            scores.setdefault(f"{row['metric']} (imported)", {})[point.checkpoint.address] = row["value"]
    for row in rows:
        if row["checkpoint"] and _is_wanted(row["metric"], score_title(row), metric):
            scores.setdefault(f"{score_title(row)} (imported)", {})[row["checkpoint"]] = row["value"]
    return list(scores.items())


def _is_wanted(name: str, title: str, metric: str | None) -> bool:
    return metric in (name, title) if metric else "loss" not in name


def _phases(trace: Trace) -> Iterator[tuple[str, set[Point]]]:
    """Yield the name and the points of each phase."""
    for stage in trace.stages:
        for phase in phases_of_stage(trace, stage).phases:
            inside = [
                point for point in stage.points if phase.start <= getattr(point.checkpoint, phase.axis) <= phase.end
            ]
            prefix = f"{stage.name}: " if len(trace.stages) > 1 else ""
            yield _phase_scope(phase, prefix), {point.continues or point for point in inside}


def _phase_scope(phase: Phase, prefix: str) -> str:
    return f"{prefix}{phase.name} to {amount(phase.end)}"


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
