"""What a reader must know before trusting a run's numbers."""

from collections.abc import Iterable, Sequence

from phasetrace.analysis.traces import Point, Trace, read_traces
from phasetrace.console import counted, listed, number
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.duplicate_weights import Copies, copies_in
from phasetrace.runs.earlier_curves import earlier_rows
from phasetrace.runs.records import Entry
from phasetrace.runs.run import Run, read_entries

_STILL_GROWING = 0.05
_POOR_FIT = 0.9
_MOST_NAMED = 3


def run_warnings(run: Run) -> list[str]:
    """About the run's checkpoints, and its current series."""
    current = [trace for trace in read_traces([run]) if not trace.superseded]
    return list(dict.fromkeys([*run_weight_warnings(run), *(text for one in current for text in trace_warnings(one))]))


def run_weight_warnings(run: Run) -> list[str]:
    kept = (
        "The run also keeps the curves of weights that have been replaced, or were tokenised otherwise. "
        "`export --all-series` gives them."
    )
    return [*weight_warnings(read_entries(run), copies_in(run)), *[kept] * bool(earlier_rows(run))]


def weight_warnings(everything: Sequence[Entry], copies: Copies) -> list[str]:
    names = short_names([entry.checkpoint for entry in everything])

    pairs = [f"{names[original]} and {names[address]}" for address, original in copies.unchanged.items()]

    def about(address: str, original: str) -> str:
        likeness = "The same weights as"
        if address in copies.partial | copies.resaved:
            likeness = "Some of the same weight files as" if address in copies.partial else "The very same spectrum as"
        return f"{likeness} {names[original]}. As a stale copy, it is left out of phases, changes and correlations."

    return [
        *grouped((names[entry.checkpoint.address], f"Failed. {entry.error}") for entry in everything if entry.error),
        *grouped((names[address], about(address, original)) for address, original in copies.stale.items()),
        *[f"{listed(pairs, 3)} have the same weights, at least below the output head."] * bool(pairs),
        *grouped(
            (names[entry.checkpoint.address], note)
            for entry in everything
            if entry.weights
            for note in entry.weights.notes
        ),
    ]


def trace_warnings(trace: Trace) -> list[str]:
    points = trace.points
    cautions = grouped(((point.name, note) for point in points for note in point.notes), len(points))
    cautions += _dominance(points)
    if trace.series.settings["dtype"] in ("float16", "bfloat16"):
        cautions.append(f"The model ran in {trace.series.settings['dtype']}, which can move RankMe by a few percent.")
    if others := [point.name for point in points if point.details["token_ids"] != points[0].details["token_ids"]]:
        cautions.append(
            f"The probe is tokenised differently at {listed(others)} than at {points[0].name}, so no phase or "
            "verdict spans the two."
        )
    fits = {point.name: fit for point in points if (fit := point.about()["fit"])}
    if len({tuple(fit["window"]) for fit in fits.values()}) > 1:
        cautions.append(
            "Alpha was fitted over different ranks at different checkpoints, so no phase or verdict rests on it there. "
            "Set the ranks with --alpha-window."
        )
    if poor := [name for name, fit in fits.items() if fit["r2"] < _POOR_FIT]:
        cautions.append(
            f"A power law fits poorly (R² under {_POOR_FIT}) at {listed(poor)}, so alpha says little there."
        )
    growth = {point.name: change for point in points if (change := last_doubling(point)) and change > _STILL_GROWING}
    if growth:
        where = "" if len(growth) == len(points) else f" at {listed(list(growth))}"
        cautions.append(
            f"RankMe has not converged in the number of texts{where}: the last doubling added up to "
            f"{max(growth.values()):.0%}. Compare it only with values from as many texts."
        )
    return cautions


def last_doubling(point: Point) -> float | None:
    """The relative change in RankMe from half of the texts to all of them."""
    parts = [row for (variant, metric), row in point.rows.items() if variant == point.headline and "rankme@" in metric]
    return point.rankme / max(parts, key=lambda row: row["n"])["value"] - 1 if parts else None


def _dominance(points: list[Point]) -> list[str]:
    dominated = sorted(
        (point for point in points if point.about()["dominant"]), key=lambda p: -p.about()["dominant_share"]
    )
    cautions = []
    for point in dominated[:_MOST_NAMED]:
        about = point.about()
        places = listed([text["place"] for text in about["dominant"]], 5)
        count = about["dominant_count"]
        subject = f"the text at {places} holds" if count == 1 else f"{count} texts (at {places}) hold"
        cautions.append(
            f"{point.name}: {subject} {about['dominant_share']:.1%} of the variance. Without "
            f"{'it' if count == 1 else 'them'} RankMe is {number(point.value('rankme_without_dominant') or 0)}, "
            f"not {number(point.rankme)}."
        )
    if rest := dominated[_MOST_NAMED:]:
        cautions.append(
            f"A few texts dominate the spectrum at {counted(len(rest), 'more checkpoint')}; see the report."
        )
    return cautions


def grouped(notes: Iterable[tuple[str, str]], everyone: int | None = None) -> list[str]:
    """Each note once, after the checkpoints that it is about, unless that is all of them."""
    about: dict[str, list[str]] = {}
    for name, note in notes:
        about.setdefault(note, []).append(name)
    return [note if len(names) == everyone else f"{listed(names)}: {note}" for note, names in about.items()]
