"""The curves that sum up each measure other than geometry, such as accuracy, pass@k or loss, and their titles."""

from collections.abc import Sequence
from dataclasses import dataclass

from phasetrace import keys
from phasetrace.analysis.traces import Point, Trace
from phasetrace.analysis.training.losses import BY_BYTE, loss_title
from phasetrace.runs.records import METHOD, Row

LEADING_METRICS = ("accuracy", "loss", "margin", "win_rate")
# The variants of measures that have no other, which a title or a table need not name.
SOLE_VARIANTS = (keys.CHOICES, keys.HELD_OUT, keys.JUDGED)
# An alignment's rows by variant and metric, in the order in which they are shown. Findings rest on the first alone.
MEM, PAPER, LENGTH_ONLY = ("zeros-last", "mem"), ("paper", "mem"), ("length-only", "baseline")
ALIGNMENT_TITLES = {
    MEM: "Mem∞",
    ("length-controlled", "mem"): "alignment with zeros skipped",
    PAPER: "alignment by the paper's rule",
    LENGTH_ONLY: "alignment from length alone",
}
COPYING_TITLES = {
    (keys.TRAINING, "recited"): "training texts recited",
    (keys.HELD_OUT, "recited"): "held-out texts recited",
    (keys.GENERATED, "copied"): "generated tokens copied",
    (keys.HELD_OUT, "copied"): "held-out tokens copied",
}


@dataclass(frozen=True)
class Curve:
    """One variant and metric of a measure, followed over the checkpoints of a run."""

    trace: Trace
    variant: str
    metric: str

    @property
    def title(self) -> str:
        """The curve's name, such as `sciq accuracy`, `gsm8k greedy accuracy`, `gsm8k pass@16` or `loss-ood`."""
        measure, metric = self.trace.series.measure, self.metric.replace("_", " ")
        if self.trace.kind is None:
            variant = "" if self.variant == keys.ALL else self.variant
            return " ".join(filter(None, [measure, variant, "" if self.metric == measure else self.metric]))
        if self.trace.kind == "change":
            title = metric if self.variant == keys.ALL else metric.upper()
            return title if measure == "change" else f"{measure} {title}"
        if self.trace.kind == "geometry":
            title = "RankMe" if self.metric == "rankme" else metric
            return title if measure == "geometry" else f"{measure} {title}"
        if self.trace.kind == "alignment" and (key := (self.variant, self.metric)) in ALIGNMENT_TITLES:
            title = alignment_title(self.trace, key)
            return title if measure == "alignment" else f"{measure} {title}"
        if self.trace.kind == "copying":
            title = COPYING_TITLES.get(
                (self.variant, self.metric), f"share {metric}" if not self.variant else f"{self.variant} {metric}"
            )
            return title if measure == "copying" else f"{measure} {title}"
        if self.is_loss:
            title = measure if measure == "loss" else loss_title(measure)
            return title if self.metric == "loss" else title + BY_BYTE
        needs_samples = keys.parse_pass_at(metric) or keys.parse_majority_at(metric)
        variant_is_implied = self.variant in SOLE_VARIANTS or (self.variant == keys.SAMPLED and needs_samples)
        title = metric if variant_is_implied else f"{self.variant} {metric}"
        if measure == metric:
            return title
        return measure if variant_is_implied and measure.replace("-", " ").startswith(metric) else f"{measure} {title}"

    @property
    def is_loss(self) -> bool:
        """Whether the curve is a built-in held-out loss, by the token or by the byte."""
        return self.trace.kind == "loss" and self.metric in ("loss", "bits_per_byte")

    def row(self, point: Point) -> Row | None:
        """Return the curve's row at one checkpoint, if that checkpoint has it."""
        return point.row(self.metric, self.variant)


def leading_curves(trace: Trace, beside: Sequence[Trace] = ()) -> list[Curve]:
    """Return the curves that sum a measure up. For a user's own measure, that is every curve that it has.

    A loss is given by the byte if its examples were tokenised in several ways, here or in the traces drawn `beside` it.
    """
    if trace.kind is None:
        return [Curve(trace, *key) for key in trace.row_keys]
    if trace.kind in ("ablation", "intervention", "change"):
        return []
    if trace.kind == "alignment":
        return [Curve(trace, *key) for key in ALIGNMENT_TITLES if key in trace.row_keys]
    if trace.kind == "copying":
        return [Curve(trace, *key) for key in COPYING_TITLES if key in trace.row_keys]
    chosen = [key for key in trace.row_keys if key[1] in LEADING_METRICS and not keys.is_breakdown(key[0])]
    if trace.kind == "loss" and (keys.HELD_OUT, "bits_per_byte") in trace.row_keys:
        data = trace.series.settings["data"]
        alike = [other for other in (trace, *beside) if other.series.settings.get("data") == data]
        if len({point.details.get("token_ids") for other in alike for point in other.points} - {None}) > 1:
            chosen = [(variant, "bits_per_byte" if metric == "loss" else metric) for variant, metric in chosen]
    chosen += [(variant, keys.pass_at(k)) for variant, k in largest_k(trace).items()]
    return [Curve(trace, *key) for key in chosen]


def largest_k(trace: Trace) -> dict[str, int]:
    """Return, for each variant of a built-in measure that has pass@k, the largest k. A user's measure has none."""
    row_keys = trace.points[0].rows if trace.kind else ()
    return {
        variant: k for variant, metric in row_keys if (k := keys.parse_pass_at(metric)) and variant != keys.EXTRAPOLATED
    }


def alignment_title(trace: Trace, key: tuple[str, str]) -> str:
    """Return the title of one of an alignment's rows, which is given by variant and metric.

    An earlier method kept the rows that the corpus holds, so none of its values goes by the name Mem∞.
    """
    if uses_current_method(trace):
        return ALIGNMENT_TITLES[key]
    return f"{'alignment with zeros last' if key == MEM else ALIGNMENT_TITLES[key]} (earlier method)"


def uses_current_method(trace: Trace) -> bool:
    """Return whether a measure whose method was corrected in a release was taken after that correction."""
    return METHOD.items() <= trace.series.settings.items()
