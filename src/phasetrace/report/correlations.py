"""Whether behaviour and geometry move together across checkpoints."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from phasetrace.console import Table, amount
from phasetrace.errors import InputError
from phasetrace.report.behaviour import Curve, leading_curves, read_behaviour
from phasetrace.report.phasing import current_trace, stage_phasing
from phasetrace.report.traces import Point, Trace
from phasetrace.runs.run import Run
from phasetrace.stats.correlation import FEWEST_POINTS, correlation

NO_CAUSE = (
    "A correlation across checkpoints shows no cause: both sides change with training. Neighbouring checkpoints are "
    "not independent either, so these p-values are too small, and they are not corrected for their number."
)
ALL, DETRENDED = "all", "trend removed"


@dataclass(frozen=True)
class Correlation:
    """`scope` is `all`, `trend removed`, or a phase. `geometry` is `rankme` or `alpha`."""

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
    found, scopes = [], list(_scopes(geometry))
    for title, values in _behaviours(geometry, behaviour, metric):
        for name in ("rankme", "alpha"):
            for scope, points in scopes:
                used = [one for one in points if one.checkpoint.address in values and one.value(name) is not None]
                pair = [values[one.checkpoint.address] for one in used], [one.value(name) or 0 for one in used]
                trend = _training_time(geometry, used) if scope == DETRENDED else None
                linear, by_rank = (correlation(*pair, ranks=ranks, trend=trend) for ranks in (False, True))
                if linear:
                    # Where a behaviour only rises with time, its ranks are the trend, and nothing is left of them.
                    found.append(Correlation(title, name, scope, len(used), *linear, *(by_rank or (0.0, 1.0))))
    return found


def correlation_table(found: Sequence[Correlation]) -> Table:
    rows = [
        [one.behaviour, "RankMe" if one.geometry == "rankme" else "alpha", one.scope, str(one.n)]
        + [f"{r:+.2f} (p {p:.2g})" for r, p in ((one.pearson, one.pearson_p), (one.spearman, one.spearman_p))]
        for one in found
    ]
    return Table(["Behaviour", "Against", "Checkpoints", "Count", "Pearson", "Spearman"], rows, NO_CAUSE)


def correlation_sentences(found: Sequence[Correlation]) -> list[str]:
    by_key = {(one.behaviour, one.scope): one for one in found if one.geometry == "rankme"}
    sentences = []
    for (title, scope), one in by_key.items():
        if scope == ALL:
            rest = by_key.get((title, DETRENDED))
            after = f", and {rest.pearson:+.2f} once the trend in training time is removed" if rest else ""
            sentences.append(
                f"Over {one.n} checkpoints, {title} has a Pearson correlation of {one.pearson:+.2f} with RankMe{after}."
            )
    return [*sentences[:3], *["These correlations show no cause."] * bool(sentences)]


def _behaviours(
    geometry: Trace, behaviour: Sequence[Trace], metric: str | None
) -> Iterator[tuple[str, dict[str, float]]]:
    """Values by address."""
    for trace in (one for one in behaviour if one.run is geometry.run):
        keys = dict.fromkeys(key for point in trace.points for key in point.rows if key[1] == metric)
        for curve in [Curve(trace, *key) for key in keys] if metric else leading_curves(trace):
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


def _scopes(trace: Trace) -> Iterator[tuple[str, list[Point]]]:
    yield ALL, trace.points
    yield DETRENDED, trace.points
    for stage in trace.stages:
        for phase in stage_phasing(trace, stage).phases:
            inside = [
                point for point in stage.points if phase.start <= getattr(point.checkpoint, phase.axis) <= phase.end
            ]
            of = f"{stage.name}: " * (len(trace.stages) > 1)
            yield f"{of}{phase.name} to {amount(phase.end)}", inside


def _training_time(trace: Trace, points: Sequence[Point]) -> list[float]:
    """The logarithm of the step, with step 0 at half of the next. Across stages, whose counters restart, mere order."""
    axis = next((axis for axis in ("tokens", "step") if len(trace.stages) == 1 and trace.stages[0].has(axis)), None)
    if axis is None:
        return [float(trace.points.index(point)) for point in points]
    values = [getattr(point.checkpoint, axis) for point in points]
    return [math.log(value or min(filter(None, values), default=2) / 2) for value in values]
