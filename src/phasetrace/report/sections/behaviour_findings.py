"""The sentences that sum up each measure other than geometry."""

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import MEM, Curve, leading_curves
from phasetrace.analysis.comparisons import Comparison, compare_curves, default_pairs
from phasetrace.analysis.forecast.readiness import readiness_of_trace
from phasetrace.analysis.traces import Trace
from phasetrace.analysis.variant_labels import edit_label
from phasetrace.console import join_and, plural, rounded
from phasetrace.report.formatting import describe_change, with_interval
from phasetrace.report.sections.alignment import alignment_findings
from phasetrace.report.sections.corpus import contamination_findings, copying_findings
from phasetrace.report.sections.forecasts import forecast_findings
from phasetrace.report.sections.gain import gain_sentences

_MOST_CURVES = 8


def behaviour_findings(trace: Trace, *, levels: bool = True) -> list[str]:
    """Return a measure's findings. Without `levels`, leave out a lone checkpoint's values, as a table has them."""
    if trace.kind == "ablation":
        return _ablation_findings(trace) if levels else []
    if trace.kind == "intervention":
        return _intervention_findings(trace)
    if trace.kind == "forecast":
        return forecast_findings(readiness_of_trace(trace))
    if trace.kind == "alignment":
        return _change_findings(trace, [Curve(trace, *MEM)], levels) + alignment_findings(trace)
    if trace.kind == "copying":
        return copying_findings(trace)
    return _change_findings(trace, leading_curves(trace), levels) + contamination_findings(trace)


def comparison_sentences(change: Comparison, title: str) -> list[str]:
    """Return the finding for one comparison of two checkpoints. `title` names the curve that was compared."""
    sentence = f"From {change.start} to {change.end}, {describe_change(title, change)}"
    # A user's metric may be called pass@k too, but it has no interval, since its scores by problem are not known.
    if change.low is None or not keys.parse_pass_at(change.metric):
        return [f"{sentence}. {change.reason or ''}".rstrip(), *(gain_sentences(change.split) if change.split else ())]
    solved = f"solves {plural(len(change.only_before), 'problem')}, and only the second {len(change.only_after):,}"
    doubt = "" if change.crossing_is_clear else ", but the leads are within their uncertainty on one side or both"
    crossing = (
        f"cross at k = {join_and(list(map(str, change.crossings)))}{doubt}" if change.crossings else "do not cross"
    )
    return [f"{sentence}. Only the first {solved}. Their pass@k curves {crossing}."]


def _change_findings(trace: Trace, curves: list[Curve], levels: bool) -> list[str]:
    if len(trace.points) == 1:
        values = [f"{curve.title} {with_interval(row)}" for curve in curves if (row := curve.row(trace.points[0]))]
        return [f"{trace.points[0].name} has {join_and(values, _MOST_CURVES)}."] if levels and values else []
    named = curves if trace.kind else curves[:_MOST_CURVES]
    changes = compare_curves(named, default_pairs(trace))
    sentences = [sentence for change, curve in changes for sentence in comparison_sentences(change, curve.title)]
    if rest := len(curves) - len(named):
        sentences.append(f"{trace.series.measure} has {plural(rest, 'more curve')}, in its charts and its table.")
    return sentences


def _intervention_findings(trace: Trace) -> list[str]:
    last = trace.points[-1]
    if not (differences := last.rows_by_variant("beyond_control")):
        return []
    worse = [edit_label(variant) for variant, row in differences.items() if row["high"] < 0]
    better = [edit_label(variant) for variant, row in differences.items() if row["low"] > 0]
    parts = [f"{how} with {join_and(names, 12)}" for how, names in (("lower", worse), ("higher", better)) if names]
    result = f"accuracy is {'; and '.join(parts) or 'never clearly different'}"
    return [f"{trace.series.measure}, {last.name}: compared with an equally large edit in random directions, {result}."]


def _ablation_findings(trace: Trace) -> list[str]:
    last, sentences = trace.points[-1], []
    rows = last.rows_by_variant("accuracy")
    bounds = rows[keys.ORIGINAL]["low"], rows[keys.ORIGINAL]["high"]
    accuracies = dict(zip(rows, rounded([row["value"] for row in rows.values()], *bounds), strict=True))

    def outcome(variant: str) -> str:
        change, control = last.row("change", variant), accuracies.get(keys.control_variant(variant))
        remarks = ["no clear change"] if change and change["low"] <= 0 <= change["high"] else []
        remarks += [f"random directions give {control}"] if control else []
        return f"{accuracies[variant]} ({'; '.join(remarks)})" if remarks else accuracies[variant]

    for first_rank, last_rank in filter(None, map(keys.parse_kept_ranks, accuracies)):
        which = f"ranks {first_rank} to {last_rank}" if first_rank > 1 else f"the top {last_rank} directions"
        kept, removed = (outcome(keys.ablation_variant(first_rank, last_rank, keep=keep)) for keep in (True, False))
        sentences.append(
            f"{trace.series.measure}, {last.name}: accuracy is {accuracies[keys.ORIGINAL]}. It is {kept} with "
            f"only {which}, and {removed} without them."
        )
    return sentences
