"""Charts of forecasts, with the RL runs that started from their checkpoints drawn over them."""

from collections.abc import Sequence
from dataclasses import replace

from phasetrace import keys
from phasetrace.analysis.forecast.later_training import differing_settings, follows_forecast, mean_over_steps
from phasetrace.analysis.forecast.readiness import (
    Readiness,
    earliest_ready,
    numbered_rows,
    pass_rows,
    readiness_of_trace,
)
from phasetrace.analysis.traces import read_behaviour
from phasetrace.analysis.training.seed_groups import TrainingRun
from phasetrace.console import join_and
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.charts.vega_lite import Chart
from phasetrace.report.sections.forecasts import ROUND_TITLES
from phasetrace.runs.claims import Figure, Line, Panel
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run

_MOST_CHARTS = 8
_MOST_DOTS = 20


def forecast_charts(runs: Sequence[Run], trainings: Sequence[TrainingRun]) -> list[Chart]:
    """Return a chart for each checkpoint that RL went on from, or else for a series' earliest ready checkpoint."""
    every_run = {run.path.resolve(): run for run in [*(training.run for training in trainings), *runs]}
    figures = []
    for trace in (trace for trace in read_behaviour(list(every_run.values())) if trace.kind == "forecast"):
        later = {point: [run for run in trainings if follows_forecast(run, trace, point)] for point in trace.points}
        if trace.run in runs or any(later.values()):
            results = dict(zip(readiness_of_trace(trace), later.values(), strict=True))
            for result in [result for result in results if results[result]] or [earliest_ready(list(results))]:
                differing = sorted({name for run in results[result] for name in differing_settings(run, trace)})
                figures.append(forecast_figure(result, results[result], differing))
    names = ["forecast"] if len(figures) == 1 else [f"forecast-{number}" for number in range(1, _MOST_CHARTS + 1)]
    return list(map(figure_chart, names, figures))


def forecast_figure(result: Readiness, later: Sequence[TrainingRun] = (), differing: Sequence[str] = ()) -> Figure:
    """Return one forecast's figure, with the `later` runs over it. `differing` names settings that they changed."""
    forecasts = {metric: _forecast_line(numbered_rows(result, metric, keys.parse_round)) for metric in ROUND_TITLES}
    # A training logs the share of the task's own format `long`, which is not the forecast's if that split by length.
    same_formats = result.details["formats"][1:-1] == ["long"] and result.details["boundary"] is None
    has_rounds = bool(forecasts["accuracy"].x)
    panels = []
    for metric, title in ROUND_TITLES.items() if has_rounds else ():
        lines = [forecasts[metric]]
        for run in later if metric != "share_long" or same_formats else ():
            if run.objective == "star" and (values := [step[metric] for step in run.steps if metric in step]):
                lines.append(Line(run.name, range(len(values)), values, dots=True))
        panels.append(Panel("STaR rounds done", title, lines))
    naive = numbered_rows(result, "signal_if_alike", keys.parse_group)
    lines = [_forecast_line(numbered_rows(result, "signal", keys.parse_group))]
    lines.append(Line("baseline", list(naive), [row["value"] for row in naive.values()], guide=True))
    for run in later:
        if run.objective == "grpo" and run.steps and "groups_equal" in run.steps[0]:
            lines.append(Line(run.name, [run.record["objective"]["group_size"]], [1 - run.steps[0]["groups_equal"]]))
    panels.append(Panel("GRPO group size", "Groups that teach, at the start", lines, log_x=True))
    seen = pass_rows(result, result.variant)
    beyond = {max(seen): seen[max(seen)]} | pass_rows(result, keys.EXTRAPOLATED)
    lines = [_forecast_line(beyond), interval_line("measured", seen)]
    lines.append(Line("baseline", list(beyond), [seen[max(seen)]["value"]] * len(beyond), guide=True))
    panels.append(Panel("k", "pass@k", lines, log_x=True))
    caption = "The forecast is dashed, in its 95% interval. "
    caption += "The baselines take all problems to be alike, and pass@k to stop rising."
    if later and has_rounds:
        lines = [Line("forecast", forecasts["length"].y, forecasts["accuracy"].y, guide=True)]
        for run in later:
            lengths, accuracies = (mean_over_steps(run, name, _MOST_DOTS) for name in ("length", "accuracy"))
            lines.append(Line(run.name, lengths, accuracies, dots=True))
        panels.append(Panel(ROUND_TITLES["length"], ROUND_TITLES["accuracy"], lines))
        caption += " Dots are a later run's training samples. The last panel needs no rounds, and so suits any method."
    if differing:
        caption += f" The forecast was made for another {join_and(differing)}, so the two need not agree."
    return Figure(f"{result.measure} of {result.name}: {result.verdict}", caption, panels)


def interval_line(name: str, rows: dict[int, Row]) -> Line:
    """Return a line through rows that are given by their x, in a band of their intervals."""
    values, low, high = ([row[part] for row in rows.values()] for part in ("value", "low", "high"))
    return Line(name, list(rows), values, low, high)


def _forecast_line(rows: dict[int, Row]) -> Line:
    return replace(interval_line("forecast", rows), guide=True)
