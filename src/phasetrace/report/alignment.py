"""∞-gram alignment in tables and sentences."""

from phasetrace.console import Table, amount, number
from phasetrace.report.findings import PHASE_TITLES, shown
from phasetrace.report.phasing import stage_phasing
from phasetrace.report.tables import without_empty_columns
from phasetrace.report.traces import Point, Trace, read_traces

NOT_COPYING = "Alignment measures agreement with the corpus's n-gram statistics, not copying from it."
TITLES = {"paper": "Mem∞", "length-controlled": "Mem∞ at equal length", "zeros-last": "Mem∞ with zeros last"}


def alignment_table(trace: Trace) -> Table:
    rows = [[point.name, *(shown(point.row("mem", variant)) for variant in TITLES)] for point in trace.points]
    return without_empty_columns([trace.series.measure, *(f"{title} (95%)" for title in TITLES.values())], rows)


def suffix_table(trace: Trace) -> Table:
    point = trace.points[0]
    shares = {variant[7:]: row["value"] for (variant, _), row in point.rows.items() if variant.startswith("suffix:")}
    about, zeros, short = point.details, point.rows["ngram", "zero_share"], point.rows["ngram", "short_suffix_share"]
    size = f"{amount(about['tokens'])} tokens, " if "tokens" in about else "the web API, "
    footnote = (
        f"{trace.series.settings['rows']:,} {about['items']} from {about['data']}, against {about['index']} "
        f"({size}tokenizer {about['tokenizer']}). Of their {zeros['n']:,} tokens, {short['value']:.1%} follow a "
        f"suffix of 5 tokens or fewer, and {zeros['value']:.1%} have an ∞-gram probability of 0."
    )
    return Table(
        ["Suffix length", *shares], [["Share of tokens", *(f"{one:.1%}" for one in shares.values())]], footnote
    )


def highest_point(trace: Trace, variant: str) -> Point | None:
    points = [point for point in trace.points if point.row("mem", variant)]
    return max(points, key=lambda point: point.value("mem", variant) or 0, default=None)


def peak_sentence(trace: Trace, peak: Point, variant: str, title: str) -> str:
    return f"{title} is highest at {peak.name}{_phase_at(trace, peak)}, at {number(peak.value('mem', variant) or 0)}."


def _phase_at(trace: Trace, point: Point) -> str:
    for geometry in read_traces([trace.run])[:1]:
        for stage in geometry.stages:
            if any(one.checkpoint.address == point.checkpoint.address for one in stage.points):
                phases = stage_phasing(geometry, stage).phases
                names = [
                    PHASE_TITLES[p.name].lower()
                    for p in phases
                    if p.start <= getattr(point.checkpoint, p.axis) <= p.end
                ]
                if names:
                    return f", in {names[0]}" if len(names) == 1 else f", between {names[0]} and {names[1]}"
    return ""
