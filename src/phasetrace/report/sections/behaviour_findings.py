"""A measure of behaviour in plain sentences."""

from phasetrace.analysis.traces import Trace
from phasetrace.console import listed, number
from phasetrace.report.sections.alignment import MEM, NOT_COPYING, paper_findings, peak_findings
from phasetrace.report.sections.behaviour import Curve, kind_of, leading_curves
from phasetrace.report.sections.comparisons import compared, comparison_sentences, usual_pairs
from phasetrace.report.sections.forecasts import forecast_findings
from phasetrace.report.sections.geometry_findings import shown


def behaviour_findings(trace: Trace, *, levels: bool = True) -> list[str]:
    """With `levels`, a lone checkpoint's values too, which a table beside them would repeat."""
    if kind_of(trace) == "ablation":
        return _ablation_findings(trace) if levels else []
    if kind_of(trace) == "intervention":
        return _intervention_findings(trace)
    if kind_of(trace) == "forecast":
        return forecast_findings(trace)
    curves = leading_curves(trace)
    if kind_of(trace) == "alignment":
        changes = _changes(trace, [Curve(trace, *MEM)], levels)
        return [*changes, *peak_findings(trace), *paper_findings(trace), NOT_COPYING]
    return _changes(trace, curves, levels)


def _changes(trace: Trace, curves: list[Curve], levels: bool) -> list[str]:
    last = trace.points[-1]
    if len(trace.points) == 1:
        values = [f"{curve.title} {shown(row)}" for curve in curves if (row := curve.row(last))]
        return [f"{last.name} has {listed(values, 8)}."] * (levels and bool(values))
    found = [(compared(curve, *pair), curve) for pair in usual_pairs(trace) for curve in curves]
    return [sentence for one, curve in found if one for sentence in comparison_sentences(one, curve.title)]


def _intervention_findings(trace: Trace) -> list[str]:
    last = trace.points[-1]
    compared = {variant: row for (variant, metric), row in last.rows.items() if metric == "beyond_control"}
    worse = [variant for variant, row in compared.items() if row["high"] < 0]
    better = [variant for variant, row in compared.items() if row["low"] > 0]
    parts = [f"{how} under {listed(names, 12)}" for how, names in (("lower", worse), ("higher", better)) if names]
    found = "; and ".join(parts) or "never clearly different"
    sentence = (
        f"{trace.series.measure}, {last.name}: beside as large a change in random directions, accuracy is {found}."
    )
    return [sentence] * bool(compared)


def _ablation_findings(trace: Trace) -> list[str]:
    last = trace.points[-1]
    values = {variant: row["value"] for (variant, metric), row in last.rows.items() if metric == "accuracy"}
    sentences = []
    for ranks in (name.removeprefix("keep-") for name in values if name.startswith("keep-") and "random" not in name):
        which = f"ranks {ranks.replace('-', ' to ')}" if "-" in ranks else f"the top {ranks} directions"
        kept, removed = (
            number(values[name])
            + (f" (random: {number(values[f'{name}-random'])})" if f"{name}-random" in values else "")
            for name in (f"keep-{ranks}", f"remove-{ranks}")
        )
        sentences.append(
            f"{trace.series.measure}, {last.name}: from {number(values['original'])}, accuracy goes to {kept} with "
            f"only {which}, and to {removed} without them."
        )
    return sentences
