"""The tables and sentences about a model's alignment with the ∞-gram statistics of a corpus."""

from phasetrace import keys
from phasetrace.analysis import behaviour_curves as curves
from phasetrace.analysis.alignment_peak import find_alignment_peak
from phasetrace.analysis.traces import Trace
from phasetrace.console import Table, amount, number, plural, upper_first
from phasetrace.report.formatting import PHASE_TITLES, describe_change, with_interval, without_empty_columns

NOT_COPYING = "Alignment measures agreement with the corpus's n-gram statistics, not copying from it."


def alignment_table(trace: Trace) -> Table:
    """Return each checkpoint's alignment, by every rule that was measured."""
    titles = {key: curves.alignment_title(trace, key).removeprefix("alignment ") for key in curves.ALIGNMENT_TITLES}
    rows = [[point.name, *(with_interval(point.rows.get(key)) for key in titles)] for point in trace.table_points]
    footnote = (
        "Mem∞ holds the answers' lengths fixed, so an untrained model gets about 0. The paper's rule does not, and "
        "gives such a model about what length alone gives."
        if curves.uses_current_method(trace)
        else "The earlier method kept rows that the corpus holds, and the paper's rule gives even an untrained model "
        "a high value, from the answers' lengths. Run `align` again to measure the checkpoints anew."
    )
    header = [trace.series.measure, *(f"{upper_first(title)} (95%)" for title in titles.values())]
    return without_empty_columns(header, rows, footnote)


def suffix_table(trace: Trace) -> Table:
    """Return how long the suffixes are that the corpus matches, with a footnote on the data and the index."""
    rows, details = trace.points[0].rows, trace.points[0].details
    shares = {span: f"{row['value']:.1%}" for (variant, _), row in rows.items() if (span := keys.parse_suffix(variant))}
    zeros, short = rows["ngram", "zero_share"], rows["ngram", "short_suffix_share"]
    size = f"{amount(details['tokens'])} tokens" if "tokens" in details else "the web API"
    left_out = len(details.get("in_corpus", []))
    footnote = (
        f"{trace.series.settings['rows'] - left_out:,} {details['items']} from {details['data']}, against "
        f"{details['index']} ({size}, tokenizer {details['tokenizer']}). Of their {zeros['n']:,} tokens, "
        f"{short['value']:.1%} follow a suffix of 5 tokens or fewer, and {zeros['value']:.1%} have an ∞-gram "
        "probability of 0."
    )
    if left_out:
        footnote += f" That is without {plural(left_out, 'row')} that the corpus holds."
    return Table(["Suffix length", *shares], [["Share of tokens", *shares.values()]], footnote)


def alignment_findings(trace: Trace) -> list[str]:
    """Return sentences on a peak of Mem∞, and on the paper's rule beside what the answers' lengths alone give."""
    last, sentences = trace.points[-1], []
    if peak := find_alignment_peak(trace):
        phases, fall = [PHASE_TITLES[name].lower() for name in peak.phases], peak.fall
        where = (
            "" if not phases else f", in {phases[0]}" if len(phases) == 1 else f", between {' and '.join(phases[:2])}"
        )
        title = curves.Curve(trace, *curves.MEM).title
        sentences.append(
            f"{title} is highest at {peak.point.name}{where}. "
            f"From there to {peak.last.name}, {describe_change('it', fall)}."
        )
    if curves.PAPER in last.rows and curves.uses_current_method(trace):
        # Where all answers are equally long, length gives nothing, and has no row.
        paper, length = (number(last.value(name, variant) or 0) for variant, name in (curves.PAPER, curves.LENGTH_ONLY))
        title = curves.Curve(trace, *curves.PAPER).title
        sentences.append(f"At {last.name}, {title} is {paper}, where length alone gives {length}.")
    return [*sentences, NOT_COPYING]
