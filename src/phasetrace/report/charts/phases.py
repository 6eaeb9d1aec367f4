"""Draws phases: as coloured bands behind curves, and as a timeline with a bar for each curve."""

from collections.abc import Sequence

from phasetrace.analysis.traces import Stage
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.training_axis import TrainingAxis
from phasetrace.report.formatting import PHASE_TITLES, phase_boundary
from phasetrace.runs.records import Row
from phasetrace.stats.curves.phases import Phase

PHASE_COLOURS = {"Warm-up": "#e8837a", "Expansion": "#6aaed6", "Compression": "#a98fd6"}
_EDGE = {"type": "rule", "color": "#777777", "strokeDash": [4, 3]}
_EDGES = ("start", "end", "start_low", "start_high", "end_low", "end_high")


def phase_rows(axis: TrainingAxis, stage: Stage, curve: str, phases: Sequence[Phase]) -> list[Row]:
    """Return a row to draw for each phase of a stage, with its edges as positions on the axis."""
    rows = []
    for phase in phases:
        edges = dict(
            zip(_EDGES, axis.positions(stage, phase.axis, [getattr(phase, edge) for edge in _EDGES]), strict=True)
        )
        start = phase_boundary(phase.start, phase.start_low, phase.start_high)
        end = phase_boundary(phase.end, phase.end_low, phase.end_high)
        rows.append(
            edges | {"x": edges["start"], "Curve": curve, "Phase": PHASE_TITLES[phase.name], "From": start, "To": end}
        )
    return rows


def uncertain_boundaries(phases: list[Row]) -> list[Row]:
    """Return the range of each uncertain boundary, from `x` to `end`. One that two phases share is there once."""
    sides = ("start", "end")
    ranges = {(row["Curve"], row[f"{side}_low"], row[f"{side}_high"]): row for row in phases for side in sides}
    return [{**row, "x": low, "end": high} for (_, low, high), row in ranges.items() if low < high]


def band_layers(phases: list[Row], *, with_legend: bool) -> list[vl.Spec]:
    """Return the layers that shade each phase, and that mark each uncertain boundary between dashed lines."""
    uncertain = uncertain_boundaries(phases)
    fill = _fill(phases) if with_legend else {"field": "Phase", "type": "nominal"}
    edges = [{"x": row[edge]} for row in uncertain for edge in ("x", "end")]
    tips = vl.tooltip("Phase", "From", "To")
    return [
        vl.layer(phases, {"type": "rect", "opacity": 0.2}, x2={"field": "end"}, fill=fill, tooltip=tips),
        vl.layer(uncertain, {"type": "rect", "opacity": 0.5, "color": "white"}, x2={"field": "end"}),
        vl.explained(vl.layer(edges, _EDGE), "The boundary lies between these"),
    ]


def timeline_chart(axis: TrainingAxis, phases: list[Row]) -> vl.Chart:
    """Return a chart with a bar of phases for each curve."""
    y = {"field": "Curve", "type": "nominal", "sort": None, "title": None, "axis": {"labelLimit": 200}}
    bars = vl.layer(phases, {"type": "bar", "opacity": 0.7}, fill=_fill(phases))
    ranges = vl.layer(uncertain_boundaries(phases), {"type": "rule", "strokeWidth": 3}, x2={"field": "end"})
    ranges = vl.explained(ranges, "Where the boundary could lie")
    tips = vl.tooltip("Curve", "Phase", "From", "To")
    body = vl.panel(
        vl.WIDTH - 100, {"step": 28}, [bars, ranges], x=axis.encoding(), x2={"field": "end"}, y=y, tooltip=tips
    )
    return vl.Chart(
        "phases", "Phases of each curve", "Black bars span the checkpoints at which a boundary could lie.", body
    )


def _fill(phases: list[Row]) -> vl.Spec:
    names = [name for name in PHASE_COLOURS if any(row["Phase"] == name for row in phases)]
    legend = {"title": None, "orient": "top", "symbolType": "square", "symbolOpacity": 0.5, "symbolStrokeWidth": 0}
    return vl.colour("Phase", names, [PHASE_COLOURS[name] for name in names]) | {"legend": legend}
