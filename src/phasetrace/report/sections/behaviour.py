"""A run's accuracies, losses and win rates, as curves over the same checkpoints as its geometry."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from phasetrace.analysis.losses import BY_BYTE, loss_title
from phasetrace.analysis.traces import Point, Trace, read_traces
from phasetrace.console import Table, number
from phasetrace.report.sections import alignment
from phasetrace.report.sections.forecasts import forecast_tables
from phasetrace.report.sections.geometry_findings import shown
from phasetrace.report.sections.geometry_tables import STALE_MARK, stale_footnote, without_empty_columns
from phasetrace.report.sections.truncation import truncation_warnings
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run, every_series, measured

EDITS = ("ablation", "intervention")
_ONLY_VARIANTS = ("choices", "held-out", "judged")
_LEADING = re.compile(r"accuracy|loss|margin|win_rate|mem")


@dataclass(frozen=True)
class Curve:
    trace: Trace
    variant: str
    metric: str

    @property
    def title(self) -> str:
        """`sciq accuracy`, `gsm8k greedy accuracy`, `gsm8k pass@16`, `loss-ood`."""
        measure, metric = self.trace.series.measure, self.metric.replace("_", " ")
        if kind_of(self.trace) == "alignment" and (self.variant, self.metric) in alignment.TITLES:
            return alignment.curve_title(self.trace, (self.variant, self.metric))
        if self.is_loss:
            return (measure if measure == "loss" else loss_title(measure)) + BY_BYTE * (self.metric != "loss")
        implied = self.variant in _ONLY_VARIANTS or (self.variant == "sampled" and "@" in metric)
        what = metric if implied else f"{self.variant} {metric}"
        if measure == metric:
            return what
        return measure if implied and measure.replace("-", " ").startswith(metric) else f"{measure} {what}"

    @property
    def is_loss(self) -> bool:
        return kind_of(self.trace) == "loss" and self.metric in ("loss", "bits_per_byte")

    def row(self, point: Point) -> Row | None:
        return point.row(self.metric, self.variant)


def read_behaviour(runs: Sequence[Run]) -> list[Trace]:
    """Each measure other than geometry, under its latest settings."""
    return [trace for trace in read_traces(runs, geometry=False) if not trace.superseded]


def kind_of(trace: Trace) -> str | None:
    return trace.points[0].details.get("kind")


def leading_curves(trace: Trace, beside: Sequence[Trace] = ()) -> list[Curve]:
    """Those that sum a measure up. A user's own measure has no known ones, and gives its first few.

    A loss is given by the byte if its examples were tokenised in several ways, here or in the traces drawn `beside` it.
    """
    keys = list(dict.fromkeys(key for point in trace.points for key in point.rows))
    if kind_of(trace) in EDITS:
        return []
    if kind_of(trace) == "alignment":
        return [Curve(trace, *key) for key in alignment.TITLES if key in keys]
    if kind_of(trace) == "forecast":
        keys = [key for key in keys if key[1] == "accuracy"]
    chosen = [(variant, metric) for variant, metric in keys if ":" not in variant and _LEADING.fullmatch(metric)]
    if kind_of(trace) == "loss" and ("held-out", "bits_per_byte") in keys:
        alike = [one for one in (trace, *beside) if one.series.settings.get("data") == trace.series.settings["data"]]
        if len({point.details.get("token_ids") for one in alike for point in one.points} - {None}) > 1:
            chosen = [(variant, "bits_per_byte" if metric == "loss" else metric) for variant, metric in chosen]
    chosen += [(variant, f"pass@{k}") for variant, k in largest_k(trace).items()]
    return [Curve(trace, *key) for key in chosen or keys[:3]]


def largest_k(trace: Trace) -> dict[str, int]:
    """By variant."""
    return {variant: int(metric[5:]) for variant, metric in trace.points[0].rows if metric.startswith("pass@")}


def behaviour_tables(trace: Trace) -> list[Table]:
    if kind_of(trace) == "alignment":
        return [alignment.alignment_table(trace), alignment.suffix_table(trace)]
    if kind_of(trace) == "forecast":
        return forecast_tables(trace)
    return [_edits_table(trace) if kind_of(trace) in EDITS else _score_table(trace)]


def _score_table(trace: Trace) -> Table:
    """A row for each checkpoint and way of answering."""
    ks = sorted({1, 4, 16, 64, 256, *largest_k(trace).values()})
    metrics = list(
        dict.fromkeys(metric for point in trace.points for variant, metric in point.rows if ":" not in variant)
    )
    lead = [metric for metric in metrics if _LEADING.fullmatch(metric)] or metrics[:1]
    rest = [one for one in metrics if one not in (*lead, "pass@1", "trace_accuracy", "length", "gave_up")]
    if not any(row["value"] for point in trace.points for key, row in point.rows.items() if key[1] == "truncated"):
        # With no answer cut off, the bound only repeats the accuracy.
        rest = [metric for metric in rest if metric != "accuracy_at_most"]
    rest = [one for one in rest if not one.startswith("pass@") or int(one[5:]) in ks]
    rest.sort(
        key=lambda metric: (
            metric != "exact_match",
            not metric.startswith("pass@"),
            "@" not in metric,
            "length" not in metric,
        )
    )
    rows, any_chat = [], any(point.details.get("chat") for point in trace.listed)
    for point in trace.listed:
        for variant in dict.fromkeys(variant for variant, _ in point.rows if ":" not in variant):
            found = [point.row(metric, variant) for metric in rest]
            cells = [number(row["value"]) if row else "" for row in found]
            label = variant * (variant not in _ONLY_VARIANTS)
            name = point.name + f" {STALE_MARK}" * point.stale
            asked = ("chat" if point.details.get("chat") else "plain") * any_chat
            rows.append([name, label, asked, *(shown(point.row(metric, variant)) for metric in lead), *cells])
    header = [*(f"{metric} (95%)" for metric in lead), *rest]
    titles = [trace.series.measure, "", "asked in", *(one.replace("_", " ") for one in header)]
    return without_empty_columns(titles, rows, stale_footnote(trace.listed))


def _edits_table(trace: Trace) -> Table:
    more = {"change": "Paired change (95%)", "beyond_control": "Beyond its control (95%)", "moved": "Variance moved"}
    rows = [
        [point.name, variant, shown(row), *(shown(point.row(other, variant)) for other in more)]
        for point in trace.points
        for (variant, metric), row in point.rows.items()
        if metric == "accuracy"
    ]
    return without_empty_columns([trace.series.measure, "Directions", "Accuracy (95%)", *more.values()], rows)


def behaviour_warnings(trace: Trace) -> list[str]:
    notes: dict[str, list[str]] = {}
    current = {point.checkpoint.address for point in trace.measured}
    earlier = [one for one in every_series(trace.run) if one.measure == trace.series.measure and one != trace.series]
    for address in dict.fromkeys(
        entry.checkpoint.address for one in earlier for entry, _, _ in measured(trace.run, one)
    ):
        if address not in current:
            advice = "It has scores under earlier settings only, and so is left out. Evaluate it with the new ones."
            notes.setdefault(advice, []).append(address)
    for point in trace.points:
        for note in point.notes:
            notes.setdefault(note, []).append(point.name)
    return [
        f"{trace.series.measure}, {names[0]}{' and others' * (len(names) > 1)}: {note}" for note, names in notes.items()
    ] + truncation_warnings(trace)
