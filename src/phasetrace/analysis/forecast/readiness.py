"""Reads the forecasts that a run holds: each checkpoint's verdict, and its figures by round or by group size."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from phasetrace import keys
from phasetrace.analysis.forecast.verdict import CUT_OFF, READY
from phasetrace.analysis.traces import Point, Trace, read_behaviour
from phasetrace.analysis.truncation_warnings import cause_and_advice
from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint, Row
from phasetrace.runs.run import Run


@dataclass(frozen=True)
class Readiness:
    """Whether one checkpoint is ready for RL.

    Attributes:
        checkpoint: The checkpoint that was sampled.
        measure: The name of the `Forecast` measure.
        verdict: `ready`, `too early`, `nothing to amplify`, `already saturated` or `too few samples to say`.
        reason: A sentence that gives the figures behind the verdict.
        switch_round: The round of STaR after which greedy decoding turns long, or None if it is not forecast to.
        ceiling: The highest sampled accuracy that shifting between formats can reach, or None if no sample is rewarded.
    """

    checkpoint: Checkpoint
    measure: str
    verdict: str
    reason: str
    switch_round: int | None
    ceiling: float | None


def readiness(run: str | os.PathLike[str]) -> list[Readiness]:
    """Return the verdict of each forecast in a run, in training order.

    Args:
        run: A run that was made by `phasetrace forecast` or with a `Forecast` measure, or its folder.
    """
    traces = [trace for trace in read_behaviour([Run.open(run)]) if trace.kind == "forecast"]
    if not traces:
        raise InputError(f"{os.fspath(run)} holds no forecast. Make one with `phasetrace forecast`, or a Forecast.")
    return [readiness_at(trace, point) for trace in traces for point in trace.points]


def readiness_at(trace: Trace, point: Point) -> Readiness:
    """Return one checkpoint's verdict. A reason that mentions cut-off samples also gets their cause, and advice."""
    reason, cut_off, _ = str(point.details["reason"]).partition(CUT_OFF)
    if cut_off:
        reason = f"{reason}{cut_off} {cause_and_advice(trace, point, sampled_variant(point))}".rstrip()
    switch, ceiling = point.value("switch_round", keys.FORECAST), point.value("ceiling", keys.FORECAST)
    switch_round = None if switch is None else int(switch)
    return Readiness(point.checkpoint, trace.series.measure, point.details["verdict"], reason, switch_round, ceiling)


def earliest_ready(trace: Trace) -> Point:
    """Return the earliest checkpoint of a forecast that is ready for RL, or the last if none is."""
    return next((point for point in trace.points if point.details["verdict"] == READY), trace.points[-1])


def sampled_variant(point: Point) -> str:
    """Return the variant of the samples that a forecast was made from, such as `sampled-0.7`."""
    return next(variant for variant, _ in point.rows if keys.is_sampled(variant))


def numbered_rows(point: Point, metric: str, parse_variant: Callable[[str], int | None]) -> dict[int, Row]:
    """Return a metric's rows by the number in their variant: by round with `keys.parse_round`, for example."""
    rows = point.rows_by_variant(metric)
    return {number: row for variant, row in rows.items() if (number := parse_variant(variant)) is not None}
