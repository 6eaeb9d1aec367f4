"""The pieces of Vega-Lite that the charts share: layers, axes, colours and tooltips."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.analysis.traces import Point
from phasetrace.report.formatting import with_interval
from phasetrace.runs.records import Row

Spec = dict[str, Any]

WIDTH = 700
INTERVAL, SEED_RANGE = "95% interval", "Range over seeds"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
CURVE_COLOURS = ["#0b4f8a", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]
# Viridis without its palest end: darker is earlier.
_CHECKPOINT_COLOURS = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#9bc53d", "#e0b400"]
_LONGEST_TITLE = 95
# The outlines of the legend's symbols, as SVG paths.
_UPRIGHT, _UPRIGHT_DASHED, _LEVEL = "M0,-1V1", "M0,-1.2V-.5M0,-.2V.4M0,.7V1.2", "M-1.3,0H1.3"
_LEVEL_DASHED = "M-1.4,0H-.7M-.35,0H.35M.7,0H1.4"
_CONFIG = {
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#e9e9e9"},
    "axisY": {"minExtent": 42},
    "legend": {"labelFontSize": 11, "titleFontSize": 11, "labelLimit": 320},
    "title": {"anchor": "start", "fontSize": 14},
}


@dataclass(frozen=True)
class Chart:
    """A chart with its title and caption. `name` is the name of the file that it is exported to."""

    name: str
    title: str
    caption: str
    body: Spec

    @property
    def spec(self) -> Spec:
        """The whole Vega-Lite specification, with a legend of the marks that `explained` has given a meaning."""
        body = self.body
        if marks := dict(_explained_marks(body)):
            apart = dict.fromkeys(("color", "fill", "stroke", "shape", "strokeDash"), "independent")
            body = {"vconcat": [body, _legend_of(marks)], "spacing": 0, "resolve": {"scale": apart}}
        title = textwrap.wrap(self.title, _LONGEST_TITLE)
        return {"title": title, "config": _CONFIG, "background": "white", "padding": 10, **body}


def explained(spec: Spec, meaning: str) -> Spec:
    """Return a layer whose mark gets an entry in the chart's legend. A curve's colour has one without this."""
    return spec | {"description": meaning}


def axis_title(title: str, height: int) -> list[str]:
    """Return the title of a y axis in lines that are no longer than its panel is high."""
    return textwrap.wrap(title, height // 6)


def heading(title: str) -> Spec:
    """Return the title of one panel in a grid."""
    return {"text": textwrap.wrap(title, 48), "fontSize": 12, "fontWeight": "normal", "offset": 6, "frame": "group"}


def datum(row: Row, **fields: Any) -> Row:
    """Return a point to draw: a row's `value`, `low` and `high`, those as the text `Value`, and any other fields."""
    return {"value": row["value"], "low": row["low"], "high": row["high"], "Value": with_interval(row), **fields}


def layer(rows: Sequence[Row], mark: Spec, **encoding: Any) -> Spec:
    """Return a layer that draws some rows with one kind of mark."""
    return {"data": {"values": list(rows)}, "mark": mark, "encoding": encoding}


def line(rows: Sequence[Row], width: float = 2, **encoding: Any) -> Spec:
    """Return a layer that joins some rows with lines."""
    return layer(rows, {"type": "line", "strokeWidth": width}, **encoding)


def dots(rows: Sequence[Row], size: int, tips: Sequence[str], *, visible: bool = True, **encoding: Any) -> Spec:
    """Return a layer of dots that show the fields `tips` under the pointer, which invisible ones do too."""
    mark = {"type": "circle", "size": size, "opacity": 1 if visible else 0.01}
    return layer(rows, mark, tooltip=tooltip(*tips), **encoding)


def band(rows: Sequence[Row], y: Spec, meaning: str = INTERVAL, **encoding: Any) -> Spec:
    """Return a layer that shades from `low` to `high` on the axis `y`, for the rows that have an interval."""
    bounded = [row for row in rows if row["low"] is not None]
    shading = {"y": y | {"field": "low"}, "y2": {"field": "high"}}
    return explained(layer(bounded, {"type": "area", "opacity": 0.18}, **shading, **encoding), meaning)


def panel(width: int, height: Any, layers: Sequence[Spec], **encoding: Any) -> Spec:
    """Return a plot of the layers that have rows, which share `encoding`. Vega warns about an empty layer."""
    filled = [layer for layer in layers if layer["data"]["values"]]
    return {"width": width, "height": height, "encoding": encoding, "layer": filled or layers[-1:]}


def quantity(field: str, title: str | list[str] | None, **scale: Any) -> Spec:
    """Return the encoding of a numeric field. Its scale need not include 0, unless `scale` says so."""
    scale = scale if "type" in scale else {"zero": False, **scale}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale}


def colour(field: str, names: Sequence[str], palette: Sequence[str] = CURVE_COLOURS, **legend: Any) -> Spec:
    """Return an encoding that gives each name a colour. It has a legend if there are several, or given a title."""
    scale = {"domain": list(names), "range": [palette[index % len(palette)] for index in range(len(names))]}
    shown = {"title": None, "symbolOpacity": 1, **legend} if len(names) > 1 or legend.get("title") else None
    return {"field": field, "type": "nominal", "scale": scale, "legend": shown}


def checkpoint_colour(points: Sequence[Point]) -> Spec:
    """Return an encoding that colours the field `Checkpoint` from dark to light, in the order of training."""
    palest = len(_CHECKPOINT_COLOURS) - (3 if len(points) < 4 else 1)
    palette = [_CHECKPOINT_COLOURS[round(index)] for index in np.linspace(0, palest, len(points))]
    return colour("Checkpoint", [point.name for point in points], palette, title="Checkpoint", labelLimit=150)


def tooltip(*fields: str) -> list[Spec]:
    """Return a tooltip that shows these fields as text."""
    return [{"field": field, "type": "nominal"} for field in fields]


def _explained_marks(spec: Spec) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Yield the meaning of each explained layer that draws anything, with its symbol's shape, stroke and fill."""
    for name in ("layer", "concat", "vconcat", "hconcat"):
        for part in spec.get(name, ()):
            yield from _explained_marks(part)
    if "description" in spec and spec["data"]["values"]:
        mark, is_dashed = spec["mark"], "strokeDash" in spec["mark"]
        shapes = {
            "area": "square",
            "rule": _LEVEL if "x2" in spec["encoding"] else _UPRIGHT_DASHED if is_dashed else _UPRIGHT,
            "line": _LEVEL_DASHED if is_dashed else _LEVEL,
        }
        shape = shapes.get(mark["type"], mark.get("shape", "circle"))
        stroke, fill = (
            ("transparent", "#c9d3dc") if shape == "square" else (mark.get("color", "#555555"), "transparent")
        )
        yield spec["description"], (shape, stroke, fill)


def _legend_of(marks: dict[str, tuple[str, str, str]]) -> Spec:
    """Return an empty panel with a legend, since Vega-Lite has legends only for encodings."""
    legend = {"title": None, "orient": "bottom", "offset": 4, "columns": 3, "symbolSize": 120, "symbolOpacity": 1}
    encoding = {
        channel: {"field": "mark", "scale": {"domain": list(marks), "range": list(values)}, "legend": legend}
        for channel, values in zip(("shape", "stroke", "fill"), zip(*marks.values(), strict=True), strict=True)
    }
    # The filter leaves no row to draw.
    unseen = layer([{"mark": ""}], {"type": "point"}, **encoding) | {"transform": [{"filter": "false"}]}
    return {"width": 1, "height": 1, **unseen}
