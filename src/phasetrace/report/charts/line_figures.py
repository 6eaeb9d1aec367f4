"""A figure of plain lines as a chart."""

import math
from collections.abc import Sequence

from phasetrace.console import number
from phasetrace.report.charts.vega_lite import WIDTH, Chart, Spec, chart, colour, layer, quantity, tooltip
from phasetrace.runs.claims import Figure, Panel


def figure_chart(name: str, figure: Figure) -> Chart:
    return chart(name, figure.title, figure.caption, _figure(figure))


def _figure(figure: Figure) -> Spec:
    columns = min(2, len(figure.panels))
    names = list(dict.fromkeys(line.name for panel in figure.panels for line in panel.lines))
    panels = [_panel(panel, names, WIDTH // columns - 40 * (columns - 1)) for panel in figure.panels]
    return {"concat": panels, "columns": columns, "spacing": 24}


def _panel(panel: Panel, names: Sequence[str], width: int) -> Spec:
    rows: list[Spec] = [
        {
            "x": x,
            "y": y,
            "low": line.low[place] if line.low else None,
            "high": line.high[place] if line.high else None,
            "line": at,
            "place": place,
            "Curve": line.name,
            "Value": f"{number(y)} at {number(x)}",
        }
        for at, line in enumerate(panel.lines)
        for place, (x, y) in enumerate(zip(line.x, line.y, strict=True))
    ]
    x, y = _axis("x", panel.x, panel.log_x, rows), _axis("y", panel.y, panel.log_y, rows)
    common = {
        "x": x,
        "color": colour("Curve", names, orient="top", columns=3, labelLimit=240),
        "detail": {"field": "line"},
    }
    path = {**common, "y": y, "order": {"field": "place", "type": "quantitative"}}
    guides, solid = ([row for row in rows if panel.lines[row["line"]].guide == kind] for kind in (True, False))
    banded = [row for row in rows if row["low"] is not None]
    dotted = [row for row in rows if (line := panel.lines[row["line"]]).dots or len(line.x) == 1]
    layers = [
        layer(banded, {"type": "area", "opacity": 0.15}, **common, y=y | {"field": "low"}, y2={"field": "high"}),
        layer(guides, {"type": "line", "strokeWidth": 1.5, "strokeDash": [5, 4]}, **path),
        layer(solid, {"type": "line", "strokeWidth": 2}, **path, tooltip=tooltip("Curve")),
        layer(dotted, {"type": "circle", "size": 40, "opacity": 1}, **common, y=y, tooltip=tooltip("Curve", "Value")),
    ]
    return {"width": width, "height": 210, "layer": [one for one in layers if one["data"]["values"]] or layers[2:3]}


def _axis(field: str, title: str, log: bool, rows: Sequence[Spec]) -> Spec:
    values = [row[field] for row in rows]
    positive = [value for value in values if value > 0]
    if not (log and positive):
        # An axis of no extent would label its one value in whole numbers.
        room = {"domain": [min(0, values[0]), max(1, values[0])]} if len(set(values)) == 1 else {}
        return quantity(field, title, nice=field == "y", **room) | {"axis": {"tickCount": 6}}
    powers = range(math.floor(math.log10(min(positive))), math.ceil(math.log10(max(positive))) + 1)
    ticks = [step * 10.0**power for power in powers for step in ((1, 2, 5) if len(powers) < 4 else (1,))]
    # Step 0 stays in view.
    scale = {"type": "log"} if len(positive) == len(values) else {"type": "symlog", "constant": min(positive) / 2}
    # A format for the whole axis would take its prefix from the largest tick, and write 1,000 as 0M.
    labels = "datum.value < 1000 ? format(datum.value, '~g') : replace(format(datum.value, '~s'), 'G', 'B')"
    axis = {"values": [0] * (scale["type"] != "log") + ticks, "labelExpr": labels}
    return quantity(field, title, nice=False, **scale) | {"axis": axis}
