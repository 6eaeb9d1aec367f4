"""The few rows that sum a checkpoint up, and what they say about its long and short answers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from phasetrace.analysis.current_series import EARLIER
from phasetrace.analysis.losses import BY_BYTE, loss_title
from phasetrace.runs.records import Row

LOSS = "held-out loss"
# The start of the variant, the metric, and the name that such a measure has unless it is given another.
_KINDS = {
    LOSS: ("held-out", "loss", "loss"),
    "preference margin": ("held-out", "margin", "loss"),
    "multiple-choice accuracy": ("choices", "accuracy", "accuracy"),
    "win rate": ("judged", "win_rate", "win-rate"),
    "greedy accuracy": ("greedy", "accuracy", "accuracy"),
    "greedy length": ("greedy", "length", "accuracy"),
    "sampled accuracy": ("sampled", "accuracy", "accuracy"),
    "sampled length": ("sampled", "length", "accuracy"),
    "RankMe": ("", "rankme", "geometry"),
    "alpha": ("", "alpha", "geometry"),
}


@dataclass(frozen=True)
class Headline:
    """One kind of figure, such as `greedy accuracy`, from one series."""

    title: str
    kind: str
    series: str
    metric: str

    def row(self, rows: Sequence[Row]) -> Row | None:
        return _leading([row for row in rows if row["series"] == self.series], _KINDS[self.kind][0], self.metric)


def headlines_in(
    rows: Sequence[Row], owners: Mapping[str, str] | None = None, by_byte: Collection[str] = ()
) -> list[Headline]:
    """Every series' own headlines, from rows that name their series. No two have the same title.

    `owners` names the run of each series, which tells apart measures of one name. The losses of the series in
    `by_byte` are given in bits a byte.
    """
    found = []
    for kind, (start, metric, usual) in _KINDS.items():
        measures = {row["series"]: row["measure"] for row in rows if _is_of(row, start, metric)}
        for series, measure in measures.items():
            name, is_earlier = measure.removesuffix(EARLIER), measure.endswith(EARLIER)
            is_alone = len({one.removesuffix(EARLIER) for one in measures.values()}) == 1
            title = kind if name == usual or is_alone else f"{name} {kind}"
            title = (loss_title(name) if kind == LOSS else title) + EARLIER * is_earlier
            if owners and list(measures.values()).count(measure) > 1:
                title += f" of {owners[series]}"
            in_bits = kind == LOSS and series in by_byte
            found.append(Headline(title + BY_BYTE * in_bits, kind, series, "bits_per_byte" if in_bits else metric))
    return found


def headline_of(rows: Sequence[Row], kind: str) -> Row | None:
    """From the first measure that has it."""
    start, metric, _ = _KINDS[kind]
    return _leading(rows, start, metric)


def _is_of(row: Row, start: str, metric: str) -> bool:
    return row["metric"] == metric and row["variant"].startswith(start) and ":" not in row["variant"]


def _leading(rows: Sequence[Row], start: str, metric: str) -> Row | None:
    """At the deepest layer, or at temperature 1 if the measure has that."""
    found = [row for row in rows if _is_of(row, start, metric)]
    found = [row for row in found if row["measure"] == found[0]["measure"]]
    return next((row for row in found if row["variant"] == start), found[-1] if found else None)


def hidden_skill(rows: Sequence[Row]) -> str | None:
    long, short, share = _by_format(rows)
    greedy = share and headline_of([row for row in rows if row["measure"] == share["measure"]], "greedy accuracy")
    if not (long and short and share and greedy) or long["low"] <= max(short["high"], greedy["high"]):
        return None
    return (
        f"sampling shows a skill that greedy decoding hides: {share['value']:.0%} of samples are long, and "
        f"{long['value']:.0%} of those are right, against {greedy['value']:.0%} of greedy answers."
    )


def nothing_to_amplify(rows: Sequence[Row]) -> str | None:
    """Rewards may vary by luck alone, so that every step has a gradient and none of them leads anywhere."""
    long, short, share = _by_format(rows)
    if not (short and share) or short["low"] > 0.9:
        return None
    if long is None:
        return f"none of {share['n']:,} sampled answers is long, so RL has no long answers to amplify."
    # Half of an interval is about 1.96 standard errors, and errors add in quadrature.
    margin = math.hypot(long["value"] - long["low"], short["high"] - short["value"])
    if long["value"] - short["value"] > margin:
        return None
    return (
        f"long answers are not measurably better than short ones ({long['value']:.0%} of {long['n']:,} right, against "
        f"{short['value']:.0%} of {short['n']:,}), so RL has little reason to favour them."
    )


def _by_format(rows: Sequence[Row]) -> list[Row | None]:
    """Among sampled answers: the accuracy of long ones and of short ones, and the share of long ones."""
    wanted = (("long", "accuracy"), ("short", "accuracy"), ("long", "share"))
    return [format_row(rows, format, metric) for format, metric in wanted]


def format_row(rows: Sequence[Row], format: str, metric: str) -> Row | None:
    lead = headline_of(rows, "sampled accuracy")
    wanted = lead and (lead["measure"], f"{lead['variant']}:{format}", metric)
    return next((row for row in rows if (row["measure"], row["variant"], row["metric"]) == wanted), None)
