"""Charts of one geometry in detail: its spectra, RankMe by layer, and its convergence in the number of texts."""

import math
from collections.abc import Sequence

import numpy as np

from phasetrace import keys
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import number
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.formatting import evenly_spaced, with_interval

_RANKS_DRAWN = 120


def spectrum_charts(trace: Trace, suffix: str) -> list[vl.Chart]:
    """Return a geometry's charts. With a `suffix`, which keeps several geometries' files apart, titles name it too."""
    drawn, label = evenly_spaced(trace.points), f": {trace.label}" if suffix else ""
    which = f" {len(drawn)} of {len(trace.points)} checkpoints are drawn." if len(drawn) < len(trace.points) else ""
    caption = f"Dashed lines are the power laws whose exponent is alpha, over the ranks fitted.{which}"
    charts = [vl.Chart(f"spectra{suffix}", f"Covariance spectra{label}", caption, _spectra(drawn))]
    if body := _layer_heat_map(trace):
        charts.append(vl.Chart(f"layers{suffix}", f"RankMe by layer{label}", "Layer 0 is the embeddings.", body))
    if body := _convergence(drawn):
        caption = f"Where a curve has not levelled off, its value depends on the probe's size.{which}"
        charts.append(vl.Chart(f"convergence{suffix}", f"Convergence in the number of texts{label}", caption, body))
    return charts


def _spectra(points: Sequence[Point]) -> vl.Spec:
    curves, fits = [], []
    for point in points:
        eigenvalues = point.arrays[f"{point.headline}/eigenvalues"]
        total = eigenvalues.sum()
        # A layer norm leaves one direction with no variance, which would stretch the axis over ten empty decades.
        size = int((eigenvalues > 1e-10 * eigenvalues[0]).sum())
        for rank in np.unique(np.geomspace(1, size, _RANKS_DRAWN).round().astype(int)).tolist():
            share = float(f"{eigenvalues[rank - 1] / total:.4g}")
            curves.append({"Checkpoint": point.name, "Rank": rank, "Share": share})
        fit = point.headline_details["fit"]
        for rank in point.alpha_window or ():
            share = float(math.exp(fit["intercept"]) * rank ** -fit["alpha"] / total)
            summary = f"alpha {number(fit['alpha'])}, R² {fit['r2']:.3f}"
            fits.append({"Checkpoint": point.name, "Rank": rank, "Share": share, "Fit": summary})
    x = vl.quantity("Rank", "Rank", type="log", nice=False) | {"axis": {"grid": False}}
    y = vl.quantity("Share", "Share of the variance", type="log", nice=False)
    y["axis"] = {"format": "~e", "values": [10.0**-power for power in range(12)]}
    layers = [
        vl.line(curves),
        vl.layer(
            fits, {"type": "line", "strokeDash": [5, 3], "strokeWidth": 1.5}, tooltip=vl.tooltip("Checkpoint", "Fit")
        ),
        vl.dots(curves, 50, ("Checkpoint", "Rank", "Share"), visible=False),
    ]
    return vl.panel(vl.WIDTH - 130, 300, layers, x=x, y=y, color=vl.checkpoint_colour(points))


def _layer_heat_map(trace: Trace) -> vl.Spec | None:
    points = trace.points
    depths = {variant: keys.parse_layer(variant) for point in points for variant in point.layers}
    if len(depths) < 2:
        return None
    names = {variant: variant if depth is None else str(depth) for variant, depth in depths.items()}
    by_step = len(trace.stages) == 1 and trace.stages[0].has_axis("step")
    rows = []
    for point in points:
        labels = {"Checkpoint": point.name, "x": f"{point.checkpoint.step:,}" if by_step else point.name}
        for variant in point.layers:
            alpha = with_interval(point.row("alpha", variant))
            rows.append(vl.datum(point.rows[variant, "rankme"], Layer=names[variant], Alpha=alpha, **labels))
    axis = {"labelAngle": -90 if len(points) > 8 else 0, "labelOverlap": "greedy", "labelLimit": 170}
    x = {"field": "x", "type": "ordinal", "sort": None, "title": "Training step" if by_step else None, "axis": axis}
    deepest_first = sorted(names.values(), key=lambda name: -int(name) if name.isdigit() else -math.inf)
    y = {"field": "Layer", "type": "ordinal", "sort": deepest_first}
    cells = vl.layer(rows, {"type": "rect"}, tooltip=vl.tooltip("Checkpoint", "Layer", "Value", "Alpha"))
    height, colours = min(420, max(90, 22 * len(names))), vl.quantity("value", "RankMe", scheme="viridis")
    return vl.panel(vl.WIDTH - 80, height, [cells], x=x, y=y, color=colours)


def _convergence(points: Sequence[Point]) -> vl.Spec | None:
    panels, colours = [], vl.checkpoint_colour(points)
    for metric, title in (("rankme", "RankMe"), ("alpha", "Alpha-ReQ")):
        rows = [
            vl.datum(row, Checkpoint=point.name, Texts=row["n"])
            for point in points
            for row in filter(None, [point.row(metric), *point.rows_by_text_count(metric).values()])
        ]
        if len(counts := sorted({row["Texts"] for row in rows})) > 1:
            x = vl.quantity("Texts", "Texts", type="log", nice=False) | {"axis": {"values": counts, "grid": False}}
            layers = [vl.line(rows), vl.dots(rows, 30, ("Checkpoint", "Texts", "Value"))]
            panels.append(
                vl.panel((vl.WIDTH - 200) // 2, 220, layers, x=x, y=vl.quantity("value", title), color=colours)
            )
    return {"hconcat": panels} if panels else None
