"""The chart of imported curves that are on no checkpoints' axis: a panel for each metric, a line for each training."""

from collections.abc import Sequence

import numpy as np

from phasetrace.analysis.imported_scores import ImportedCurve
from phasetrace.analysis.rollouts.run_warnings import in_order_of_interest
from phasetrace.console import amount, join_and
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.count_axes import counts_axis, is_log_spaced
from phasetrace.report.labels import imported_label
from phasetrace.runs.records import Row

_MAIN_PANELS, _MOST_PANELS, _MOST_POINTS = 4, 24, 200
_DASHES = ([1, 0], [5, 3], [1, 2], [8, 2, 1, 2])


def imported_charts(curves: Sequence[ImportedCurve]) -> tuple[list[vl.Chart], list[str]]:
    """Return the charts, if there are curves, and a warning that names the metrics for which they have no room.

    A chart of many panels has one before it with only the first few, which are those that sum a training up.
    """
    panels: dict[tuple[str, str], list[ImportedCurve]] = {}
    for curve in in_order_of_interest(curves):
        panels.setdefault((imported_label(curve), curve.axis), []).append(curve)
    names = list(dict.fromkeys(curve.name for curve in curves))
    colours = vl.colour("Curve", names, orient="top", columns=2, symbolType="stroke", symbolStrokeWidth=3)
    # The colours repeat after eight lines.
    patterns = [_DASHES[index // 8 % len(_DASHES)] for index in range(len(names))]
    cells, dashes = [], colours | {"scale": {"domain": names, "range": patterns}}
    for (title, axis), members in list(panels.items())[:_MOST_PANELS]:
        rows, y = [row for curve in members for row in _points(curve)], vl.quantity("value", None)
        positions = [row["x"] for row in rows]
        layers = [
            vl.band(rows, y, color=colours),
            vl.line(rows, 1.5, color=colours, strokeDash=dashes),
            vl.dots(rows, 18, ("Curve", "At", "Value"), visible=len(rows) < 30 * len(members), color=colours),
        ]
        x = counts_axis(positions, "Steps" if axis == "step" else "Tokens", is_log_spaced(positions))
        cells.append({"title": vl.heading(title), **vl.panel(320, 130, layers, x=x, y=y)})
    caption = f"As other tools logged them, averaged to at most {_MOST_POINTS} points."
    grids = {"imported-overview": cells[:_MAIN_PANELS] if len(cells) > _MAIN_PANELS + 2 else [], "imported": cells}
    charts = [
        vl.Chart(name, "Imported curves", caption, {"concat": grid, "columns": 2, "spacing": 16})
        for name, grid in grids.items()
        if grid
    ]
    rest = [title for title, _ in list(panels)[_MOST_PANELS:]]
    warnings = [f"{join_and(rest)}: imported but not drawn, past the limit of {_MOST_PANELS} panels."] if rest else []
    return charts, warnings


def _points(curve: ImportedCurve) -> list[Row]:
    rows = sorted((row for row in curve.rows if row[curve.axis] is not None), key=lambda row: row[curve.axis])
    points = []
    for group in np.array_split(np.arange(len(rows)), min(len(rows), _MOST_POINTS)):
        x, value = (float(np.mean([rows[index][name] for index in group])) for name in (curve.axis, "value"))
        row = rows[group[0]] if len(group) == 1 else {"value": value, "low": None, "high": None}
        points.append(vl.datum(row, x=x, Curve=curve.name, At=f"{curve.axis} {amount(round(x))}"))
    return points
