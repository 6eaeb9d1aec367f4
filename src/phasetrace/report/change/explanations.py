"""The sentences and tables that say what moved RankMe, and what the top directions are."""

from collections.abc import Sequence
from typing import Any

from phasetrace import keys
from phasetrace.analysis.geometry_changes import Span, StageChange
from phasetrace.analysis.traces import Point
from phasetrace.console import Table, join_and, number, plural, rounded
from phasetrace.report.formatting import signed_with_interval, two_levels, without_empty_columns

_BAND_TITLES = {
    "top": "one direction",
    "2-10": "the 9 directions after the first",
    "11-100": "directions 11 to 100",
    "tail": "the directions past the 100th",
}
# A direction is said to be a coordinate, or to follow something, where that accounts for this much of it.
_MOST = 0.5


def span_sentences(span: Span) -> list[str]:
    """Return what RankMe did over a span, which directions did it, and the part of the final norm in that."""
    if not (change := span.change("rankme", span.end.headline)) or change.reason:
        return []
    where = f"from {change.start} to {change.end}"
    if change.significant is False:
        return [f"RankMe shows no clear change {where}.", *_final_norm(span)]
    total = change.after - change.before
    if abs(total) < 0.005 * change.before:
        return [f"RankMe moved by under 0.5% {where}.", *_final_norm(span)]
    sentence = f"RankMe {'rose' if total > 0 else 'fell'} {_percent(abs(total) / change.before)} {where}"
    if change.parts:
        shares = {band: part / total for band, part in change.parts.items()}
        band = max(shares, key=shares.__getitem__)
        sentence += f"; {'all' if shares[band] >= 0.995 else _percent(shares[band])} of that is {_BAND_TITLES[band]}"
        # The direction that matters is that of the end at which it is the larger.
        point = max(span.start, span.end, key=lambda each: each.value("top_share") or 0)
        if band == "top" and (directions := point.details.get("directions")):
            sentence += f", which at {point.name} {clause}" if (clause := direction_clause(directions[0])) else ""
        if against := [_BAND_TITLES[name] for name, share in shares.items() if share < -0.2]:
            sentence += f", while {join_and(against)} pulled the other way"
    return [f"{sentence}.", *_final_norm(span), *_without_massive(span)]


def direction_clause(direction: dict[str, Any]) -> str:
    """Return what a direction is, in words that can follow its name: `is coordinate 111 and fires on newlines`.

    They are empty if nothing that was tested accounts for half of it.
    """
    clauses = [f"is coordinate {direction['coordinate']}"] if direction["coordinate_share"] >= _MOST else []
    if direction.get("fires_on_r2", 0) >= _MOST:
        clauses.append(f"fires on {_token_name(direction['fires_on'])}")
    elif direction.get("last_token_r2", 0) >= max(_MOST, direction.get("length_r2", 0)):
        clauses.append("follows the last token's identity")
    elif direction.get("length_r2", 0) >= _MOST:
        clauses.append("follows the text's length")
    return " and ".join(clauses)


def activation_sentence(point: Point) -> list[str]:
    """Return a sentence on a checkpoint's massive activations, or none if it was not searched for them."""
    if not (activations := point.details.get("activations")):
        return []
    first = activations[0]
    place = "the first token" if first["position"] == 0 else _token_name(first["on"], several=False)
    largest = (
        f"{number(first['size'])}, or {first['ratio']:,.0f} times the median, in coordinate {first['coordinate']} of "
        f"layer {first['layer']}, on {place}"
    )
    if not first["massive"]:
        where = f"in the {plural(point.details['texts_searched'], 'text')} searched"
        return [f"{point.name} has no massive activation {where}. The nearest to one is {largest}."]
    coordinates = join_and([str(each["coordinate"]) for each in activations], 6)
    sentence = f"{point.name} has massive activations in coordinate{'s' * (len(activations) > 1)} {coordinates}."
    if without := point.value(keys.without_massive("rankme")):
        sentence += f" Without them RankMe is {point.rankme_text(without)}, and with them {point.rankme_text()}."
    return [f"{sentence} The one that stands out most is {largest}."]


def layer_table(spans: Sequence[Span], *, all_layers: bool = True) -> Table:
    """Return each span's change in RankMe and alpha by layer, with the paired intervals and the parts of RankMe's."""
    rows, reasons = [], dict[str, None]()
    for span in spans:
        for layer in span.end.layers if all_layers else [span.end.headline]:
            cells, changes = [], [span.change(metric, layer) for metric in ("rankme", "alpha")]
            for change in changes:
                reasons |= dict.fromkeys([change.reason] if change and change.reason else ())
                cells += _change_cells(change) if change else ["", ""]
            parts = (changes[0] and changes[0].parts) or dict.fromkeys(_BAND_TITLES, 0.0)
            if any(changes):
                bounds = (changes[0].low, changes[0].high) if changes[0] else (None, None)
                shares = rounded(list(parts.values()), *bounds, signed=True)
                cells += [share if part else "" for share, part in zip(shares, parts.values(), strict=True)]
                rows.append([*span.names, layer, *cells])
    header = ["From", "To", "Layer", "RankMe", "Change (95%)", "Alpha", "Change (95%)", "Top", "2–10", "11–100", "Tail"]
    if len(spans) == 1:
        header, rows = [" to ".join(spans[0].names), *header[3:]], [row[2:] for row in rows]
    footnote = "* A clear change: its paired interval excludes 0. The last columns split RankMe's by directions' ranks."
    return without_empty_columns(header, rows, " ".join([footnote, *reasons]))


def direction_table(point: Point, *, with_texts: bool) -> Table:
    """Return two lines for each of a checkpoint's top directions. Without `with_texts`, a text is just its place."""
    rows = []
    for rank, direction in enumerate(point.details.get("directions", ()), 1):
        coordinate = f"{direction['coordinate']} ({direction['coordinate_share']:.0%})"
        follows = [f"{direction[name]:.0%}" if name in direction else "" for name in ("last_token_r2", "length_r2")]
        about = [str(rank), f"{direction['share']:.1%}", coordinate, *follows]
        for end, moved in (("high", "raises"), ("low", "lowers")):
            texts = [f"…{repr(text['text'][-44:])[1:-1]}" if with_texts else text["place"] for text in direction[end]]
            tokens = list(map(repr, direction.get(moved, ())))
            lines = [" ".join(tokens[start : start + 2]) for start in range(0, len(tokens), 2)]
            rows.append([*(about if end == "high" else [""] * len(about)), end, "\n".join(lines), "\n".join(texts)])
    header = ["", "Variance", "Coordinate", "Last token", "Length", "End", "Tokens it raises", "Texts"]
    footnote = (
        "Coordinate is the largest one, with its share of the direction. Last token and length are the shares of the "
        "direction's variance that each predicts. A text is shown by its last words, "
        "where its features are read."
    )
    return without_empty_columns(header, rows, footnote)


def _final_norm(span: Span) -> list[str]:
    """Return a sentence if RankMe moves differently after the final norm than before it."""
    after, before = (span.change("rankme", layer) for layer in (keys.LAST, keys.LAST_PRENORM))
    if not (after and before) or None in (after.significant, before.significant):
        return []
    verbs = [
        ("rose" if change.after > change.before else "fell") if change.significant else "did not clearly move"
        for change in (after, before)
    ]
    values = ["({} to {})".format(*two_levels(each)) for each in (after, before)]
    sentence = f"It {verbs[0]} after the final norm {values[0]}, and {verbs[1]} before it {values[1]}."
    return [sentence] if verbs[0] != verbs[1] else []


def _without_massive(span: Span) -> list[str]:
    values = [point.value(keys.without_massive("rankme")) for point in (span.start, span.end)]
    if not any(values) or not all("activations" in point.details for point in (span.start, span.end)):
        return []
    before, after = (point.rankme_text(value) for value, point in zip(values, (span.start, span.end), strict=True))
    return [f"Without the coordinates of massive activations, it goes from {before} to {after}."]


def _token_name(token: str, *, several: bool = True) -> str:
    if token and not token.strip("\r\n"):
        return "newlines" if several else "a newline"
    return f"the token {token!r}"


def _change_cells(change: StageChange) -> list[str]:
    difference = signed_with_interval(change.after - change.before, change.low, change.high)
    return [" → ".join(two_levels(change)), f"{difference} *" if change.significant else difference]


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.02 else f"{share:.1%}"
