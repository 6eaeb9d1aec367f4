"""Charts of behaviour from close up: pass@k, and ablations."""

import numpy as np

from phasetrace.analysis.traces import Trace
from phasetrace.report.charts.spectra import by_checkpoint, evenly_chosen
from phasetrace.report.charts.vega_lite import WIDTH, Chart, Spec, chart, colour, layer, quantity, tooltip
from phasetrace.report.sections.behaviour import kind_of, largest_k
from phasetrace.report.sections.geometry_findings import shown

_MOST_KS = 40


def behaviour_charts(traces: list[Trace]) -> list[Chart]:
    drawn = []
    for trace in traces:
        name = trace.series.measure + f" of {trace.run.path.resolve().name}" * (trace.run is not traces[0].run)
        for variant, most in largest_k(trace).items():
            caption = f"The chance that one of k samples is right, from {most} a problem. Shading is the 95% interval."
            drawn.append(("pass-at-k", f"{name}: pass@k, {variant}", caption, _pass_curves(trace, variant, most)))
        if kind_of(trace) == "ablation":
            caption = (
                "Bars are 95% intervals. A random subspace has as many directions as the ranks that it stands beside."
            )
            drawn.append(("ablation", f"{name}: accuracy with directions kept or removed", caption, _ablations(trace)))
        if kind_of(trace) == "intervention":
            caption = "Bars are 95% intervals. A random control moves each state as far as the edit above it does."
            drawn.append(("intervention", f"{name}: accuracy under each edit", caption, _ablations(trace)))
    kinds = [kind for kind, *_ in drawn]
    return [
        chart(kind + f"-{kinds[: at + 1].count(kind)}" * (kinds.count(kind) > 1), title, caption, spec)
        for at, (kind, title, caption, spec) in enumerate(drawn)
    ]


def _pass_curves(trace: Trace, variant: str, most: int) -> Spec:
    points = evenly_chosen(trace.points)
    rows = [
        {
            "k": k,
            "Checkpoint": point.name,
            "pass@k": shown(row),
            **{part: row[part] for part in ("value", "low", "high")},
        }
        for point in points
        for k in sorted({round(k) for k in np.geomspace(1, most, _MOST_KS)})
        if (row := point.row(f"pass@{k}", variant))
    ]
    ticks = {"values": sorted({*(2**power for power in range(most.bit_length())), most}), "format": "d", "grid": False}
    y = quantity("value", "pass@k", zero=True)
    layers = [
        layer(
            rows if len(points) < 4 else [],
            {"type": "area", "opacity": 0.15},
            y=quantity("low", "pass@k", zero=True),
            y2={"field": "high"},
        ),
        layer(rows, {"type": "line", "strokeWidth": 2}, y=y),
        layer(rows, {"type": "circle", "size": 25, "opacity": 1}, y=y, tooltip=tooltip("Checkpoint", "k", "pass@k")),
    ]
    x = quantity("k", "k (log scale)", type="log", nice=False) | {"axis": ticks}
    shared = {"x": x, "color": by_checkpoint(points)}
    return {
        "width": WIDTH - 140,
        "height": 240,
        "encoding": shared,
        "layer": [one for one in layers if one["data"]["values"]],
    }


def _ablations(trace: Trace) -> Spec:
    points = evenly_chosen(trace.points, 4)
    rows = [
        {
            "Directions": variant,
            "Checkpoint": point.name,
            "Accuracy": shown(row),
            **{part: row[part] for part in ("value", "low", "high")},
        }
        for point in points
        for (variant, metric), row in point.rows.items()
        if metric == "accuracy"
    ]
    names = [point.name for point in points]
    shared = {
        "y": {"field": "Directions", "type": "nominal", "sort": None, "title": None},
        "yOffset": {"field": "Checkpoint", "type": "nominal", "sort": names},
        "color": colour("Checkpoint", names, labelLimit=150),
    }
    layers = [
        layer(rows, {"type": "rule", "strokeWidth": 2}, x=quantity("low", "Accuracy", zero=True), x2={"field": "high"}),
        layer(
            rows,
            {"type": "circle", "size": 50, "opacity": 1},
            x=quantity("value", "Accuracy", zero=True),
            tooltip=tooltip("Checkpoint", "Directions", "Accuracy"),
        ),
    ]
    height = len({row["Directions"] for row in rows}) * (14 + 8 * len(points))
    return {"width": WIDTH - 220, "height": height, "encoding": shared, "layer": layers}
