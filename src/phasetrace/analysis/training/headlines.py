"""Picks out of the built-in measures' rows the few figures that sum up a step of training, such as greedy accuracy."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from phasetrace import keys
from phasetrace.analysis.training.losses import BY_BYTE, HELD_OUT_LOSS, loss_title
from phasetrace.analysis.training.series_to_chart import EARLIER
from phasetrace.runs.records import Row

# For each kind of figure: how its variant starts, its metric, and the default name of the measure that gives it.
_KINDS = {
    HELD_OUT_LOSS: (keys.HELD_OUT, "loss", "loss"),
    "preference margin": (keys.HELD_OUT, "margin", "loss"),
    "multiple-choice accuracy": (keys.CHOICES, "accuracy", "accuracy"),
    "win rate": (keys.JUDGED, "win_rate", "win-rate"),
    "greedy accuracy": (keys.GREEDY, "accuracy", "accuracy"),
    "greedy length": (keys.GREEDY, "length", "accuracy"),
    "sampled accuracy": (keys.SAMPLED, "accuracy", "accuracy"),
    "sampled length": (keys.SAMPLED, "length", "accuracy"),
    "RankMe": ("", "rankme", "geometry"),
    "alpha": ("", "alpha", "geometry"),
}


@dataclass(frozen=True)
class Headline:
    """One kind of figure, such as `greedy accuracy`, from one series. Its `title` tells it from all the others."""

    title: str
    kind: str
    series: str
    metric: str

    def row(self, rows: Sequence[Row]) -> Row | None:
        """Return the row that holds this figure, among one step's rows."""
        return headline_row([row for row in rows if row["series"] == self.series], self.kind, self.metric)


def headlines_in(
    rows: Sequence[Row], owners: Mapping[str, str] | None = None, by_byte: Collection[str] = ()
) -> list[Headline]:
    """Return the headline figures that some rows hold, for each series. Every row must name its `series`.

    `owners` names the run of each series, which tells apart measures of one name. The losses of the series in
    `by_byte` are given in bits a byte.
    """
    headlines = []
    for kind, (prefix, metric, default_name) in _KINDS.items():
        measures = {row["series"]: row["measure"] for row in rows if _matches(row, prefix, metric)}
        is_alone = len({measure.removesuffix(EARLIER) for measure in measures.values()}) == 1
        for series, measure in measures.items():
            name = measure.removesuffix(EARLIER)
            title = kind if name == default_name or is_alone else f"{name} {kind}"
            title = (loss_title(name) if kind == HELD_OUT_LOSS else title) + measure.removeprefix(name)
            if owners and list(measures.values()).count(measure) > 1:
                title += f" of {owners[series]}"
            if kind == HELD_OUT_LOSS and series in by_byte:
                headlines.append(Headline(title + BY_BYTE, kind, series, "bits_per_byte"))
            else:
                headlines.append(Headline(title, kind, series, metric))
    return headlines


def headline_row(rows: Sequence[Row], kind: str, metric: str | None = None) -> Row | None:
    """Return the row of one kind of figure, such as `sampled accuracy`, from the first measure that has it.

    That is the row at temperature 1 if there is one, or else the last, which is a geometry's deepest layer. `metric`
    takes the place of the kind's usual one.
    """
    prefix, usual_metric, _ = _KINDS[kind]
    matching = [row for row in rows if _matches(row, prefix, metric or usual_metric)]
    matching = [row for row in matching if row["measure"] == matching[0]["measure"]]
    return next((row for row in matching if row["variant"] == prefix), matching[-1] if matching else None)


def format_row(rows: Sequence[Row], answer_format: str, metric: str, series: str | None = None) -> Row | None:
    """Return the `share` or the `accuracy` of the sampled answers that have one format, such as `long`.

    It is that of one `series`, or by default of the first measure that has sampled answers.
    """
    sampled = headline_row([row for row in rows if series is None or row["series"] == series], "sampled accuracy")
    wanted = sampled and (sampled["measure"], keys.format_variant(sampled["variant"], answer_format), metric)
    return next((row for row in rows if (row["measure"], row["variant"], row["metric"]) == wanted), None)


def _matches(row: Row, prefix: str, metric: str) -> bool:
    variant = str(row["variant"])
    return row["metric"] == metric and variant.startswith(prefix) and not keys.is_breakdown(variant)
