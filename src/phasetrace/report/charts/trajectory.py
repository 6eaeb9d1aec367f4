"""Charts over training, with phases as bands behind them: geometry, every other measure, losses and imported scores."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from phasetrace.analysis.behaviour_curves import Curve, leading_curves
from phasetrace.analysis.shared_probe_size import common_text_count, row_at_text_count
from phasetrace.analysis.traces import Point, Stage, Trace
from phasetrace.analysis.training.losses import is_loss, rename_unlike_losses
from phasetrace.console import amount, join_and, number, upper_first
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.phases import band_layers, phase_rows, timeline_chart
from phasetrace.report.charts.training_axis import TrainingAxis
from phasetrace.report.sections.alignment import NOT_COPYING
from phasetrace.runs.records import Row, digest
from phasetrace.stats.curves.phases import Phase
from phasetrace.stats.geometry.metrics import SPECTRUM_METRICS

Layers = list[vl.Spec]

_MOST_SCORES = 12
_MOST_MAIN_PANELS = 5
_PANEL_HEIGHT = 140
_MOST_SCORE_POINTS = 300
_LOSS_NAMES = {"loss": "training loss", "eval_loss": "evaluation loss"}
_CROSS = {"type": "point", "shape": "M-1,-1L1,1M-1,1L1,-1", "color": "#d7191c", "size": 130, "opacity": 1}


class Trajectories:
    """The curves of some traces on one axis of training time.

    Args:
        geometry: The geometries to draw. With none, the chart is of behaviour alone.
        phases: The phases of each of their stages.
        behaviour: The traces of the other measures.

    Attributes:
        names: The name of each stage's curve.
        text_count: The number of texts at which probes of different sizes are drawn, if they differ.
    """

    def __init__(
        self, geometry: Sequence[Trace], phases: dict[Stage, list[Phase]], behaviour: Sequence[Trace] = ()
    ) -> None:
        longest = {trace.run: trace for trace in sorted(behaviour, key=lambda trace: len(trace.points))}
        traces = self._traces = geometry or list(longest.values())
        self._geometry = geometry
        self._axis = TrainingAxis(traces, behaviour)
        self.text_count = common_text_count(geometry)
        self.names = {stage: _curve_name(trace, stage, len(traces)) for trace in traces for stage in trace.stages}
        self._phases = {stage: phase_rows(self._axis, stage, self.names[stage], phases[stage]) for stage in phases}
        self._legend = self._legend_names(behaviour)
        self._colour = vl.colour("Curve", list(dict.fromkeys(self._legend.values())), orient="top", columns=3)
        first_of_each_run = {trace.run: trace for trace in reversed(traces)}.values()
        scores = [pair for trace in first_of_each_run for pair in trace.scores]
        renamed = rename_unlike_losses([(self.names[stage] if stage else "", row) for stage, row in scores])
        self._scores = self._score_rows([(stage, row) for (stage, _), row in zip(scores, renamed, strict=True)])
        self._losses = list(dict.fromkeys(row["metric"] for row in renamed if is_loss(row)))
        self._other_scores = [name for name, rows in self._scores.items() if rows and name not in self._losses]
        # A training's own held-out losses are already among the scores.
        drawn = {(stage.points[0].run, row.get("series")) for stage, row in scores if stage}
        curves = [curve for trace in behaviour for curve in leading_curves(trace, behaviour)]
        self._curves = [
            curve for curve in curves if not (curve.is_loss and (curve.trace.run, curve.trace.series.id) in drawn)
        ]

    def charts(self) -> list[vl.Chart]:
        """Return the main chart, then those of phases, of other spectrum metrics and of imported scores.

        A main chart of many panels would fill several screens, so one with only a few of them then comes first.
        """
        count = f", {self.text_count:,} texts" if self.text_count else ""
        panels = [
            self._geometry_panel("rankme", f"RankMe{count}", self.text_count),
            self._geometry_panel("alpha", f"Alpha-ReQ{count}", self.text_count),
            *self._behaviour_panels(),
            self._score_panel([row for name in self._losses for row in self._scores[name]], "Loss"),
        ]
        panels = [layers for layers in panels if _has_data(layers)]
        subject = join_and(
            [name for name, curves in (("geometry", self._geometry), ("behaviour", self._curves)) if curves]
        )
        charts = self._stack("trajectory", upper_first(f"{subject} over training"), self._caption(), panels)
        if len(panels) > _MOST_MAIN_PANELS:
            # Alpha is left out, and the last panel is the loss if there is one.
            few = [panels[0], *panels[2 if self._geometry else 1 :][:2], panels[-1]]
            charts[:0] = self._stack("overview", charts[0].title, self._caption(), few)
        if sum(map(bool, self._phases.values())) > 1:
            charts.append(timeline_chart(self._axis, [row for rows in self._phases.values() for row in rows]))
        panels = [self._geometry_panel(name, metric.title) for name, metric in SPECTRUM_METRICS.items()]
        charts += self._stack(
            "spectrum-metrics",
            "Other metrics of the spectrum",
            "Each is computed from all of the probe's texts.",
            panels,
        )
        panels = [self._score_panel(self._scores[name], name) for name in self._other_scores[:_MOST_SCORES]]
        return charts + self._stack("scores", "Other scores", "Imported scores, on the same axis.", panels)

    def warnings(self) -> list[str]:
        """Return warnings that name the imported scores that are not drawn."""
        unplaced = [name for name, rows in self._scores.items() if not rows]
        reasons = {
            "since no row has a stage, step or token count within those of the checkpoints": unplaced,
            f"past the limit of {_MOST_SCORES} scores": self._other_scores[_MOST_SCORES:],
        }
        return [f"{join_and(names)}: imported but not drawn, {reason}." for reason, names in reasons.items() if names]

    def _legend_names(self, behaviour: Sequence[Trace]) -> dict[Stage, str]:
        """Return the name under which each stage is coloured. Behaviour takes the colours of its run's geometry."""
        traces = self._traces
        # Overlaid runs on an axis of plain order are told apart by run; otherwise each stage has its colour.
        all_lone = all(len(stage.points) == 1 for stage in traces[0].stages)
        by_run = self._axis.kind == "order" and (len(traces) > 1 or all_lone)
        names = {stage: trace.label if by_run else self.names[stage] for trace in traces for stage in trace.stages}
        for trace in behaviour:
            leading = next((other for other in traces if other.run is trace.run), trace)
            known = {stage.name: names.get(stage) for stage in leading.stages}
            for stage in trace.stages:
                names[stage] = known.get(stage.name) or (leading.label if by_run or leading is trace else stage.name)
        return names

    def _caption(self) -> str:
        caption = "Intervals cover the choice of texts or problems, and not the training's seed."
        if self.text_count:
            caption += f" The probes differ in size, so all are drawn at their first {self.text_count:,} texts."
        if bands := self._bands():
            covers_all = len(bands) == sum(map(len, self._phases.values()))
            caption += " Coloured bands are phases" + ("." if covers_all else f" of {bands[0]['Curve']}.")
        if any(stage.stale for trace in self._traces for stage in trace.stages):
            caption += " A stale copy is no part of the curve."
        return f"{caption} {NOT_COPYING}" if any(curve.trace.kind == "alignment" for curve in self._curves) else caption

    def _bands(self) -> list[Row]:
        """Return the phases of the first trace, without those of a stage that runs parallel to an earlier one."""
        bands: list[Row] = []
        for stage in self._traces[0].stages:
            if (rows := self._phases.get(stage)) and (not bands or rows[0]["x"] >= bands[-1]["end"]):
                bands += rows
        return bands

    def _stack(self, name: str, title: str, caption: str, panels: list[Layers]) -> list[vl.Chart]:
        """Return one chart that stacks the panels that have data, or no chart if none has."""
        panels, plots = list(filter(_has_data, panels)), []
        for index, layers in enumerate(panels):
            bands = band_layers(self._bands(), with_legend=index == 0)
            x = self._axis.encoding(labelled=layers is panels[-1])
            plots.append(
                vl.panel(vl.WIDTH, _PANEL_HEIGHT if index else 230, [*bands, self._axis.stretch.marks(), *layers], x=x)
            )
        body = {"vconcat": plots, "spacing": 12, "resolve": {"scale": {"stroke": "independent"}}}
        return [vl.Chart(name, title, caption, body)] if plots else []

    def _geometry_panel(self, metric: str, title: str, text_count: int | None = None) -> Layers:
        pick = partial(row_at_text_count, metric=metric, count=text_count)
        rows = [row for index, trace in enumerate(self._geometry) for row in self._curve_rows(index, trace, pick)]
        return self._curve_panel(rows, title)

    def _behaviour_panels(self) -> list[Layers]:
        """Return a panel for each curve, which other runs' curves of the same title and examples share.

        The variants of one of a user's metrics share a panel too, so that a metric of every layer takes only one. So do
        those of copying, which is read against held-out text.
        """
        panels: dict[tuple[str, str], tuple[str, list[Row]]] = {}
        for index, curve in enumerate(self._curves):
            title = (Curve(curve.trace, "", curve.metric) if curve.trace.kind in (None, "copying") else curve).title
            examples = digest([curve.trace.series.settings.get(name) for name in ("task", "data", "method")])
            _, rows = panels.setdefault((title, examples), (curve.trace.label, []))
            rows += [row | {"Variant": curve.variant} for row in self._curve_rows(index, curve.trace, curve.row)]
        uses = Counter(title for title, _ in panels)
        return [
            self._curve_panel(rows, f"{title} of {run}" if uses[title] > 1 else title)
            for (title, _), (run, rows) in panels.items()
        ]

    def _curve_rows(self, index: int, trace: Trace, pick: Callable[[Point], Row | None]) -> list[Row]:
        """Return the points of one curve. `index` tells its line from the others in its panel."""
        # On an axis of plain order, stages are joined up, unless each is known to start from a point of its own.
        is_joined = self._axis.kind == "order" and not any(stage.parent for stage in trace.stages)
        return [
            vl.datum(
                row,
                x=self._axis.position(point),
                line=f"{index}" if is_joined else f"{index} {stage.name}",
                lone=len(stage.points) == 1,
                stale=point.stale,
                start=bool(point.continues),
                Curve=self._legend[stage],
                Checkpoint=f"{point.name} (stale copy)" if point.stale else point.name,
                Step="unknown" if point.checkpoint.step is None else f"{point.checkpoint.step:,}",
            )
            for stage in trace.stages
            for point in filter(self._axis.holds, [*stage.points, *stage.stale])
            if (row := pick(point))
        ]

    def _curve_panel(self, rows: list[Row], title: str) -> Layers:
        y = vl.quantity("value", vl.axis_title(title, _PANEL_HEIGHT))
        tips = ["Curve", "Checkpoint", "Step", "Value"]
        by_line = {"field": "line"}
        line_style: vl.Spec = {"color": self._colour}
        if len({row.get("Variant") for row in rows}) > 1:
            line_style = {"stroke": {"field": "Variant", "type": "ordinal", "sort": None, "scale": {"scheme": "turbo"}}}
            tips.append("Variant")
        stale, rows = [row for row in rows if row["stale"]], [row for row in rows if not row["stale"]]
        lone = [row for row in rows if row["lone"] and row["low"] is not None]
        curves = Counter(line for line, _ in {(row["line"], row["Curve"]) for row in rows})
        joined = [row for row in rows if curves[row["line"]] > 1]
        joining = {"type": "line", "color": "#999999", "strokeWidth": 1, "strokeDash": [3, 3]}
        return [
            vl.band([row for row in rows if not row["lone"]], y, color=self._colour, detail=by_line),
            vl.band(lone, y, "95% interval of one checkpoint", color=self._colour)
            | {"mark": {"type": "rule", "strokeWidth": 2}},
            vl.explained(vl.layer(joined, joining, y=y, detail=by_line), "From one stage to the next"),
            vl.line(rows, y=y, detail=by_line, **line_style),
            vl.dots(
                [row for row in rows if not row["start"]],
                45 if len(rows) < 60 else 18 if len(rows) < 150 else 6,
                tips,
                y=y,
                color=self._colour,
            ),
            vl.explained(vl.layer(stale, _CROSS, y=y, tooltip=vl.tooltip(*tips)), "Stale copy of another checkpoint"),
        ]

    def _score_panel(self, rows: list[Row], title: str) -> Layers:
        # One score is named by its axis, but a lone loss may be the training's or a held-out one.
        legend = {"title": None, "orient": "top"} if {row["Score"] for row in rows} != {title} else None
        y = vl.quantity("value", vl.axis_title(title, _PANEL_HEIGHT))
        return [
            vl.line(rows, 1.5, y=y, color=self._colour, strokeDash={"field": "Score", "sort": None, "legend": legend}),
            vl.dots(rows, 30, ("Curve", "Score", "At", "Value"), visible=len(rows) < 60, y=y, color=self._colour),
        ]

    def _score_rows(self, scores: Sequence[tuple[Stage | None, Row]]) -> dict[str, list[Row]]:
        """Return by name the points to draw of each imported score and loss. One that lies off the axis has none."""
        curves: dict[tuple[Stage, str, str], list[tuple[float, float]]] = {}
        for stage, row in scores:
            unit = (
                "tokens"
                if row["step"] is None or (self._axis.kind == "tokens" and row["tokens"] is not None)
                else "step"
            )
            if stage:
                curves.setdefault((stage, row["metric"], unit), []).append((row[unit], row["value"]))
        points: dict[str, list[Row]] = {row["metric"]: [] for _, row in scores}
        low, high = self._axis.span()
        for (stage, metric, unit), pairs in curves.items():
            times, values = np.array(sorted(pairs), dtype=float).T
            x = np.array(self._axis.positions(stage, unit, times.tolist()))
            names = {"Curve": self._legend[stage], "Score": _LOSS_NAMES.get(metric, metric)}
            for group in _log_bins(np.flatnonzero((x >= low) & (x <= high)), times):
                value, time = float(values[group].mean()), f"{unit} {amount(round(times[group].mean()))}"
                points[metric].append(
                    {"x": float(x[group].mean()), "value": value, "At": time, "Value": number(value), **names}
                )
        return points


def _has_data(layers: Layers) -> bool:
    return any(layer["data"]["values"] for layer in layers)


def _curve_name(trace: Trace, stage: Stage, trace_count: int) -> str:
    if len(trace.stages) == 1:
        return trace.label
    return stage.name if trace_count == 1 else f"{trace.label}: {stage.name}"


def _log_bins(indices: Any, times: Any) -> list[Any]:
    """Divide indices into groups of equal width on a log axis. Drawing their means keeps a page small."""
    if len(indices) <= _MOST_SCORE_POINTS:
        return list(indices[:, None])
    logs = np.log1p(times[indices])
    edges = np.searchsorted(logs, np.linspace(logs[0], math.nextafter(logs[-1], math.inf), _MOST_SCORE_POINTS))
    return [indices[start:end] for start, end in pairwise(edges) if start < end]
