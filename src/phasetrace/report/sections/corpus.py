"""The tables and sentences about test problems that a corpus holds, and about a model's copying from it."""

from collections.abc import Mapping
from typing import Any

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import COPYING_TITLES, SOLE_VARIANTS
from phasetrace.analysis.traces import Trace
from phasetrace.console import Table, plural, upper_first
from phasetrace.report.formatting import marked_name, stale_footnote, with_interval, without_empty_columns

_MOST_PROBLEMS = 50
_APART = {keys.ACCURACY_CLEAN: "Clean (95%)", keys.ACCURACY_IN_CORPUS: "In the corpus (95%)"}


def source_name(source: Mapping[str, Any], *, with_id: bool = True) -> str:
    """Return a document's file, place and id, or its number if the index records none. An id may be a title."""
    if source["file"] is None:
        return f"document {source['document']:,}"
    return f"{source['file']}, {source['place']}" + (
        "" if source["id"] is None or not with_id else f" (id {source['id']})"
    )


def _marked(trace: Trace) -> list[dict[str, Any]] | None:
    """Return the problems that the corpus holds, or None if the measure was given no index."""
    has_index = trace.kind is not None and "contamination" in trace.series.settings
    return trace.points[-1].details.get("in_corpus") if has_index else None


def contamination_findings(trace: Trace) -> list[str]:
    """Return how many problems the corpus holds, and the last checkpoint's accuracy on those and on the rest."""
    if (marked := _marked(trace)) is None:
        return []
    last, total = (
        trace.points[-1],
        f"the {plural(trace.series.settings['problems'], 'problem')} of {trace.series.measure}",
    )
    if not marked:
        return [f"The corpus {last.details['index']} holds none of {total}."]
    whole, answered = sum(item["share"] == 1 for item in marked), sum(item["with_answer"] for item in marked)
    variant, on_marked = next(iter(last.rows_by_variant(keys.ACCURACY_IN_CORPUS).items()))
    on_clean = last.row(keys.ACCURACY_CLEAN, variant)
    return [
        f"The corpus {last.details['index']} holds {len(marked):,} of {total}: {whole:,} whole, and "
        f"{answered:,} with the answer. {last.name} scores {with_interval(on_marked)} on those"
        + (f", and {with_interval(on_clean)} on the rest." if on_clean else ".")
    ]


def contamination_tables(trace: Trace, *, with_texts: bool) -> list[Table]:
    """Return the accuracies on the clean and the marked problems, and the marked problems with their documents."""
    if not (marked := _marked(trace)):
        return []
    scores = [
        [marked_name(point), "" if variant in SOLE_VARIANTS else variant]
        + [with_interval(point.row(metric, variant)) for metric in _APART]
        for point in trace.table_points
        for variant in point.rows_by_variant(keys.ACCURACY_IN_CORPUS)
    ]
    problems = [
        [
            str(item["problem"]),
            item["question"] if with_texts else "",
            "whole" if item["share"] == 1 else f"{item['share']:.0%}",
            "yes" if item["with_answer"] else "no",
            "; ".join(source_name(source, with_id=with_texts) for source in item["documents"][:3]),
        ]
        for item in marked[:_MOST_PROBLEMS]
    ]
    footnote = "Problems count from 0."
    if len(marked) > _MOST_PROBLEMS:
        footnote += (
            f" These are the first {_MOST_PROBLEMS} of {len(marked):,}. The run's details list all under in_corpus."
        )
    caveat = "The two sets of problems may differ in difficulty, so a gap alone does not show memorisation."
    return [
        without_empty_columns([f"{trace.series.measure} accuracy", "", *_APART.values()], scores, caveat),
        without_empty_columns(["Problem", "Question", "Held", "With its answer", "Documents"], problems, footnote),
    ]


def copying_findings(trace: Trace) -> list[str]:
    """Return what the last checkpoint recites and copies beside held-out text, and when the reciting began."""
    last, sentences = trace.points[-1], []

    def value(metric: str, variant: str) -> str:
        return f"{last.value(metric, variant) or 0:.1%}"

    sentences.append(
        f"{last.name} recites {value('recited', keys.TRAINING)} of the training texts, and "
        f"{value('recited', keys.HELD_OUT)} of the held-out ones."
    )
    reciting = [point for point in trace.points if point.value("recited", keys.TRAINING)]
    if reciting and reciting[0] is not trace.points[0]:
        sentences[0] += f" The first checkpoint to recite a training text is {reciting[0].name}."
    if last.row("copied", keys.GENERATED):
        sentences.append(
            f"{value('copied', keys.GENERATED)} of what it writes lies in spans of "
            f"{trace.series.settings['span_tokens']} tokens or more that the corpus holds, against "
            f"{value('copied', keys.HELD_OUT)} of held-out text."
        )
    return sentences


def copying_tables(trace: Trace, *, with_texts: bool) -> list[Table]:
    """Return each checkpoint's copying, and the last one's longest spans with their counts and sources."""
    settings, last = trace.series.settings, trace.points[-1]
    rows = [
        [marked_name(point), *(with_interval(point.rows.get(key)) for key in COPYING_TITLES)]
        for point in trace.table_points
    ]
    header = [trace.series.measure, *(f"{upper_first(title)} (95%)" for title in COPYING_TITLES.values())]
    footnote = (
        f"A text is recited if its first {settings['prefix_tokens']} tokens lead greedily to its next "
        f"{settings['continuation_tokens']}. A token is copied if it lies in a span of "
        f"{settings['span_tokens']} or more from {last.details['index']}. {stale_footnote(trace.table_points)}"
    )
    spans = [
        [
            last.name if variant == keys.GENERATED else "held-out text",
            f"{span['tokens']:,}",
            f"{span['count']:,}",
            "; ".join(source_name(source, with_id=with_texts) for source in span["documents"]),
            " ".join(span["text"].split()) if with_texts else "",
        ]
        for variant, longest in last.details["spans"].items()
        for span in longest
    ]
    advice = "A span that the corpus has many times, or that held-out text has too, is likely to be boilerplate."
    spans_header = ["Longest spans of", "Tokens", "Count", "Documents", "Span"]
    return [
        Table(header, rows, footnote.strip()),
        *([without_empty_columns(spans_header, spans, advice)] if spans else []),
    ]
