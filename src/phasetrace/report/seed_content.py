"""The report's section on several seeds: each group's mean with its range, and the differences between groups."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from phasetrace.analysis.comparisons import Comparison
from phasetrace.analysis.training.seed_comparisons import (
    RunGroup,
    common_points,
    compare_groups,
    group_by_seed,
    summary_curves,
)
from phasetrace.console import Table, rounded
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.formatting import signed_with_interval
from phasetrace.runs.claims import Figure, Line, Panel
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import training_of

_MOST_PANELS = 8


def seed_content(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the section's `charts` and its `table`. Both are empty unless some group has several seeds."""
    groups = group_by_seed(runs) if len(runs) > 1 else []
    if len(groups) == len(runs) or not groups:
        return {"charts": [], "table": Table([], [])}
    # A branch is set beside its siblings, so the first group that has no branches among the others leads.
    ends = [group for group in groups if not group.has_branches_in(runs)]
    pairs = [(ends[0], other) for other in ends[1:] if len(ends[0].runs) + len(other.runs) > 2]
    # The charts of trainings draw their own means.
    panels = _panels([group for group in groups if not training_of(group.runs[0])])
    figure = Figure("Means over seeds", "The line is a group's mean, and the shading the range of its seeds.", panels)
    table = seed_table([titled for pair in pairs for titled in compare_groups(*pair)])
    return {"charts": [figure_chart("seeds", figure, vl.SEED_RANGE)] if panels else [], "table": table}


def seed_table(comparisons: Sequence[tuple[Comparison, str]]) -> Table:
    """Return a line for each comparison of two groups, which is given with the title of its curve."""
    rows = []
    for change, title in comparisons:
        sides = [
            ("{} ({} to {})" if values[1:] else "{}").format(
                *rounded([fmean(values), min(values), max(values)], change.low, change.high)
            )
            for values in change.seeds or ()
        ]
        difference = signed_with_interval(change.after - change.before, change.low, change.high)
        verdict = ", no clear difference" if change.significant is False else ""
        rows.append([title, change.start, sides[0], change.end, sides[1], difference + verdict])
    reasons = dict.fromkeys(change.reason for change, _ in comparisons if change.reason)
    footnote = "The interval covers both the seeds and the texts or problems."
    header = ["", "Group", "Mean (range)", "Other group", "Mean (range)", "Difference (95%)"]
    return Table(header, rows, " ".join([footnote, *reasons]))


def _panels(groups: Sequence[RunGroup]) -> list[Panel]:
    lines: dict[tuple[str, str], list[Line]] = {}
    for group in groups if any(group.runs[1:] for group in groups) else ():
        for key, traces in group.traces().items():
            steps = [points for points in common_points(traces) if points[0].checkpoint.step is not None]
            for curve in summary_curves(traces[0]):
                rows = {points[0].checkpoint.step or 0: list(map(curve.row, points)) for points in steps}
                values = {step: [row["value"] for row in each if row] for step, each in rows.items() if all(each)}
                if len(values) > 1:
                    mean, low, high = ([summary(each) for each in values.values()] for summary in (fmean, min, max))
                    lines.setdefault((key, curve.title), []).append(Line(group.name, list(values), mean, low, high))
    return [Panel("Step", title, drawn, log_x=True) for (_, title), drawn in list(lines.items())[:_MOST_PANELS]]
