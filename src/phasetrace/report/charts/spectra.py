"""Charts of one trace from close up: its spectra, its layers, and its convergence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import number
from phasetrace.report.charts.vega_lite import WIDTH, Chart, Spec, chart, colour, layer, quantity, tooltip
from phasetrace.report.sections.geometry_findings import with_interval

_MOST_CURVES = 8
_RANKS_DRAWN = 120
# Viridis without its palest end: darker is earlier.
_OVER_TIME = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#9bc53d", "#e0b400"]


def detail_charts(trace: Trace, suffix: str, named: bool) -> list[Chart]:
    """`suffix` keeps the file names of several traces apart, and `named` their titles."""
    shown = evenly_chosen(trace.points)
    which = f" {len(shown)} of {len(trace.points)} checkpoints are drawn." * (len(shown) < len(trace.points))
    drawn = [
        (
            "spectra",
            "Covariance spectra",
            f"Dashed lines are the power laws whose exponent is alpha, over the ranks fitted.{which}",
            _spectra(shown),
        ),
        ("layers", "RankMe by layer", "Layer 0 is the embeddings.", _layers(trace.points)),
        (
            "convergence",
            "Convergence in the number of texts",
            f"Where a curve has not levelled off, its value depends on the probe's size.{which}",
            _convergence(shown),
        ),
    ]
    of = f": {trace.label}" * named
    return [chart(name + suffix, title + of, caption, spec) for name, title, caption, spec in drawn if spec]


def evenly_chosen(points: Sequence[Point], most: int = _MOST_CURVES) -> list[Point]:
    return [points[at] for at in sorted({round(at) for at in np.linspace(0, len(points) - 1, most)})]


def by_checkpoint(points: Sequence[Point]) -> Spec:
    palette = [_OVER_TIME[round(at)] for at in np.linspace(0, len(_OVER_TIME) - 1 - 2 * (len(points) < 4), len(points))]
    return colour("Checkpoint", [point.name for point in points], palette, title="Checkpoint", labelLimit=150)


def _spectra(points: Sequence[Point]) -> Spec:
    curves: list[dict[str, Any]] = []
    fits = []
    for point in points:
        eigenvalues = point.array("eigenvalues")
        total = eigenvalues.sum()
        # A layer norm leaves one direction with no variance, which would stretch the axis over ten empty decades.
        size = int((eigenvalues > 1e-10 * eigenvalues[0]).sum())
        for rank in np.unique(np.geomspace(1, size, _RANKS_DRAWN).round().astype(int)).tolist():
            share = float(f"{eigenvalues[rank - 1] / total:.4g}")
            curves.append({"Checkpoint": point.name, "Rank": rank, "Share": share})
        if fit := point.about()["fit"]:
            for rank in fit["window"]:
                share = math.exp(fit["intercept"]) * rank ** -fit["alpha"] / total
                about = f"alpha {number(fit['alpha'])}, R² {fit['r2']:.3f}"
                fits.append({"Checkpoint": point.name, "Rank": rank, "Share": float(share), "Fit": about})
    y = quantity("Share", "Share of the variance", type="log", nice=False)
    encoding = {
        "x": {**quantity("Rank", "Rank", type="log", nice=False), "axis": {"grid": False}},
        "y": {**y, "axis": {"format": "~e", "values": [10.0**-power for power in range(12)]}},
    }
    coloured = by_checkpoint(points)
    dashed = {"type": "line", "strokeDash": [5, 3], "strokeWidth": 1.5}
    layers = [
        layer(curves, {"type": "line", "strokeWidth": 2}, color=coloured),
        layer(fits, dashed, color=coloured, tooltip=tooltip("Checkpoint", "Fit")),
        layer(curves, {"type": "circle", "opacity": 0.01, "size": 50}, tooltip=tooltip("Checkpoint", "Rank", "Share")),
    ]
    return {"width": WIDTH - 130, "height": 300, "encoding": encoding, "layer": layers}


def _layers(points: Sequence[Point]) -> Spec | None:
    rows = [
        {
            "Checkpoint": point.name,
            "Layer": variant.removeprefix("layer-"),
            "value": point.value("rankme", variant),
            "RankMe": with_interval(point, "rankme", variant),
            "Alpha": with_interval(point, "alpha", variant),
        }
        for point in points
        for variant, about in point.details["variants"].items()
        if about["varies"] == "layer"
    ]
    names = sorted({str(row["Layer"]) for row in rows}, key=lambda name: -int(name) if name.isdigit() else -math.inf)
    if len(names) < 2:
        return None
    steps = [point.checkpoint.step for point in points]
    by_step = None not in steps and len(set(steps)) == len(steps) and len({p.checkpoint.stage for p in points}) == 1
    ticks = {point.name: f"{point.checkpoint.step:,}" if by_step else point.name for point in points}
    rows = [{**row, "x": ticks[str(row["Checkpoint"])]} for row in rows]
    labels = {"labelAngle": -90 if len(points) > 8 else 0, "labelOverlap": "greedy", "labelLimit": 170}
    cells = layer(
        rows,
        {"type": "rect"},
        x={
            "field": "x",
            "type": "ordinal",
            "sort": None,
            "title": "Training step" if by_step else None,
            "axis": labels,
        },
        y={"field": "Layer", "type": "ordinal", "sort": names},
        color=quantity("value", "RankMe", scheme="viridis"),
        tooltip=tooltip("Checkpoint", "Layer", "RankMe", "Alpha"),
    )
    return {"width": WIDTH - 80, "height": min(420, max(90, 22 * len(names))), **cells}


def _convergence(points: Sequence[Point]) -> Spec | None:
    panels = []
    for name, title in (("rankme", "RankMe"), ("alpha", "Alpha-ReQ")):
        rows = [
            {"Checkpoint": point.name, "Texts": row["n"], "value": row["value"], title: number(row["value"])}
            for point in points
            for (variant, metric), row in point.rows.items()
            if variant == point.headline and metric.partition("@")[0] == name
        ]
        counts = sorted({row["Texts"] for row in rows})
        if len(counts) > 1:
            lines = layer(
                rows,
                {"type": "line", "point": True},
                x={**quantity("Texts", "Texts", type="log", nice=False), "axis": {"values": counts, "grid": False}},
                y=quantity("value", title),
                color=by_checkpoint(points),
                tooltip=tooltip("Checkpoint", "Texts", title),
            )
            panels.append({"width": (WIDTH - 200) // 2, "height": 220, **lines})
    return {"hconcat": panels} if panels else None
