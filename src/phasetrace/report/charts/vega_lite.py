"""The pieces of Vega-Lite that the charts share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Spec = dict[str, Any]

WIDTH = 700
# Okabe and Ito's colours, which stay apart for colour-blind readers.
CURVE_COLOURS = ["#0b4f8a", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]
PHASE_COLOURS = {"Warm-up": "#e8837a", "Expansion": "#6aaed6", "Compression": "#a98fd6"}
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
    """`name` is the file name that it is exported under."""

    name: str
    caption: str
    spec: Spec


def chart(name: str, title: str, caption: str, spec: Spec) -> Chart:
    return Chart(name, caption, {"title": title, "config": _CONFIG, "background": "white", "padding": 10, **spec})


def layer(rows: Sequence[dict[str, Any]], mark: Spec, **encoding: Any) -> Spec:
    return {"data": {"values": list(rows)}, "mark": mark, "encoding": encoding}


def quantity(field: str, title: str | None, **scale: Any) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "scale": scale if "type" in scale else {"zero": False, **scale},
    }


def colour(field: str, names: Sequence[str], palette: Sequence[str] = CURVE_COLOURS, **legend: Any) -> Spec:
    scale = {"domain": list(names), "range": [palette[at % len(palette)] for at in range(len(names))]}
    shown = {"title": None, "symbolOpacity": 1, **legend} if len(names) > 1 or legend.get("title") else None
    return {"field": field, "type": "nominal", "scale": scale, "legend": shown}


def tooltip(*fields: str) -> list[Spec]:
    return [{"field": field, "type": "nominal"} for field in fields]
