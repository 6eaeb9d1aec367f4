"""Draws a `Figure`, which describes a chart as panels of plain lines. Reproductions and forecasts use it."""

import math
from collections.abc import Sequence

from phasetrace.console import number
from phasetrace.report.charts import vega_lite as vl
from phasetrace.runs.claims import Figure, Panel
from phasetrace.runs.records import Row


def figure_chart(name: str, figure: Figure, shading: str = vl.INTERVAL) -> vl.Chart:
    """Return a figure as a chart, with two panels to a row. `shading` says what the bands around its lines are."""
    columns = min(2, len(figure.panels))
    names = list(dict.fromkeys(line.name for panel in figure.panels for line in panel.lines))
    solid = {line.name for panel in figure.panels for line in panel.lines if not line.guide}
    colours = vl.colour("Curve", names, orient="top", columns=3, labelLimit=240, symbolType="stroke", symbolSize=400)
    dashes = colours | {"scale": {"domain": names, "range": [[1, 0] if name in solid else [5, 4] for name in names]}}
    width = vl.WIDTH // columns - 40 * (columns - 1)
    panels = [_panel(panel, width, colours, dashes, shading) for panel in figure.panels]
    return vl.Chart(name, figure.title, figure.caption, {"concat": panels, "columns": columns, "spacing": 24})


def _panel(panel: Panel, width: int, colours: vl.Spec, dashes: vl.Spec, shading: str) -> vl.Spec:
    rows: list[Row] = []
    for line_index, line in enumerate(panel.lines):
        for order, (x, y) in enumerate(zip(line.x, line.y, strict=True)):
            interval = {"low": line.low[order] if line.low else None, "high": line.high[order] if line.high else None}
            labels = {"Curve": line.name, "Value": f"{number(y)} at {number(x)}"}
            rows.append({"x": x, "y": y, "line": line_index, "order": order, **interval, **labels})
    x_axis, y_axis = _axis("x", panel.x, panel.log_x, rows), _axis("y", panel.y, panel.log_y, rows)
    guides, solid = ([row for row in rows if panel.lines[row["line"]].guide == wanted] for wanted in (True, False))
    dotted = [row for row in rows if (line := panel.lines[row["line"]]).dots or len(line.x) == 1]
    in_order = {"field": "order", "type": "quantitative"}
    layers = [
        vl.band(rows, y_axis, shading),
        vl.layer(guides, {"type": "line", "strokeWidth": 1.5, "strokeDash": [5, 4]}, y=y_axis, order=in_order),
        vl.line(solid, y=y_axis, order=in_order, strokeDash=dashes, tooltip=vl.tooltip("Curve")),
        vl.dots(dotted, 40, ("Curve", "Value"), y=y_axis),
    ]
    return vl.panel(width, 210, layers, x=x_axis, color=colours, detail={"field": "line"})


def _axis(field: str, title: str, log: bool, rows: Sequence[Row]) -> vl.Spec:
    values = [row[field] for row in rows]
    positive = [value for value in values if value > 0]
    if not (log and positive):
        # An axis of no extent would label its one value in whole numbers.
        extent = {"domain": [min(0, values[0]), max(1, values[0])]} if len(set(values)) == 1 else {}
        return vl.quantity(field, title, nice=field == "y", **extent) | {"axis": {"tickCount": 6}}
    powers = range(math.floor(math.log10(min(positive))), math.ceil(math.log10(max(positive))) + 1)
    ticks = [step * 10.0**power for power in powers for step in ((1, 2, 5) if len(powers) < 4 else (1,))]
    scale: vl.Spec = {"type": "log"}
    if len(positive) < len(values):
        # Step 0 stays in view.
        scale, ticks = {"type": "symlog", "constant": min(positive) / 2}, [0, *ticks]
    # A format for the whole axis would take its prefix from the largest tick, and write 1,000 as 0M.
    labels = "datum.value < 1000 ? format(datum.value, '~g') : replace(format(datum.value, '~s'), 'G', 'B')"
    return vl.quantity(field, title, nice=False, **scale) | {"axis": {"values": ticks, "labelExpr": labels}}
