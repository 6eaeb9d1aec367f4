"""Forecasts as records, sentences and tables."""

import os
from dataclasses import dataclass

from phasetrace.analysis.forecast.answer_formats import MEDIAN, OWN
from phasetrace.analysis.forecast.verdict import CUT_OFF, READY
from phasetrace.analysis.traces import Point, Trace, read_traces
from phasetrace.console import Table, capitalised, number
from phasetrace.errors import InputError
from phasetrace.report.sections.geometry_findings import shown
from phasetrace.report.sections.geometry_tables import without_empty_columns
from phasetrace.report.sections.truncation import cause_and_advice
from phasetrace.runs.records import Checkpoint, Row
from phasetrace.runs.run import Run


@dataclass(frozen=True)
class Readiness:
    """`switch_round` is None where greedy decoding is not forecast to turn long; `ceiling` where no sample is kept."""

    checkpoint: Checkpoint
    measure: str
    verdict: str
    reason: str
    switch_round: int | None
    ceiling: float | None


def readiness(run: str | os.PathLike[str]) -> list[Readiness]:
    """The verdict of each forecast in a run, in training order."""
    traces = [trace for trace in read_traces([Run.open(run)], geometry=False) if is_forecast(trace)]
    found = [
        Readiness(
            point.checkpoint,
            trace.series.measure,
            point.details["verdict"],
            _reason(trace, point),
            None if (switch := point.value("switch_round", "forecast")) is None else int(switch),
            point.value("ceiling", "forecast"),
        )
        for trace in traces
        if not trace.superseded
        for point in trace.points
    ]
    if not found:
        raise InputError(f"{os.fspath(run)} holds no forecast. Make one with `phasetrace forecast`, or a Forecast.")
    return found


def is_forecast(trace: Trace) -> bool:
    return trace.points[0].details.get("kind") == "forecast"


def numbered(point: Point, prefix: str, metric: str) -> dict[int, Row]:
    """Such as the accuracy by round."""
    return {
        int(variant.partition(":")[2]): row
        for (variant, name), row in point.rows.items()
        if name == metric and variant.startswith(f"{prefix}:")
    }


def leading_point(trace: Trace) -> Point:
    """The earliest that is ready, or else the last."""
    return next((point for point in trace.points if point.details["verdict"] == READY), trace.points[-1])


def forecast_findings(trace: Trace) -> list[str]:
    lead, points = leading_point(trace), trace.points
    sentences = []
    if len(points) > 1 and lead.details["verdict"] == READY:
        later = [point.name for point in points[points.index(lead) :] if point.details["verdict"] != READY]
        caveat = f" Of the later ones, {len(later)} {'is' if len(later) == 1 else 'are'} not." * bool(later)
        sentences.append(f"The earliest checkpoint that is ready for RL is {lead.name}.{caveat}")
    elif len(points) > 1:
        sentences.append(f"None of the {len(points)} checkpoints is ready for RL.")
    for point in dict.fromkeys([lead, points[-1]]):
        sentences.append(f"{point.name}: {point.details['verdict']}. {_reason(trace, point)}{_outlook(point)}")
    if lead.details["found_by"] != OWN:
        how = "their median" if lead.details["found_by"] == MEDIAN else "the gap in their lengths"
        sentences.append(
            f"The task's own formats do not part the samples of {lead.name}, so those over "
            f"{int(lead.details['boundary']):,} tokens count as long, by {how}."
        )
    return sentences


def _reason(trace: Trace, point: Point) -> str:
    """The verdict's reason. If it speaks of cut samples, the samples themselves decide what advice follows."""
    reason, cut_off, _ = str(point.details["reason"]).partition(CUT_OFF)
    return f"{reason}{cut_off} {cause_and_advice(trace, point, _sampled(point))}".rstrip() if cut_off else reason


def _outlook(point: Point) -> str:
    if point.details["verdict"] != READY:
        return ""
    text = (
        f" Amplifying the better format alone can take sampled accuracy to {shown(point.row('ceiling', 'forecast'))}."
    )
    if (switch := point.row("switch_round", "forecast")) and switch["value"]:
        share = number(point.value("switch_share", "forecast") or 0)
        text += (
            f" Greedy decoding turns long after round {_rounds(switch)}: the formats part at word "
            f"{point.details['parting_word']}, so that takes a long share of {share}."
        )
    if point.details.get("parting_word", 0) is None:
        text += " Its answers are worded too variously to say when greedy decoding turns long."
    return text + " Greedy decoding is long already." * bool(switch and not switch["value"])


def _rounds(row: Row | None) -> str:
    if row is None:
        return ""
    high = "never" if row["high"] is None else f"{row['high']:.0f}"
    return f"{row['value']:.0f}" + f" ({row['low']:.0f} to {high})" * bool(row["low"] != row["high"])


def forecast_tables(trace: Trace) -> list[Table]:
    lead = leading_point(trace)
    verdicts = [
        [
            point.name,
            point.details["verdict"],
            *(number(point.value("accuracy", way) or 0) for way in ("greedy", _sampled(point))),
            *(shown(point.row(metric, "forecast")) for metric in ("lead", "ceiling")),
            _rounds(point.row("switch_round", "forecast")),
        ]
        for point in trace.points
    ]
    header = [trace.series.measure, "Verdict", "Greedy", "Sampled", "Long less short (95%)", "Ceiling", "Switch round"]
    formats = [
        [name, *(shown(lead.row(f"format_{one}", f"format:{name}")) for one in ("share", "accuracy"))]
        for name in lead.details["formats"]
        if lead.row("format_share", f"format:{name}")
    ]
    curves = {metric: numbered(lead, "round", metric) for metric in ("accuracy", "share_long", "length")}
    rounds = [[str(at), *(shown(one[at]) for one in curves.values())] for at in curves["length"]]
    samples, signals = trace.series.settings["samples"], numbered(lead, "group", "signal")
    groups = [[f"{size}{' *' * (size > samples)}", shown(row)] for size, row in signals.items()]
    beyond = f"* Extrapolated from {samples} samples a problem." * (max(signals, default=0) > samples)
    tables = [
        without_empty_columns(header, verdicts),
        Table([capitalised(f"formats of {lead.name}"), "Share", "Accuracy"], formats),
        Table(["STaR round", "Sampled accuracy", "Share long", "Length"], rounds),
        Table(["GRPO group size", "Groups with a signal"], groups, beyond),
    ]
    return [table for table in tables if table.rows]


def _sampled(point: Point) -> str:
    return next(variant for variant, _ in point.rows if variant.startswith("sampled"))
