"""Groups runs that differ only in their seed, whoever trained them, and judges the difference between two groups."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import Curve, leading_curves
from phasetrace.analysis.comparisons import Comparison
from phasetrace.analysis.paired_change import excludes_zero, paired_change
from phasetrace.analysis.traces import Point, Trace, read_traces, run_names
from phasetrace.analysis.training.seed_groups import read_studies, without_seed
from phasetrace.errors import warn
from phasetrace.runs.lineage import parent_of
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run
from phasetrace.stats.seed_differences import seed_margin

# More pairs than this add nothing to a mean margin.
_MOST_PAIRS = 16


@dataclass(frozen=True, eq=False)
class RunGroup:
    """Runs that differ only in their seed, under one name."""

    name: str
    runs: list[Run]

    def has_branches_in(self, runs: Sequence[Run]) -> bool:
        """Return whether any of these runs is a training that started from one of the group's."""
        return any(parent_of(run, list(runs)) in self.runs for run in runs)

    def traces(self) -> dict[str, list[Trace]]:
        """Return each run's trace for every series that all of them have, by a key that other groups share."""
        by_run = [
            {
                _curve_key(trace): trace
                for kind in (True, False)
                for trace in read_traces([run], geometry=kind)
                if not trace.superseded
            }
            for run in self.runs
        ]
        return {curve: [each[curve] for each in by_run] for curve in by_run[0] if all(curve in each for each in by_run)}


def group_by_seed(runs: Sequence[Run]) -> list[RunGroup]:
    """Return the runs in groups, in the order given. A run with no other seed is a group of its own.

    Trainings are grouped by their settings. Runs that traced checkpoints are grouped if their names differ in a seed
    alone, as `wide-seed0` and `wide-seed1` do.
    """
    groups = [
        RunGroup(group.name, members)
        for study in read_studies(runs)
        for group in study.groups
        if (members := [member.run for member in group.members if member.run in runs])
    ]
    grouped, by_name = {run for group in groups for run in group.runs}, dict[str, list[Run]]()
    names = run_names(runs)
    for run in (run for run in runs if run not in grouped):
        by_name.setdefault(without_seed(run, None), []).append(run)
    for members in by_name.values():
        name = re.sub(r"[-_/]?seed[-_=]?\d+", "", names[members[0]], flags=re.IGNORECASE).strip("-_/") or "runs"
        groups.append(RunGroup(f"{name} ({len(members)} seeds)" if members[1:] else names[members[0]], members))
    return sorted(groups, key=lambda group: min(map(list(runs).index, group.runs)))


def common_points(traces: Sequence[Trace]) -> list[list[Point]]:
    """Return the seeds' points at each step that all have, in order. Without steps, it is their last points."""
    by_step = [
        {point.checkpoint.step: point for point in trace.stages[-1].points if point.checkpoint.step is not None}
        for trace in traces
    ]
    if not any(by_step):
        return [[trace.points[-1] for trace in traces]]
    return [[each[step] for each in by_step] for step in sorted(set.intersection(*map(set, by_step)))]


def summary_curves(trace: Trace) -> list[Curve]:
    """Return RankMe and alpha for a geometry, and the leading curves of any other measure."""
    if trace.kind == "geometry":
        return [Curve(trace, trace.points[-1].headline, metric) for metric in ("rankme", "alpha")]
    if trace.kind == "change":
        wanted = [(trace.points[-1].details["layers"][-1], "cka"), (keys.LAST, "kl"), (keys.ALL, "weight_change")]
        return [Curve(trace, *key) for key in wanted]
    return leading_curves(trace)


def compare_groups(before: RunGroup, after: RunGroup) -> list[tuple[Comparison, str]]:
    """Compare two groups' means at the last step that all their runs have, and give each curve's title.

    If that is only step 0, each group's own last step counts. The interval covers both the choice of seeds and that of
    the texts or problems.
    """
    comparisons, later = [], after.traces()
    for key, traces in before.traces().items():
        if key in later:
            each, both = [common_points(traces), common_points(later[key])], common_points(traces + later[key])
            if not all(each):
                warn(f"{traces[0].series.measure} is not compared, since the seeds of a group share no measured step.")
                continue
            is_shared = both and both[-1][0].checkpoint.step
            sides = [both[-1][: len(traces)], both[-1][len(traces) :]] if is_shared else [points[-1] for points in each]
            names = [_with_step(group.name, points) for group, points in zip((before, after), sides, strict=True)]
            found = ((_compare(curve, sides, names), curve.title) for curve in summary_curves(traces[0]))
            comparisons += [(comparison, title) for comparison, title in found if comparison]
    return comparisons


def _curve_key(trace: Trace) -> str:
    # Each seed has a first and a previous checkpoint of its own.
    is_relative = trace.kind == "change" and trace.series.settings["against"] in ("first", "previous")
    return digest({**trace.series.settings, "reference_weights": None}) if is_relative else trace.series.curve


def _with_step(name: str, points: list[Point]) -> str:
    steps = {point.checkpoint.step for point in points}
    return f"{name} at step {steps.pop():,}" if len(steps) == 1 and None not in steps else name


def _compare(curve: Curve, sides: list[list[Point]], names: list[str]) -> Comparison | None:
    rows = [[curve.row(point) for point in points] for points in sides]
    if not all(all(side) for side in rows):
        return None
    before, after = ([row["value"] for row in side if row] for side in rows)
    pairs = list(product(sides[0], sides[1]))
    pairs = pairs[:: 1 + len(pairs) // _MOST_PAIRS]
    changes = [paired_change(start, end, curve.metric, curve.variant) for start, end in pairs]
    reason = next((change.reason for change in changes if change and change.reason), None)
    # All seeds are measured on the same examples, so the error that comes from choosing those does not average out.
    margins = [
        (each.high - each.low) / 2 for each in changes if each and each.high is not None and each.low is not None
    ]
    of_seeds, change, low, high = seed_margin(before, after), fmean(after) - fmean(before), None, None
    if of_seeds is not None and not reason:
        margin = math.hypot(of_seeds, fmean(margins) if margins else 0)
        low, high = change - margin, change + margin
        if min(len(before), len(after)) == 1:
            reason = "The lone run is taken to vary between seeds as much as the others do."
    labels = curve.trace.series.measure, curve.variant, curve.metric, names[0], names[1]
    verdict = {"reason": reason, "significant": excludes_zero(low, high), "seeds": [before, after]}
    return Comparison(*labels, fmean(before), fmean(after), low, high, [], [], [], False, **verdict)  # type: ignore[arg-type]
