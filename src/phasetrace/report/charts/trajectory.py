"""Charts over training: RankMe, alpha and scores under the phase bands."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from phasetrace.analysis.common_text_count import row_at, shared_count
from phasetrace.analysis.losses import is_loss, told_apart
from phasetrace.analysis.traces import Stage, Trace
from phasetrace.console import amount, capitalised, listed, number
from phasetrace.report.charts.axis import Axis
from phasetrace.report.charts.vega_lite import (
    PHASE_COLOURS,
    WIDTH,
    Chart,
    Spec,
    chart,
    colour,
    layer,
    quantity,
    tooltip,
)
from phasetrace.report.sections.alignment import NOT_COPYING
from phasetrace.report.sections.behaviour import Curve, leading_curves
from phasetrace.report.sections.geometry_findings import PHASE_TITLES, boundary, shown, with_interval
from phasetrace.runs.records import Row, digest
from phasetrace.stats.curves.phases import Phase

MOST_SCORES = 12
_MOST_SCORE_POINTS = 300
_PHASE_EDGES = {"x": "start"} | {name: name for name in ("end", "start_low", "start_high", "end_low", "end_high")}

Rows = list[dict[str, Any]]


class Trajectories:
    def __init__(
        self, traces: Sequence[Trace], phases: dict[Stage, list[Phase]], behaviour: Sequence[Trace] = ()
    ) -> None:
        """With no geometry in `traces`, the chart is of behaviour alone."""
        self._geometry, self._behaviour = traces, behaviour
        longest = {trace.run: trace for trace in sorted(behaviour, key=lambda trace: len(trace.points))}
        traces = traces or [replace(trace, label=run.path.resolve().name) for run, trace in longest.items()]
        self._traces, self._phases = traces, phases
        self._axis = Axis(traces, behaviour)
        self.names = {stage: _curve_name(trace, stage, len(traces)) for trace in traces for stage in trace.stages}
        # Overlaid runs on an axis of mere order are told apart by run; otherwise each stage has its colour.
        by_run = self._axis.kind == "order" and (len(traces) > 1 or all(len(s.points) == 1 for s in traces[0].stages))
        self._coloured = {s: trace.label if by_run else self.names[s] for trace in traces for s in trace.stages}
        for trace in behaviour:
            # In the colour of the same run's geometry, where it has any.
            geometry = next((one for one in traces if one.run is trace.run), trace)
            known = {stage.name: self._coloured.get(stage) for stage in geometry.stages}
            for stage in trace.stages:
                self._coloured[stage] = known.get(stage.name) or (geometry.label if by_run else stage.name)
        self._colour = colour("Curve", list(dict.fromkeys(self._coloured.values())), orient="top", columns=3)
        scores = [pair for trace in {one.run.path: one for one in reversed(traces)}.values() for pair in trace.scores]
        renamed = told_apart([(self.names[stage] if stage else "", row) for stage, row in scores])
        self._imported = [(stage, row) for (stage, _), row in zip(scores, renamed, strict=True)]
        self._losses = list(dict.fromkeys(row["metric"] for row in renamed if is_loss(row)))
        self.scores, self.count = self._score_rows(), shared_count(self._geometry)

    def charts(self) -> list[Chart]:
        count = f", {self.count:,} texts" if self.count else ""
        panels = [self._metric_panel("rankme", f"RankMe{count}"), self._metric_panel("alpha", f"Alpha-ReQ{count}")]
        panels += self._behaviour_panels()
        losses = [row for name in self._losses for row in self.scores.get(name, [])]
        panels += [self._score_panel(losses, "Loss")] if losses else []
        caption = "Shading or bars around a curve are 95% intervals over the choice of texts or problems."
        if self.count:
            caption += f" The probes differ in size, so all are drawn at their first {self.count:,} texts."
        if bands := self._band_rows():
            caption += " Coloured bands are phases"
            caption += (
                "."
                if len({row["Curve"] for row in bands}) == sum(map(bool, self._phases.values()))
                else f" of {bands[0]['Curve']}."
            )
            caption += " A boundary between dashed lines is uncertain." * bool(_uncertain(bands))
        if any(stage.stale for trace in self._traces for stage in trace.stages):
            caption += " A red cross marks a stale copy of another checkpoint, which is no part of the curve."
        caption += f" {NOT_COPYING}" * any(curve.metric == "mem" for curve in self._curves())
        subject = " and ".join(["geometry"] * bool(self._geometry) + ["behaviour"] * bool(self._curves()))
        title, panels = capitalised(f"{subject} over training"), [panel for panel in panels if panel]
        charts = [chart("trajectory", title, caption, self._stacked(panels))] if panels else []
        if sum(map(bool, self._phases.values())) > 1:
            caption = "Black bars span the checkpoints at which a boundary could lie."
            charts.append(chart("phases", "Phases of each curve", caption, self._timeline()))
        if others := [name for name in self.scores if name not in self._losses][:MOST_SCORES]:
            stacked = self._stacked([self._score_panel(self.scores[name], name) for name in others])
            charts.append(chart("scores", "Other scores", "Imported scores, on the same axis.", stacked))
        return charts

    def cautions(self) -> list[str]:
        stored = dict.fromkeys(row["metric"] for _, row in self._imported)
        unplaced = [name for name in stored if name not in self.scores]
        surplus = [name for name in self.scores if name not in self._losses][MOST_SCORES:]
        return [
            f"{listed(names)}: imported but not drawn, {reason}."
            for names, reason in (
                (unplaced, "since no row has a stage, step or token count within those of the checkpoints"),
                (surplus, f"past the limit of {MOST_SCORES} scores"),
            )
            if names
        ]

    def _stacked(self, panels: list[list[Spec]]) -> Spec:
        rows = []
        for at, layers in enumerate(panels):
            x = self._axis.encoding(titled=at == len(panels) - 1)
            both = [one for one in [*self._band_layers(labelled=at == 0), *layers] if one["data"]["values"]]
            rows.append({"width": WIDTH, "height": 230 if at == 0 else 140, "encoding": {"x": x}, "layer": both})
        return {"vconcat": rows, "spacing": 12}

    def _metric_panel(self, metric: str, title: str) -> list[Spec]:
        rows = [
            {
                "x": self._axis.of(point),
                **{name: row[name] for name in ("value", "low", "high")},
                "line": self._line(at, trace, stage),
                "lone": len(stage.points) == 1,
                "stale": point.stale,
                "start": bool(point.continues),
                "Curve": self._coloured[stage],
                "Checkpoint": point.name + " (stale copy)" * point.stale,
                "Step": "unknown" if point.checkpoint.step is None else f"{point.checkpoint.step:,}",
                "RankMe": shown(row_at(point, "rankme", self.count)),
                "Alpha": shown(row_at(point, "alpha", self.count)),
                "Top share": with_interval(point, "top_share"),
            }
            for at, trace in enumerate(self._geometry)
            for stage in trace.stages
            for point in filter(self._axis.holds, [*stage.points, *stage.stale])
            if (row := row_at(point, metric, self.count))
        ]
        return self._panel(rows, title, tooltip("Curve", "Checkpoint", "Step", "RankMe", "Alpha", "Top share"))

    def _line(self, at: int, trace: Trace, stage: Stage) -> str:
        """On an axis of mere order, stages are joined up, unless each is known to start from a point of its own."""
        joined = self._axis.kind == "order" and not any(other.parent for other in trace.stages)
        return f"{at}" if joined else f"{at} {stage.name}"

    def _curves(self) -> list[Curve]:
        # A training's own held-out losses are already among the scores.
        drawn = {(stage.points[0].run, row.get("series")) for stage, row in self._imported if stage}
        curves = [curve for trace in self._behaviour for curve in leading_curves(trace, self._behaviour)]
        return [one for one in curves if not (one.is_loss and (one.trace.run, one.trace.series.id) in drawn)]

    def _behaviour_panels(self) -> list[list[Spec]]:
        panels: dict[tuple[str, str], tuple[Curve, Rows]] = {}
        for at, curve in enumerate(self._curves()):
            examples = digest([curve.trace.series.settings.get(name) for name in ("task", "data", "method")])
            panels.setdefault((curve.title, examples), (curve, []))[1].extend(
                {
                    "x": self._axis.of(point),
                    **{name: row[name] for name in ("value", "low", "high")},
                    "line": self._line(at, curve.trace, stage),
                    "lone": len(stage.points) == 1,
                    "stale": point.stale,
                    "start": bool(point.continues),
                    "Curve": self._coloured[stage],
                    "Checkpoint": point.name,
                    "Value": shown(row),
                }
                for stage in curve.trace.stages
                for point in filter(self._axis.holds, [*stage.points, *stage.stale])
                if (row := curve.row(point))
            )
        uses, tips = Counter(title for title, _ in panels), tooltip("Curve", "Checkpoint", "Value")
        return [
            self._panel(
                rows, curve.title + f" of {curve.trace.run.path.resolve().name}" * (uses[curve.title] > 1), tips
            )
            for curve, rows in panels.values()
        ][:MOST_SCORES]

    def _panel(self, rows: Rows, title: str, tips: list[Spec]) -> list[Spec]:
        if not rows:
            return []
        y, line = quantity("value", title), {"field": "line"}
        interval = {"y": quantity("low", title), "y2": {"field": "high"}, "color": self._colour}
        stale, rows = [row for row in rows if row["stale"]], [row for row in rows if not row["stale"]]
        bounded = [row for row in rows if row["low"] is not None]
        cross = {"type": "point", "shape": "M-1,-1L1,1M-1,1L1,-1", "color": "#d7191c", "size": 130, "opacity": 1}
        return [
            layer([row for row in bounded if not row["lone"]], {"type": "area", "opacity": 0.2}, **interval),
            layer([row for row in bounded if row["lone"]], {"type": "rule", "strokeWidth": 2}, **interval),
            layer(rows, {"type": "line", "color": "#999999", "strokeWidth": 1, "strokeDash": [3, 3]}, y=y, detail=line),
            layer(rows, {"type": "line", "strokeWidth": 2}, y=y, color=self._colour, detail=line),
            layer(
                [row for row in rows if not row["start"]],
                {"type": "circle", "size": 45 if len(rows) < 60 else 18, "opacity": 1},
                y=y,
                color=self._colour,
                tooltip=tips,
            ),
            layer(stale, cross, y=y, tooltip=tips),
        ]

    def _score_panel(self, rows: Rows, title: str) -> list[Spec]:
        several = len({row["Score"] for row in rows}) > 1
        dash = {"field": "Score", "sort": None, "legend": {"title": None, "orient": "top"} if several else None}
        common = {"y": quantity("value", title), "color": self._colour}
        dots = {"type": "circle", "size": 30, "opacity": 1 if len(rows) < 60 else 0.01}
        return [
            layer(rows, {"type": "line", "strokeWidth": 1.5}, strokeDash=dash, **common),
            layer(rows, dots, tooltip=tooltip("Curve", "Score", "At", "Value"), **common),
        ]

    def _phase_rows(self, stage: Stage) -> Rows:
        rows = []
        for phase in self._phases.get(stage, []):
            edges = self._axis.place(stage, phase.axis, [getattr(phase, name) for name in _PHASE_EDGES.values()])
            rows.append(
                {
                    **dict(zip(_PHASE_EDGES, edges, strict=True)),
                    "Curve": self.names[stage],
                    "Phase": PHASE_TITLES[phase.name],
                    "From": boundary(phase.start, phase.start_low, phase.start_high),
                    "To": boundary(phase.end, phase.end_low, phase.end_high),
                }
            )
        return rows

    def _band_rows(self) -> Rows:
        """The first trace's phases, leaving out a stage that runs parallel to an earlier one."""
        bands: Rows = []
        for stage in self._traces[0].stages:
            rows = self._phase_rows(stage)
            if rows and (not bands or rows[0]["x"] >= bands[-1]["end"]):
                bands += rows
        return bands

    def _band_layers(self, *, labelled: bool) -> list[Spec]:
        bands = self._band_rows()
        if not bands:
            return []
        unsure = _uncertain(bands)
        fill = _phase_fill(bands, labelled)
        return [
            layer(
                bands,
                {"type": "rect", "opacity": 0.2},
                x2={"field": "end"},
                fill=fill,
                tooltip=tooltip("Phase", "From", "To"),
            ),
            layer(unsure, {"type": "rect", "opacity": 0.5, "color": "white"}, x2={"field": "end"}),
            layer(
                [{"x": row[edge]} for row in unsure for edge in ("x", "end")],
                {"type": "rule", "color": "#777777", "strokeDash": [4, 3]},
            ),
        ]

    def _timeline(self) -> Spec:
        rows = [row for stage in self._phases for row in self._phase_rows(stage)]
        unsure = _uncertain(rows)
        y = {"field": "Curve", "type": "nominal", "sort": None, "title": None, "axis": {"labelLimit": 200}}
        span = {"x2": {"field": "end"}, "tooltip": tooltip("Curve", "Phase", "From", "To")}
        layers = [
            layer(rows, {"type": "bar", "opacity": 0.7}, fill=_phase_fill(rows, True), **span),
            layer(unsure, {"type": "rule", "strokeWidth": 3}, **span),
        ]
        return {
            "width": WIDTH - 100,
            "height": {"step": 28},
            "encoding": {"x": self._axis.encoding(), "y": y},
            "layer": layers,
        }

    def _score_rows(self) -> dict[str, Rows]:
        found: dict[str, Rows] = {}
        low, high = self._axis.span()
        for stage, metric, unit, at, values in _score_curves(self._imported, self._axis.kind):
            x = np.array(self._axis.place(stage, unit, at.tolist()))
            inside = np.flatnonzero((x >= low) & (x <= high))
            for members in _thinned(inside, at):
                value = float(values[members].mean())
                found.setdefault(metric, []).append(
                    {
                        "x": float(x[members].mean()),
                        "value": value,
                        "Curve": self._coloured[stage],
                        "Score": metric,
                        "At": f"{unit} {amount(round(at[members].mean()))}",
                        "Value": number(value),
                    }
                )
        return found


def later_stage_charts(trace: Trace, phases: dict[Stage, list[Phase]]) -> list[Chart]:
    """OLMo's stage 2 is the last 1% of its tokens, and so one vertical line on the whole series' log axis."""
    if len(trace.stages) < 2 or Axis([trace]).kind != "tokens":
        return []
    end = max(point.checkpoint.tokens or 0 for point in trace.points)
    brief = [stage for stage in trace.stages if all((p.checkpoint.tokens or 0) > 0.8 * end for p in stage.points)]
    part = replace(trace, measured=[point for stage in brief for point in stage.points])
    if len({point.checkpoint.tokens for point in part.points}) < 2:
        return []
    part.stages = brief
    spec = Trajectories([part], {stage: phases[stage] for stage in brief}).charts()[0].spec
    return [chart("later-stages", "The later stages, enlarged", "The right edge of the first chart.", spec)]


def _curve_name(trace: Trace, stage: Stage, traces: int) -> str:
    if len(trace.stages) == 1:
        return trace.label
    return stage.name if traces == 1 else f"{trace.label}: {stage.name}"


def _uncertain(phases: Rows) -> Rows:
    """The range of each uncertain boundary, once even where two phases share it."""
    ranges = {
        (row["Curve"], row[f"{side}_low"], row[f"{side}_high"]): row for row in phases for side in ("start", "end")
    }
    return [{**row, "x": low, "end": high} for (_, low, high), row in ranges.items() if low < high]


def _phase_fill(rows: Rows, labelled: bool) -> Spec:
    names = [name for name in PHASE_COLOURS if any(row["Phase"] == name for row in rows)]
    fill = colour("Phase", names, [PHASE_COLOURS[name] for name in names])
    legend = {"title": None, "orient": "top", "symbolType": "square", "symbolOpacity": 0.5, "symbolStrokeWidth": 0}
    return {**fill, "legend": legend} if labelled else {"field": "Phase", "type": "nominal"}


def _score_curves(scores: Sequence[tuple[Stage | None, Row]], kind: str) -> Iterator[tuple[Stage, str, str, Any, Any]]:
    curves: dict[tuple[Stage, str, str], list[tuple[float, float]]] = {}
    for stage, row in scores:
        unit = "tokens" if row["step"] is None or (kind == "tokens" and row["tokens"] is not None) else "step"
        if stage:
            curves.setdefault((stage, row["metric"], unit), []).append((row[unit], row["value"]))
    for (stage, metric, unit), pairs in curves.items():
        positions, values = np.array(sorted(pairs), dtype=float).T
        yield stage, metric, unit, positions, values


def _thinned(indices: Any, positions: Any) -> list[Any]:
    """Groups to average, of equal width on a log axis, so that a long log stays a small page."""
    if len(indices) <= _MOST_SCORE_POINTS:
        return list(indices[:, None])
    logs = np.log1p(positions[indices])
    edges = np.searchsorted(logs, np.linspace(logs[0], math.nextafter(logs[-1], math.inf), _MOST_SCORE_POINTS))
    return [indices[start:end] for start, end in pairwise(edges) if start < end]
