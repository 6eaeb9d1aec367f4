"""Gathers the charts of a report by section, and chooses the one that it opens with."""

from collections.abc import Sequence
from typing import TypeVar

from phasetrace.analysis.behaviour_curves import MEM, Curve, leading_curves
from phasetrace.analysis.comparisons import Comparison, compare_curves, default_pairs
from phasetrace.analysis.geometry_changes import StageChange, stage_spans
from phasetrace.analysis.imported_scores import imported_curves
from phasetrace.analysis.traces import Stage
from phasetrace.report.charts.behaviour import behaviour_charts
from phasetrace.report.charts.forecast import forecast_charts
from phasetrace.report.charts.imported import imported_charts
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.charts.paired_changes import paired_change_charts
from phasetrace.report.charts.spectra import spectrum_charts
from phasetrace.report.charts.training import study_charts
from phasetrace.report.charts.trajectory import Trajectories
from phasetrace.report.charts.vega_lite import Chart
from phasetrace.report.formatting import METRIC_TITLES
from phasetrace.report.results import Results
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS

_Item = TypeVar("_Item")


def page_charts(results: Results, axis: str | None) -> tuple[dict[str, list[Chart]], list[str], dict[Stage, str]]:
    """Return the charts of each section, warnings about what is not drawn, and the names of the stages' curves."""
    warnings, overview, curve_names = [], [], {}
    if results.geometry or results.evaluated:
        phases = {stage: found.phases for stage, found in results.phases.items()}
        trajectories = Trajectories(results.geometry, phases, results.behaviour)
        warnings, overview = trajectories.warnings(), trajectories.charts()
        curve_names = trajectories.names if len(results.phases) > 1 else {}
    # Scores that are joined to checkpoints are drawn among the trajectories, if there are any.
    unjoined, undrawn = imported_charts(
        imported_curves([row for row in results.scores if not (row["joined"] and overview)])
    )
    figures = [figure for part in results.of_rollouts.values() for figure in part.figures]
    charts = {
        "imported_charts": unjoined,
        "overview": overview,
        "paired_charts": paired_change_charts(_paired_changes(results)),
        "spectrum_charts": [
            chart for trace, suffix in suffixed(results.geometry) for chart in spectrum_charts(trace, suffix)
        ],
        "training_charts": [
            chart for study, suffix in suffixed(results.studies) for chart in study_charts(study, axis, suffix)
        ],
        "behaviour_charts": [
            *forecast_charts(results.runs, results.trainings),
            *behaviour_charts(results.behaviour),
            *(figure_chart(f"rollouts{suffix}", figure) for figure, suffix in suffixed(figures)),
        ],
    }
    return charts, warnings + undrawn, curve_names


def main_chart(results: Results, charts: dict[str, list[Chart]], others: Sequence[Chart]) -> Chart | None:
    """Return the chart that says most: a curve over training if there is one, and otherwise what was compared."""
    trainings = [chart for chart in charts["training_charts"] if chart.name.startswith("training")]
    longest = max((len(trace.points) for trace in [*results.geometry, *results.evaluated]), default=0)
    steps = len({row["step"] for row in results.scores})
    candidates = [
        trainings,
        charts["overview"] if longest >= MIN_CHECKPOINTS else [],
        charts["imported_charts"] if steps >= MIN_CHECKPOINTS else [],
        charts["paired_charts"],
        charts["behaviour_charts"],
        charts["spectrum_charts"] if longest == 1 else [],
        *charts.values(),
        others,
    ]
    return next((found[0] for found in candidates if found), None)


def suffixed(items: Sequence[_Item]) -> list[tuple[_Item, str]]:
    """Return each item with the suffix of its charts' names: `-1`, `-2` and so on, or none for a lone item."""
    return [(item, f"-{number}" if len(items) > 1 else "") for number, item in enumerate(items, 1)]


def _paired_changes(results: Results) -> list[tuple[str, Comparison | StageChange]]:
    """Return the changes that the findings tell of, each with the title of its metric."""
    changes: list[tuple[str, Comparison | StageChange]] = []
    for trace in reversed(results.latest_geometry):
        found = [change for span in stage_spans(trace) for change in span.changes()]
        changes += [(results.with_name(METRIC_TITLES[change.metric], trace.run), change) for change in found]
    for trace in (trace for trace in results.evaluated if trace.kind):
        curves = [Curve(trace, *MEM)] if trace.kind == "alignment" else leading_curves(trace)
        compared = compare_curves(curves, default_pairs(trace))
        changes += [(results.with_name(curve.title, trace.run), change) for change, curve in compared]
    for run, part in results.of_rollouts.items():
        changes += [(results.with_name(change.metric, run), change) for change in part.changes]
    return changes
