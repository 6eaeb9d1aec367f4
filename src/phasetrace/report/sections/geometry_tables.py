"""Tables of text, for the page and the terminal alike."""

from collections.abc import Sequence

from phasetrace.analysis.robustness import Variation
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import Table, amount, number
from phasetrace.report.sections.geometry_findings import PHASE_TITLES, boundary, with_interval
from phasetrace.stats.curves.phases import Phase

STALE_MARK = "†"


def without_empty_columns(header: Sequence[str], rows: list[list[str]], footnote: str = "") -> Table:
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return Table([header[at] for at in used], [[row[at] for at in used] for row in rows], footnote)


def checkpoint_table(points: Sequence[Point], *, every_layer: bool = False, brief: bool = False) -> Table:
    header = ["Checkpoint", "Stage", "Step", "Tokens", "Layer", "RankMe (95%)", "Alpha (95%)"]
    companions = {"R²": "alpha_r2", "Top share": "top_share", "Tail RankMe": "tail_rankme"}
    companions = {} if brief else {**companions, "Participation": "participation_ratio"}
    several_stages = len({point.checkpoint.stage for point in points}) > 1
    rows = []
    for point in points:
        checkpoint = point.checkpoint
        layers = [name for name, about in point.details["variants"].items() if about["varies"] == "layer"]
        for variant in layers if every_layer else [point.headline]:
            rows.append(
                [
                    point.name + f" {STALE_MARK}" * point.stale,
                    (checkpoint.stage or "") if several_stages and checkpoint.stage != point.name else "",
                    "" if checkpoint.step is None else f"{checkpoint.step:,}",
                    amount(checkpoint.tokens or 0)
                    if checkpoint.tokens is not None and any(p.checkpoint.tokens for p in points)
                    else "",
                    variant if variant != "last" or (every_layer and len(layers) > 1) else "",
                    *(with_interval(point, metric, variant) for metric in ("rankme", "alpha", *companions.values())),
                ]
            )
    return without_empty_columns([*header, *companions], rows, stale_footnote(points))


def stale_footnote(points: Sequence[Point]) -> str:
    return f"{STALE_MARK} A stale copy of another checkpoint." * any(point.stale for point in points)


def phase_table(phases: Sequence[tuple[str, Phase]]) -> Table:
    """Each phase comes with the name of its curve, which may be empty."""
    rows = [
        [
            curve,
            PHASE_TITLES[phase.name],
            phase.axis,
            boundary(phase.start, phase.start_low, phase.start_high),
            boundary(phase.end, phase.end_low, phase.end_high),
            _change(phase.rankme_start, phase.rankme_end),
            _change(phase.alpha_start, phase.alpha_end) + " (disagrees)" * (phase.alpha_agrees is False),
        ]
        for curve, phase in phases
    ]
    uncertain = any(one.start_low != one.start_high or one.end_low != one.end_high for _, one in phases)
    footnote = "In brackets: the checkpoints at which an uncertain boundary could lie." * uncertain
    return without_empty_columns(["Curve", "Phase", "Axis", "Start", "End", "RankMe", "Alpha"], rows, footnote)


def robustness_table(variations: Sequence[Variation]) -> Table:
    any_phases = any(variation.phases for variation in variations)
    rows = [
        [
            variation.changed,
            variation.setting,
            number(variation.rankme),
            "" if variation.correlation is None else f"{variation.correlation:.2f}",
            ", ".join(f"{PHASE_TITLES[p.name].lower()} to {amount(p.end)}" for p in variation.phases)
            or "none" * any_phases,
        ]
        for variation in variations
    ]
    return without_empty_columns(["Changed", "Setting", "Last RankMe", "Rank correlation", "Phases"], rows)


def dominant_table(trace: Trace, *, with_texts: bool) -> Table:
    rows = [
        [
            point.name,
            variant,
            text["place"],
            f"{text['share']:.1%}",
            with_interval(point, "rankme_without_dominant", variant)
            + f", not {number(point.value('rankme', variant) or 0)}"
            if at == 0
            else "",
            text["text"] * with_texts,
        ]
        for point in trace.points
        for variant, about in point.details["variants"].items()
        for at, text in enumerate(about["dominant"][: 5 if variant == point.headline else 1])
    ]
    header = ["Checkpoint", "Layer", "Place", "Share of variance", "RankMe without all such texts", "Text begins"]
    return without_empty_columns(header, rows)


def _change(before: float | None, after: float | None) -> str:
    return "" if before is None or after is None else f"{number(before)} → {number(after)}"
