"""∞-gram alignment in tables and sentences."""

from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import Point, Trace, read_traces
from phasetrace.console import Table, amount, capitalised, counted, number
from phasetrace.report.sections.geometry_findings import PHASE_TITLES, shown, signed
from phasetrace.report.sections.geometry_tables import without_empty_columns
from phasetrace.runs.records import METHOD
from phasetrace.runs.storage.results import read_arrays
from phasetrace.stats.rank_agreement import change_estimate

NOT_COPYING = "Alignment measures agreement with the corpus's n-gram statistics, not copying from it."
# Rows by variant and metric, in the order in which they are shown. Findings rest on the first alone.
MEM, PAPER, LENGTH_ONLY = ("zeros-last", "mem"), ("paper", "mem"), ("length-only", "baseline")
TITLES = {
    MEM: "Mem∞",
    ("length-controlled", "mem"): "alignment with zeros skipped",
    PAPER: "alignment by the paper's rule",
    LENGTH_ONLY: "alignment from length alone",
}


def curve_title(trace: Trace, key: tuple[str, str]) -> str:
    """The title of a variant, after the measure's name where the user gave it one."""
    return f"{trace.series.measure} " * (trace.series.measure != "alignment") + _title(trace, key)


def _title(trace: Trace, key: tuple[str, str]) -> str:
    if _is_current(trace):
        return TITLES[key]
    return f"{'alignment with zeros last' if key == MEM else TITLES[key]} (earlier method)"


def _is_current(trace: Trace) -> bool:
    """An earlier method kept the rows that the corpus holds, so none of its values goes by the name Mem∞."""
    return METHOD.items() <= trace.series.settings.items()


def alignment_table(trace: Trace) -> Table:
    rows = [[point.name, *(shown(point.rows.get(key)) for key in TITLES)] for point in trace.listed]
    header = [f"{capitalised(_title(trace, key).removeprefix('alignment '))} (95%)" for key in TITLES]
    table = without_empty_columns([trace.series.measure, *header], rows)
    footnote = (
        "Mem∞ holds the answers' lengths fixed, so an untrained model gets about 0. The paper's rule does not, and "
        "gives such a model about what length alone gives."
        if _is_current(trace)
        else "The earlier method kept rows that the corpus holds, and the paper's rule gives even an untrained model "
        "a high value, from the answers' lengths. Run `align` again to measure the checkpoints anew."
    )
    return Table(table.header, table.rows, footnote)


def suffix_table(trace: Trace) -> Table:
    point = trace.points[0]
    shares = {variant[7:]: row["value"] for (variant, _), row in point.rows.items() if variant.startswith("suffix:")}
    about, zeros, short = point.details, point.rows["ngram", "zero_share"], point.rows["ngram", "short_suffix_share"]
    size = f"{amount(about['tokens'])} tokens, " if "tokens" in about else "the web API, "
    left_out = len(about.get("in_corpus", []))
    footnote = (
        f"{trace.series.settings['rows'] - left_out:,} {about['items']} from {about['data']}, against {about['index']} "
        f"({size}tokenizer {about['tokenizer']}). Of their {zeros['n']:,} tokens, {short['value']:.1%} follow a "
        f"suffix of 5 tokens or fewer, and {zeros['value']:.1%} have an ∞-gram probability of 0."
    )
    if left_out:
        footnote += f" That is without {counted(left_out, 'row')} that the corpus holds."
    return Table(
        ["Suffix length", *shares], [["Share of tokens", *(f"{share:.1%}" for share in shares.values())]], footnote
    )


def paper_findings(trace: Trace) -> list[str]:
    """The last checkpoint's figure by the paper's rule, which is stated only beside what length alone gives."""
    last = trace.points[-1]
    if PAPER not in last.rows or not _is_current(trace):
        return []
    # Where all answers are equally long, length gives nothing, and has no row.
    paper, length = (number(last.value(metric, variant) or 0) for variant, metric in (PAPER, LENGTH_ONLY))
    title = curve_title(trace, PAPER)
    return [f"At {last.name}, {title} is {paper}, where length alone gives {length}."]


def peak_findings(trace: Trace) -> list[str]:
    """A sentence for a peak of Mem∞ inside the series that is clearly above its start.

    The highest of many checkpoints is high by chance too, so the intervals allow for all that could have been picked.
    """
    points = [point for point in trace.points if MEM in point.rows]
    peak = max(points, key=lambda point: point.rows[MEM]["value"], default=None)
    if peak is None or peak in (points[0], points[-1]):
        return []
    rise, fall = (_change(*pair, candidates=len(points) - 2) for pair in ((points[0], peak), (peak, points[-1])))
    if rise is None or fall is None or rise[0] <= 0:
        return []
    top, end = (number(point.rows[MEM]["value"]) for point in (peak, points[-1]))
    verdict = "more than" if fall[1] < 0 else "within"
    return [
        f"{curve_title(trace, MEM)} is highest at {peak.name}{_phase_at(trace, peak)}, at {top}. "
        f"From there to {points[-1].name} it goes to {end}, {verdict} the uncertainty of the change "
        f"({signed(fall[0])} to {signed(fall[1])})."
    ]


def _change(start: Point, end: Point, candidates: int) -> tuple[float, float] | None:
    """The bounds of the paired change in Mem∞."""
    before, after = (read_arrays(point.run, point.key)[f"{MEM[0]}/resampled"] for point in (start, end))
    change = change_estimate(end.rows[MEM]["value"] - start.rows[MEM]["value"], after - before, candidates)
    return None if change["low"] is None else (change["low"], change["high"])


def _phase_at(trace: Trace, point: Point) -> str:
    for geometry in read_traces([trace.run])[:1]:
        for stage in geometry.stages:
            if any(other.checkpoint.address == point.checkpoint.address for other in stage.points):
                names = [
                    PHASE_TITLES[phase.name].lower()
                    for phase in phases_of_stage(geometry, stage).phases
                    if phase.start <= getattr(point.checkpoint, phase.axis) <= phase.end
                ]
                if names:
                    return f", in {names[0]}" if len(names) == 1 else f", between {names[0]} and {names[1]}"
    return ""
