"""Charts of changes with their paired intervals, which two checkpoints' own intervals cannot show.

Those often overlap although the change is clear, since both checkpoints met the same easy and hard inputs.
"""

from collections.abc import Sequence
from typing import Any

from phasetrace.analysis.comparisons import Comparison
from phasetrace.analysis.geometry_changes import StageChange
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.formatting import shortened, signed_with_interval
from phasetrace.runs.records import Row

_MOST_PANELS, _MOST_ROWS = 8, 18


def paired_change_charts(changes: Sequence[tuple[str, Comparison | StageChange]]) -> list[vl.Chart]:
    """Return a chart with a panel for each title, or none if no change has an interval."""
    panels: dict[str, list[Row]] = {}
    for title, change in (pair for pair in changes if pair[1].low is not None):
        row: Row = {"value": change.after - change.before, "low": change.low, "high": change.high}
        row["Value"] = signed_with_interval(row["value"], change.low, change.high)
        row["Compared"] = f"{shortened(change.start, 30)} to {shortened(change.end, 30)}"
        panels.setdefault(title, []).append(row)
    plots = [
        change_panel(rows[:_MOST_ROWS], f"Change in {title}", vl.WIDTH - 240, 26)
        for title, rows in list(panels.items())[:_MOST_PANELS]
    ]
    caption = "Both sides are measured on the same texts or problems. An interval that crosses 0 shows no clear change."
    return [vl.Chart("paired-changes", "Changes", caption, {"vconcat": plots, "spacing": 16})] if plots else []


def change_panel(rows: Sequence[Row], title: str, width: int, row_height: int, **encoding: Any) -> vl.Spec:
    """Return a panel with a dot and a bar for each row's change, beside its name in `Compared`, and a line at 0."""
    x = vl.quantity("value", title, zero=True, padding=12) | {"axis": {"tickCount": 6}}
    y = {"field": "Compared", "type": "nominal", "sort": None, "title": None, "axis": {"labelLimit": 260}}
    encoding = {"y": y, "color": {"value": "#0b4f8a"}, **encoding}
    bars = vl.layer(rows, {"type": "rule", "strokeWidth": 2}, x=x | {"field": "low"}, x2={"field": "high"}, **encoding)
    layers = [
        vl.explained(vl.layer([{"value": 0}], {"type": "rule", "strokeDash": [4, 3]}, x=x), "No change"),
        vl.explained(bars, "Paired 95% interval"),
        vl.dots(rows, 50, ("Compared", "Value"), x=x, **encoding),
    ]
    return vl.panel(width, row_height * len({row["Compared"] for row in rows}), layers)
