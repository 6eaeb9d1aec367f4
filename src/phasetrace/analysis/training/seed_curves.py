"""Curves over training for a group of seeds, with the mean over the seeds as the value and their range around it.

A curve is a list of rows, each with its `step`, its position `x`, and a `value`, `low` and `high`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from phasetrace.analysis.paired_change import PairedChange, paired_change
from phasetrace.analysis.training.headlines import Headline
from phasetrace.analysis.training.losses import POLICY_GRADIENTS
from phasetrace.analysis.training.seed_groups import SeedGroup
from phasetrace.runs.records import Row
from phasetrace.runs.storage.step_log import Step, means_of

# A function that picks the row of one figure out of all the rows of a measured step.
RowPicker = Callable[[Sequence[Row]], Row | None]
# Steps log these only so that a warning can say what cut answers off.
_FOR_WARNINGS = ("skipped", "context", "truncated_by_context", "accuracy_at_most")


def measured_curve(group: SeedGroup, pick: RowPicker, axis: str = "step") -> list[Row]:
    """Return the curve of a measured figure, at the steps at which every seed has it.

    `x` counts along `axis` from the start of the first ancestor. A lone seed has no range, and keeps the figure's
    own 95% interval.
    """
    curve, starts = [], [member.counts_before[axis] for member in group.members]
    for number, steps in group.common_steps().items():
        if all(rows := [pick(step.rows) or {} for step in steps]):
            x = float(np.median([start + step.counts[axis] for start, step in zip(starts, steps, strict=True)]))
            interval = {"low": rows[0]["low"], "high": rows[0]["high"]} if len(rows) == 1 else {}
            curve.append({"x": x, "step": number, **_over_seeds([row["value"] for row in rows]), **interval})
    return curve


def change_over_steps(group: SeedGroup, headline: Headline, first: int, last: int) -> PairedChange | None:
    """Return the paired change in a figure between two measured steps. Several seeds have no such interval."""
    steps = [group.first.measured_steps[number] for number in (first, last)]
    if len(group.members) > 1 or not (row := headline.row(steps[0].rows)):
        return None
    traces = group.first.geometry if headline.metric in ("rankme", "alpha") else group.first.behaviour
    points = {point.key: point for trace in traces for point in trace.measured}
    start, end = (points.get(step.keys[row["measure"]]) for step in steps)
    return paired_change(start, end, headline.metric, row["variant"]) if start and end else None


def logged_curves(group: SeedGroup, most_points: int) -> dict[str, list[Row]]:
    """Return by name the curve of every number that the steps logged, whatever the objective.

    Each is averaged over equal runs of steps, to at most `most_points`.
    """
    last = min(member.steps[-1]["step"] if member.steps else 0 for member in group.members)
    width = math.ceil(last / most_points) or 1
    bins: dict[int, list[list[Step]]] = {}
    for index, member in enumerate(group.members):
        for step in (step for step in member.steps if step["step"] <= last):
            end = min(last, math.ceil(step["step"] / width) * width)
            bins.setdefault(end, [[] for _ in group.members])[index].append(step)
    hidden = (*_FOR_WARNINGS, "loss") if group.first.objective in POLICY_GRADIENTS else _FOR_WARNINGS
    curves: dict[str, list[Row]] = {}
    for end, steps_by_seed in sorted(bins.items()):
        means = [means_of(steps) for steps in steps_by_seed]
        for name in means[0]:
            if name not in hidden and all(name in seed and math.isfinite(seed[name][0]) for seed in means):
                curves.setdefault(name, []).append(
                    {"x": end, "step": end, **_over_seeds([seed[name][0] for seed in means])}
                )
    return curves


def _over_seeds(values: list[float]) -> Row:
    low, high = (min(values), max(values)) if len(values) > 1 else (None, None)
    return {"value": float(np.mean(values)), "low": low, "high": high}
