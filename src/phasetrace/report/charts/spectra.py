"""Charts of one geometry in detail: its spectra, RankMe by layer, and its convergence in the number of texts."""

import math
from collections.abc import Sequence

import numpy as np

from phasetrace import keys
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import number
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.heat_maps import checkpoint_columns, heat_map
from phasetrace.report.formatting import evenly_spaced, with_interval
from phasetrace.report.labels import layer_label

_RANKS_DRAWN = 120


def spectrum_charts(trace: Trace, suffix: str) -> list[vl.Chart]:
    """Return a geometry's charts. With a `suffix`, which keeps several geometries' files apart, titles name it too."""
    # The lowest and the highest RankMe are where the phases turn, which even spacing would miss in a long series.
    turns = [pick(trace.points, key=lambda point: point.rankme) for pick in (min, max)]
    chosen = {*evenly_spaced(trace.points, 8 if len(trace.points) <= 8 else 6), *turns}
    drawn, label = [point for point in trace.points if point in chosen], f": {trace.label}" if suffix else ""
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
    is_narrow = min(row["Share"] for row in curves) > 1e-3
    ticks = [factor * 10.0**-power for power in range(12) for factor in ((3, 1) if is_narrow else (1,))]
    y["axis"] = {"format": "~g" if is_narrow else "~e", "values": ticks}
    dashed = {"type": "line", "strokeDash": [5, 3], "strokeWidth": 1.5}
    layers = [
        vl.line(curves),
        vl.explained(vl.layer(fits, dashed, tooltip=vl.tooltip("Checkpoint", "Fit")), "The power law that gives alpha"),
        vl.dots(curves, 50, ("Checkpoint", "Rank", "Share"), visible=False),
    ]
    return vl.panel(vl.WIDTH - 130, 300, layers, x=x, y=y, color=vl.checkpoint_colour(points))


def _layer_heat_map(trace: Trace) -> vl.Spec | None:
    points = trace.points
    depths = {variant: keys.parse_layer(variant) for point in points for variant in point.layers}
    if len(depths) < 2:
        return None
    names = {variant: layer_label(variant) for variant in depths}
    width, rows = vl.WIDTH - 130, []
    columns, x = checkpoint_columns(trace, width)
    for point in points:
        for variant in point.layers:
            labels = {
                "Checkpoint": point.name,
                "Layer": names[variant],
                "Alpha": with_interval(point.row("alpha", variant)),
            }
            rows.append(vl.datum(point.rows[variant, "rankme"], **labels, **columns[point]))
    in_order = sorted(depths, key=lambda variant: (depths[variant] is None, depths[variant], variant == keys.LAST))
    cells = heat_map(
        rows, x, [names[variant] for variant in in_order], ("Checkpoint", "Layer", "Value", "Alpha"), "Layer"
    )
    height, colours = (
        max(90, len(names) * (22 if len(names) < 20 else 13)),
        vl.quantity("value", "RankMe", scheme="viridis"),
    )
    return vl.panel(width, height, [cells], color=colours)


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
