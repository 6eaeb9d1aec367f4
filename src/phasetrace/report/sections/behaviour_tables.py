"""The tables of every measure other than geometry: accuracies, losses, win rates, edits and users' own measures."""

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import LEADING_METRICS, SOLE_VARIANTS, largest_k
from phasetrace.analysis.forecast.readiness import readiness_of_trace
from phasetrace.analysis.traces import Trace
from phasetrace.analysis.variant_labels import edit_label
from phasetrace.console import Table
from phasetrace.report.formatting import marked_name, stale_footnote, supported, with_interval, without_empty_columns
from phasetrace.report.sections.alignment import alignment_table, suffix_table
from phasetrace.report.sections.corpus import contamination_tables, copying_tables
from phasetrace.report.sections.forecasts import forecast_tables

_EDIT_COLUMNS = {
    "change": "Paired change (95%)",
    "beyond_control": "Beyond its control (95%)",
    "moved": "Variance moved",
}


def behaviour_tables(trace: Trace, *, with_texts: bool = True) -> list[Table]:
    """Return the tables that suit a measure's kind. Without `with_texts`, they quote no question and no span."""
    if trace.kind == "copying":
        return copying_tables(trace, with_texts=with_texts)
    if trace.kind == "alignment":
        return [alignment_table(trace), suffix_table(trace)]
    if trace.kind == "forecast":
        return forecast_tables(readiness_of_trace(trace), trace.run)
    if trace.kind in ("ablation", "intervention"):
        return [_edits_table(trace)]
    return (
        [_score_table(trace), *contamination_tables(trace, with_texts=with_texts)]
        if trace.kind
        else [_custom_table(trace)]
    )


def _custom_table(trace: Trace) -> Table:
    """Return every row of a user's own measure, with a line for each checkpoint and variant."""
    metrics = list(dict.fromkeys(metric for point in trace.table_points for _, metric in point.rows))
    rows = [
        [marked_name(point), variant, *(with_interval(point.row(metric, variant)) for metric in metrics)]
        for point in trace.table_points
        for variant in dict.fromkeys(variant for variant, _ in point.rows)
    ]
    return without_empty_columns([trace.series.measure, "", *metrics], rows, stale_footnote(trace.table_points))


def _score_table(trace: Trace) -> Table:
    """Return a built-in measure's scores, with a line for each checkpoint and way of answering."""
    metrics = list(dict.fromkeys(metric for variant, metric in trace.row_keys if not keys.is_breakdown(variant)))
    leading = [metric for metric in metrics if metric in LEADING_METRICS] or metrics[:1]
    hidden = {
        *leading,
        keys.pass_at(1),
        "trace_accuracy",
        "length",
        "gave_up",
        keys.ACCURACY_CLEAN,
        keys.ACCURACY_IN_CORPUS,
    }
    if not any(row["value"] for point in trace.points for key, row in point.rows.items() if key[1] == "truncated"):
        # With no answer cut off, the bound only repeats the accuracy.
        hidden.add("accuracy_at_most")
    ks = {None, 4, 16, 64, 256, *largest_k(trace).values()}
    others = sorted(
        (name for name in metrics if name not in hidden and keys.parse_pass_at(name) in ks), key=_column_order
    )
    rows, any_chat = [], any(point.details.get("chat") for point in trace.table_points)
    for point in trace.table_points:
        prompt_style = "chat" if point.details.get("chat") else "plain" if any_chat else ""
        for variant in dict.fromkeys(variant for variant, _ in point.rows if not keys.is_breakdown(variant)):
            cells = [with_interval(point.row(metric, variant)) for metric in leading]
            cells += [supported(point.row(metric, variant)) for metric in others]
            rows.append([marked_name(point), "" if variant in SOLE_VARIANTS else variant, prompt_style, *cells])
    titles = [title.replace("_", " ") for title in [*(f"{metric} (95%)" for metric in leading), *others]]
    return without_empty_columns(
        [trace.series.measure, "", "asked in", *titles], rows, stale_footnote(trace.table_points)
    )


def _column_order(metric: str) -> list[bool]:
    """Return a sort key that puts exact match first, and then pass@k, majority votes and lengths."""
    groups = [metric == "exact_match", keys.parse_pass_at(metric), keys.parse_majority_at(metric), "length" in metric]
    return [not is_in_group for is_in_group in groups]


def _edits_table(trace: Trace) -> Table:
    rows = [
        [
            point.name,
            edit_label(variant),
            with_interval(row),
            *(with_interval(point.row(name, variant)) for name in _EDIT_COLUMNS),
        ]
        for point in trace.points
        for variant, row in point.rows_by_variant("accuracy").items()
    ]
    return without_empty_columns([trace.series.measure, "Directions", "Accuracy (95%)", *_EDIT_COLUMNS.values()], rows)
