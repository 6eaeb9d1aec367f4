"""Charts of pass@k against k, and of accuracy under ablations and interventions."""

from dataclasses import replace

import numpy as np

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import largest_k
from phasetrace.analysis.traces import Trace
from phasetrace.analysis.variant_labels import decoding_label, edit_label
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.paired_changes import change_panel
from phasetrace.report.formatting import evenly_spaced

_MOST_KS = 40
# For each kind of measure that edits a model, what its chart shows and what its control is.
_EDITS = {
    "ablation": ("with directions kept or removed", "A random subspace has as many directions as the ranks beside it."),
    "intervention": ("under each edit", "A random control moves each state as far as the edit above it does."),
}


def behaviour_charts(traces: list[Trace]) -> list[vl.Chart]:
    """Return a chart for each pass@k curve, ablation and intervention. Several of one kind get numbered names."""
    charts = []
    for trace in traces:
        name = trace.series.measure if trace.run is traces[0].run else f"{trace.series.measure} of {trace.label}"
        for variant, k in largest_k(trace).items():
            caption = f"The chance that one of k samples is right, from {k} a problem. Shading is the 95% interval."
            charts.append(
                vl.Chart(
                    "pass-at-k", f"{name}: pass@k, {decoding_label(variant)}", caption, _pass_curves(trace, variant, k)
                )
            )
        if trace.kind in _EDITS:
            subject, control = _EDITS[trace.kind]
            caption = (
                f"Each change is paired: it compares the edited and the unedited model on the same problems. {control}"
            )
            charts.append(vl.Chart(trace.kind, f"{name}: accuracy {subject}", caption, _edit_changes(trace)))
    names = [chart.name for chart in charts]
    return [
        replace(chart, name=f"{chart.name}-{names[:end].count(chart.name)}") if names.count(chart.name) > 1 else chart
        for end, chart in enumerate(charts, 1)
    ]


def _pass_curves(trace: Trace, variant: str, largest: int) -> vl.Spec:
    points = evenly_spaced(trace.points)
    rows = [
        vl.datum(row, k=k, Checkpoint=point.name)
        for point in points
        for k in sorted({round(k) for k in np.geomspace(1, largest, _MOST_KS)})
        if (row := point.row(keys.pass_at(k), variant))
    ]
    ticks = sorted({*(2**power for power in range(largest.bit_length())), largest})
    x = vl.quantity("k", "k (log scale)", type="log", nice=False) | {
        "axis": {"values": ticks, "format": "d", "grid": False}
    }
    y = vl.quantity("value", "pass@k", zero=True)
    layers = [
        vl.band(rows if len(points) < 4 else [], y),
        vl.line(rows),
        vl.dots(rows, 25, ("Checkpoint", "k", "Value")),
    ]
    return vl.panel(vl.WIDTH - 140, 240, layers, x=x, y=y, color=vl.checkpoint_colour(points))


def _edit_changes(trace: Trace) -> vl.Spec:
    points = evenly_spaced(trace.points, 4)
    rows = [
        vl.datum(row, Compared=edit_label(variant), Checkpoint=point.name)
        for point in points
        for variant, row in point.rows_by_variant("change").items()
    ]
    names = [point.name for point in points]
    by_checkpoint = {"yOffset": {"field": "Checkpoint", "type": "nominal", "sort": names}}
    by_checkpoint["color"] = vl.colour("Checkpoint", names, labelLimit=150, orient="top")
    return change_panel(rows, "Change in accuracy", vl.WIDTH - 240, 14 + 8 * len(points), **by_checkpoint)
