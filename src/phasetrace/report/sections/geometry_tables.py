"""The tables of a geometry: its checkpoints, phases, robustness checks and dominant texts."""

from collections.abc import Sequence

from phasetrace import keys
from phasetrace.analysis.phases import StagePhases
from phasetrace.analysis.robustness import Variation
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import Table, amount, digits_like
from phasetrace.report import formatting
from phasetrace.report.formatting import (
    PHASE_TITLES,
    phase_boundary,
    supported,
    with_interval,
    without_empty_columns,
)
from phasetrace.stats.geometry.metrics import SPECTRUM_METRICS


def checkpoint_table(points: Sequence[Point], *, every_layer: bool = False, brief: bool = False) -> Table:
    """Return each checkpoint's metrics, for its headline variant or `every_layer`. `brief` keeps RankMe and alpha."""
    titles = {"rankme": "RankMe (95%)", "alpha": "Alpha (95%)"}
    if not brief:
        titles |= {"alpha_r2": "R²"} | {name: metric.title for name, metric in SPECTRUM_METRICS.items()}
    several_stages = len({point.checkpoint.stage for point in points}) > 1
    rows, has_tokens = [], any(point.checkpoint.tokens for point in points)
    for point in points:
        checkpoint, variants = point.checkpoint, point.layers if every_layer else [point.headline]
        stage = (checkpoint.stage or "") if several_stages and checkpoint.stage != point.name else ""
        step = "" if checkpoint.step is None else f"{checkpoint.step:,}"
        tokens = amount(checkpoint.tokens) if has_tokens and checkpoint.tokens is not None else ""
        for variant in variants:
            values = [with_interval(point.row(metric, variant)) for metric in titles]
            layer = "" if variants == [keys.LAST] else variant
            rows.append([formatting.marked_name(point), stage, step, tokens, layer, *values])
    header = ["Checkpoint", "Stage", "Step", "Tokens", "Layer", *titles.values()]
    return without_empty_columns(header, rows, formatting.stale_footnote(points))


def phase_table(stages: Sequence[tuple[str, StagePhases]]) -> Table:
    """Return the boundaries of each stage's phases. A stage is given with the name of its curve, which may be empty."""
    rows, phases = [], [(curve, stage, phase) for curve, stage in stages for phase in stage.phases]
    for curve, stage, phase in phases:
        start = phase_boundary(phase.start, phase.start_low, phase.start_high)
        end = phase_boundary(phase.end, phase.end_low, phase.end_high)
        rankme, alpha = (" → ".join(stage.levels(phase, metric)) for metric in ("rankme", "alpha"))
        alpha += " (disagrees)" if phase.alpha_agrees is False else ""
        rows.append([curve, PHASE_TITLES[phase.name], phase.axis, start, end, rankme, alpha])
    uncertain = any(phase.start_low != phase.start_high or phase.end_low != phase.end_high for *_, phase in phases)
    footnote = "In brackets: the checkpoints at which an uncertain boundary could lie." if uncertain else ""
    return without_empty_columns(["Curve", "Phase", "Axis", "Start", "End", "RankMe", "Alpha"], rows, footnote)


def robustness_table(variations: Sequence[Variation]) -> Table:
    """Return a line for each variation of a RankMe curve, with its correlation and its phases."""
    rows, no_phases = [], "none" if any(variation.phases for variation in variations) else ""
    for variation in variations:
        correlation = "" if variation.correlation is None else f"{variation.correlation:.2f}"
        phases = ", ".join(f"{PHASE_TITLES[phase.name].lower()} to {amount(phase.end)}" for phase in variation.phases)
        rankme = digits_like(variation.rankme, variation.all_texts)
        rows.append([variation.changed, variation.setting, rankme, correlation, phases or no_phases])
    return without_empty_columns(["Changed", "Setting", "Last RankMe", "Rank correlation", "Phases"], rows)


def dominant_table(trace: Trace, *, with_texts: bool) -> Table:
    """Return the texts that dominate a spectrum: up to five for the headline variant, and one for each other."""
    rows = []
    for point in trace.points:
        for variant, details in point.details["variants"].items():
            without = with_interval(point.row(keys.without_dominant("rankme"), variant))
            effect = f"{without}, not {supported(point.row('rankme', variant))}"
            for index, text in enumerate(details["dominant"][: 5 if variant == point.headline else 1]):
                share, excerpt = f"{text['share']:.1%}", text["text"] if with_texts else ""
                rows.append([point.name, variant, text["place"], share, "" if index else effect, excerpt])
    header = ["Checkpoint", "Layer", "Place", "Share of variance", "RankMe without all such texts", "Text begins"]
    return without_empty_columns(header, rows)
