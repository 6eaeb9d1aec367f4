"""Forecasts drawn, under the RL runs that started from their checkpoints."""

from collections.abc import Sequence

from phasetrace.analysis.traces import Point, Trace, read_traces
from phasetrace.analysis.training_runs import TrainingRun
from phasetrace.console import listed
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.charts.vega_lite import Chart
from phasetrace.report.sections.forecasts import is_forecast, leading_point, numbered
from phasetrace.runs.claims import Figure, Line, Panel
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run
from phasetrace.runs.storage.step_log import Step

_MOST_CHARTS = 8
_MOST_DOTS = 20
_CURVES = {"accuracy": "Sampled accuracy", "share_long": "Share long", "length": "Sampled length"}


def forecast_charts(runs: Sequence[Run], trainings: Sequence[TrainingRun]) -> list[Chart]:
    """One for each checkpoint that RL went on from, or else for a series' earliest ready one."""
    holders = {run.path.resolve(): run for run in [*(one.run for one in trainings), *runs]}
    figures = []
    for trace in read_traces(list(holders.values()), geometry=False):
        if is_forecast(trace) and not trace.superseded:
            later = {point: [one for one in trainings if _follows(one, trace, point)] for point in trace.points}
            chosen = [point for point in later if later[point]] or [leading_point(trace)] * (trace.run in runs)
            figures += [_figure(trace, point, later[point]) for point in chosen if numbered(point, "round", "length")]
    figures = figures[:_MOST_CHARTS]
    return [figure_chart("forecast" + f"-{at}" * (len(figures) > 1), one) for at, one in enumerate(figures, 1)]


def _follows(training: TrainingRun, trace: Trace, point: Point) -> bool:
    """Whether it is RL on the forecast's task from the forecast's weights."""
    if training.objective not in ("star", "reinforce", "grpo"):
        return False
    tasks = training.about["objective"]["task"], trace.series.settings["task"]
    if any(tasks[0].get(name) != tasks[1].get(name) for name in ("name", "bits", "digits")):
        return False
    if training.run.path.resolve() == trace.run.path.resolve():
        return not point.checkpoint.step
    if (weights := training.origin.get("weights")) and point.entry.weights:
        return bool(weights == point.entry.weights.fingerprint)
    return bool(training.origin.get("checkpoint") == point.checkpoint.address)


def _figure(trace: Trace, point: Point, later: Sequence[TrainingRun]) -> Figure:
    forecast = {metric: numbered(point, "round", metric) for metric in _CURVES}
    own_formats = point.details["formats"][1:-1] == ["long"] and point.details["boundary"] is None
    panels = []
    for metric, title in _CURVES.items():
        lines = [_banded(forecast[metric])]
        # A training logs the share of the task's own format `long`.
        for one in later if metric != "share_long" or own_formats else ():
            rounds = [step[metric] for step in one.steps if metric in step and one.objective == "star"]
            lines += [Line(one.name, range(len(rounds)), rounds, dots=True)] * bool(rounds)
        panels.append(Panel("STaR rounds done", title, lines))
    signal = [_banded(numbered(point, "group", "signal"))]
    for one in later:
        if one.objective == "grpo" and (first := [step for step in one.steps[:1] if "groups_equal" in step]):
            signal.append(Line(one.name, [one.about["objective"]["group_size"]], [1 - first[0]["groups_equal"]]))
    panels.append(Panel("GRPO group size", "Groups with a signal, at the start", signal, log_x=True))
    caption = "The forecast is dashed, in its 95% interval."
    if later:
        lengths, accuracies = ([row["value"] for row in forecast[one].values()] for one in ("length", "accuracy"))
        paths = [_path(one.name, one.steps) for one in later]
        panels.append(
            Panel(_CURVES["length"], _CURVES["accuracy"], [Line("forecast", lengths, accuracies, guide=True), *paths])
        )
        caption += " Dots are a later run's training samples. The last panel needs no rounds, and so suits any method."
        if differing := sorted({name for one in later for name in _departures(one, trace)}):
            caption += f" The forecast was made for another {listed(differing)}, so the two need not agree."
    return Figure(f"{trace.series.measure} of {point.name}: {point.details['verdict']}", caption, panels)


def _departures(training: TrainingRun, trace: Trace) -> list[str]:
    used, settings = training.about["objective"], trace.series.settings
    assumed = {"temperature": max(settings["temperatures"]), "reward": [settings["forecast"]["reward"]]}
    assumed |= {"length_penalty": 0, "max_new_tokens": settings["max_new_tokens"]}
    return [name for name, value in assumed.items() if used.get(name) != value]


def _banded(rows: dict[int, Row]) -> Line:
    values, low, high = ([row[part] for row in rows.values()] for part in ("value", "low", "high"))
    return Line("forecast", list(rows), values, low, high, guide=True)


def _path(name: str, steps: Sequence[Step]) -> Line:
    """Accuracy against length, each averaged over runs of steps."""
    graded = [step for step in steps if "accuracy" in step]
    width = -(-len(graded) // _MOST_DOTS) or 1
    parts = [graded[at : at + width] for at in range(0, len(graded), width)]
    x, y = ([sum(step[key] for step in part) / len(part) for part in parts] for key in ("length", "accuracy"))
    return Line(name, x, y, dots=True)
