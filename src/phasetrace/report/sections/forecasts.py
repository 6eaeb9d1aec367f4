"""The sentences and tables about forecasts of RL."""

from phasetrace import keys
from phasetrace.analysis.forecast.answer_formats import BY_MEDIAN, BY_TASK
from phasetrace.analysis.forecast.readiness import earliest_ready, numbered_rows, readiness_at, sampled_variant
from phasetrace.analysis.forecast.verdict import READY
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import Table, number
from phasetrace.report.formatting import with_interval, without_empty_columns
from phasetrace.runs.records import Row

ROUND_TITLES = {"accuracy": "Sampled accuracy", "share_long": "Share long", "length": "Sampled length"}


def forecast_findings(trace: Trace) -> list[str]:
    """Return sentences that name the earliest checkpoint that is ready, and give its verdict and the last one's."""
    chosen, points, sentences = earliest_ready(trace), trace.points, []
    if len(points) > 1 and chosen.details["verdict"] == READY:
        unready = sum(point.details["verdict"] != READY for point in points[points.index(chosen) :])
        caveat = f" Of the later ones, {unready} {'is' if unready == 1 else 'are'} not." if unready else ""
        sentences.append(f"The earliest checkpoint that is ready for RL is {chosen.name}.{caveat}")
    elif len(points) > 1:
        sentences.append(f"None of the {len(points)} checkpoints is ready for RL.")
    for point in dict.fromkeys([chosen, points[-1]]):
        result = readiness_at(trace, point)
        outlook = _outlook(point) if result.verdict == READY else ""
        sentences.append(f"{point.name}: {result.verdict}. {result.reason}{outlook}")
    if chosen.details["found_by"] != BY_TASK:
        how = "their median" if chosen.details["found_by"] == BY_MEDIAN else "the gap in their lengths"
        sentences.append(
            f"The task's own formats do not separate the samples of {chosen.name}, so those over "
            f"{int(chosen.details['boundary']):,} tokens count as long, by {how}."
        )
    return sentences


def forecast_tables(trace: Trace) -> list[Table]:
    """Return every checkpoint's verdict, and the formats, rounds and group sizes of the earliest that is ready."""
    header = [trace.series.measure, "Verdict", "Greedy", "Sampled", "Long minus short (95%)", "Ceiling", "Switch round"]
    verdicts = []
    for point in trace.points:
        cells = [number(point.value("accuracy", variant) or 0) for variant in (keys.GREEDY, sampled_variant(point))]
        cells += [with_interval(point.row(metric, keys.FORECAST)) for metric in ("lead", "ceiling")]
        verdicts.append(
            [point.name, point.details["verdict"], *cells, _rounds(point.row("switch_round", keys.FORECAST))]
        )
    chosen = earliest_ready(trace)
    formats = [
        [keys.parse_format(variant) or "", with_interval(row), with_interval(chosen.row("format_accuracy", variant))]
        for variant, row in chosen.rows_by_variant("format_share").items()
    ]
    rounds = [
        [str(keys.parse_round(variant)), *(with_interval(chosen.row(metric, variant)) for metric in ROUND_TITLES)]
        for variant in chosen.rows_by_variant("share_long")
        if keys.parse_round(variant) is not None
    ]
    samples, signals = trace.series.settings["samples"], numbered_rows(chosen, "signal", keys.parse_group)
    groups = [[f"{size} *" if size > samples else str(size), with_interval(row)] for size, row in signals.items()]
    footnote = f"* Extrapolated from {samples} samples a problem." if max(signals, default=0) > samples else ""
    tables = [
        without_empty_columns(header, verdicts),
        Table([f"Formats of {chosen.name}", "Share", "Accuracy"], formats),
        Table(["STaR round", *ROUND_TITLES.values()], rounds),
        Table(["GRPO group size", "Groups with a signal"], groups, footnote),
    ]
    return [table for table in tables if table.rows]


def _outlook(point: Point) -> str:
    """Return the sentences on what RL will do to a checkpoint that is ready."""
    ceiling, switch = (point.row(metric, keys.FORECAST) for metric in ("ceiling", "switch_round"))
    text = f" Amplifying the better format alone can take sampled accuracy to {with_interval(ceiling)}."
    if switch and switch["value"]:
        share = number(point.value("switch_share", keys.FORECAST) or 0)
        text += (
            f" Greedy decoding turns long after round {_rounds(switch)}: the formats diverge at word "
            f"{point.details['parting_word']}, so that takes a long share of {share}."
        )
    elif switch:
        text += " Greedy decoding is long already."
    elif point.details.get("parting_word", 0) is None:
        text += " Its answers are worded too variously to say when greedy decoding turns long."
    return text


def _rounds(row: Row | None) -> str:
    if row is None:
        return ""
    high = "never" if row["high"] is None else f"{row['high']:.0f}"
    return f"{row['value']:.0f}" + ("" if row["low"] == row["high"] else f" ({row['low']:.0f} to {high})")
