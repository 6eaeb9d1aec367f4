"""Turns chosen curves into the lines of a figure: rows with a place on one x axis, averaged over seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from statistics import fmean

import numpy as np

from phasetrace.analysis.metric_curves import MetricCurve
from phasetrace.analysis.traces import Stage, run_names
from phasetrace.console import join_and
from phasetrace.errors import InputError, warn
from phasetrace.report.charts.count_axes import is_log_spaced
from phasetrace.report.labels import curve_label
from phasetrace.runs.lineage import counts_at_branch, parent_of
from phasetrace.runs.records import COLUMNS, Row
from phasetrace.runs.run import Run

ORDER = "checkpoint"
AVERAGED = "range of the values averaged"
_RUNS = "range over runs"
_MOST_POINTS = 300


@dataclass
class Line:
    """The points of one curve in one stage of training, or their means over several runs of one label.

    Attributes:
        name: What its colour stands for: the run's label, the stage, or both.
        title: What it measures.
        rows: Its points, each with its place `x`, and with `band` saying what `low` and `high` are.
        is_measured: Whether they are checkpoints, and not the steps of a log.
    """

    name: str
    title: str
    rows: list[Row]
    is_measured: bool = False


@dataclass
class Lines:
    """The lines of each panel, on one axis.

    Attributes:
        axis: `step`, `tokens`, or `checkpoint` for the plain order of `checkpoints`.
        starts: Where each run's own count starts: at the point that it branched from if that is drawn too, or at 0.
    """

    panels: list[list[Line]]
    axis: str
    is_log: bool
    checkpoints: list[str]
    starts: dict[Run, float]


def figure_lines(
    groups: Sequence[Sequence[MetricCurve]], labels: Mapping[Run, str], axis: str | None, log_x: bool | None
) -> Lines:
    """Return a panel's lines for each group of curves. By default the axis is tokens, or else steps, or else order."""
    is_labelled = labels != run_names(list(labels))
    found = [[(curve, line) for curve in curves for line in _lines_of(curve)] for curves in groups]
    rows = [row for pairs in found for _, line in pairs for row in line.rows]
    axis = _choose_axis(rows, axis)
    checkpoints = list(dict.fromkeys(row["name"] for row in rows if row["name"])) if axis == ORDER else []
    _refuse_misplaced(labels, axis)
    starts = {run: _run_start(run, list(labels), axis) for run in labels if axis != ORDER}
    stages = {run: {line.name for pairs in found for curve, line in pairs if curve.run is run} for run in labels}
    for curve, line in (pair for pairs in found for pair in pairs):
        if axis == ORDER:
            line.rows = [row | {"x": checkpoints.index(row["name"])} for row in line.rows if row["name"]]
            if any(later["x"] < earlier["x"] for earlier, later in pairwise(line.rows)):
                raise InputError("These runs have different checkpoints, so use steps or tokens as the x axis.")
        else:
            start = starts[curve.run] + _stage_start(curve.stages, line.name, axis)
            line.rows = sorted((row | {"x": start + row[axis]} for row in line.rows), key=lambda row: row["x"])
        names_stage = axis != ORDER and len(stages[curve.run]) > 1
        parts = [labels[curve.run]] if is_labelled or len(set(labels.values())) > 1 or not names_stage else []
        line.name = ": ".join([*parts, line.name] if names_stage else parts)
    # Each line counts by itself too, since a short later stage would hide how its parent's checkpoints are spaced.
    measured = [[row["x"] for row in line.rows] for pairs in found for _, line in pairs if line.is_measured]
    is_log = axis != ORDER and (any(map(is_log_spaced, [*measured, chain(*measured)])) if log_x is None else log_x)
    panels = [[_thinned(line, is_log) for line in _merged(pairs, axis)] for pairs in found]
    if not all(panels):
        raise InputError("A metric that was logged by step has no place on an axis of checkpoints. Plot it by itself.")
    return Lines(panels, axis, is_log, checkpoints, starts)


def _lines_of(curve: MetricCurve) -> list[Line]:
    """Return a line for each stage, under that stage's name."""
    title, names = curve_label(curve), {"measure": curve.measure, "variant": curve.variant, "metric": curve.metric}

    def complete(row: Row, name: str | None) -> Row:
        full = {column: (row | names).get(column) for column in COLUMNS}
        return full | {"name": name, "band": None if full["low"] is None else "95% interval"}

    lines, names_of = [], {point: point.name for point in curve.trace.measured} if curve.trace else {}
    if curve.trace and len(curve.trace.stages) > 1:
        names_of |= {stage.points[0]: stage.name for stage in curve.trace.stages if len(stage.points) == 1}
    for stage in curve.trace.stages if curve.trace else ():
        rows = []
        for point in stage.points:
            if row := curve.row(point):
                place = {name: getattr(point.checkpoint, name) for name in ("stage", "step", "tokens")}
                rows.append(complete(row | place | {"checkpoint": point.name}, names_of[point.continues or point]))
        lines.append(Line(stage.name, title, rows, is_measured=True))
    by_stage: dict[str, list[Row]] = {}
    for row in (row for row in curve.logged if math.isfinite(row["value"])):
        has_place = row["step"] is not None or row["tokens"] is not None
        by_stage.setdefault(row["stage"] or "", []).append(
            complete(row | {"checkpoint": None}, None if has_place else row["stage"])
        )
    lines += [Line(stage, title, rows) for stage, rows in by_stage.items()]
    return [line for line in lines if line.rows]


def _choose_axis(rows: Sequence[Row], wanted: str | None) -> str:
    known = [
        axis
        for axis in ("tokens", "step")
        if all(row[axis] is not None for row in rows) and any(row[axis] for row in rows)
    ]
    if wanted is None:
        return [*known, ORDER][0]
    if (axis := {"steps": "step", "checkpoints": ORDER}.get(wanted, wanted)) not in ("step", "tokens", ORDER):
        raise InputError(f"The x axis is steps, tokens or checkpoints; not {wanted!r:.40}.")
    if axis not in (*known, ORDER):
        others = " or ".join(["steps" if name == "step" else name for name in known] or ["checkpoints"])
        raise InputError(f"Not every value has a count of {wanted.rstrip('s')}s, so use {others} as the x axis.")
    return axis


def _refuse_misplaced(labels: Mapping[Run, str], axis: str) -> None:
    """Raise an `InputError` if a branch would not be drawn where it happened."""
    runs, starts = list(labels), dict[str, set[float]]()
    for run, label in labels.items():
        if axis == ORDER and _drawn_ancestor(run, runs):
            raise InputError("A branch and its parent need steps or tokens as the x axis.")
        starts.setdefault(label, set()).add(_run_start(run, runs, "step"))
    if mixed := [label for label, steps in starts.items() if len(steps) > 1]:
        raise InputError(
            f"The runs labelled {mixed[0]} start at different steps, so they cannot be averaged. Give them different "
            "labels, or name the parent of each."
        )
    for label in starts:
        if len(steps := sorted({counts_at_branch(run)["step"] for run in runs if labels[run] == label})) > 1:
            after = join_and([f"{step:,}" for step in steps])
            warn(f"The runs labelled {label} began after {after} steps of training. Each is counted from its own 0.")


def _drawn_ancestor(run: Run, runs: list[Run]) -> Run | None:
    """Return the nearest of a run's ancestors that is among these runs."""
    parent = parent_of(run, runs)
    return parent if parent is None or parent in runs else _drawn_ancestor(parent, runs)


def _run_start(run: Run, runs: list[Run], axis: str) -> float:
    if not (ancestor := _drawn_ancestor(run, runs)):
        return 0
    return _run_start(ancestor, runs, axis) + counts_at_branch(run)[axis] - counts_at_branch(ancestor)[axis]


def _stage_start(stages: Sequence[Stage], stage_name: str, axis: str) -> float:
    """Return how far into a run one of its stages branched off, or 0 if that is not known."""
    start = 0.0
    stage = next((stage for stage in stages if stage.name == stage_name), None)
    while stage and (point := stage.parent):
        start += getattr(point.checkpoint, axis) or 0
        stage = next((other for other in stages if other is not stage and point in other.points), None)
    return start


def _merged(pairs: Sequence[tuple[MetricCurve, Line]], axis: str) -> list[Line]:
    """Join the lines that have one name and title. Those of several runs become their mean and range."""
    alike: dict[tuple[str, str], dict[Run, Line]] = {}
    for curve, line in (pair for pair in pairs if pair[1].rows):
        joined = alike.setdefault((line.name, line.title), {})
        if curve.run in joined:
            joined[curve.run].rows += line.rows
        else:
            joined[curve.run] = line
    return [_mean(list(lines.values()), axis) for lines in alike.values()]


def _mean(lines: list[Line], axis: str) -> Line:
    if len(lines) == 1:
        return lines[0]
    # Seeds take the same steps, but read different numbers of tokens in them.
    by = "step" if axis != ORDER and all(row["step"] is not None for line in lines for row in line.rows) else "x"
    tables, first = [{row[by]: row for row in line.rows} for line in lines], lines[0]
    shared = [place for place in tables[0] if all(place in table for table in tables)]
    if not shared:
        raise InputError(f"The runs labelled {first.name} have no step in common. Give them different labels.")
    if any(len(table) > len(shared) for table in tables):
        warn(f"{first.name}: only the steps that all {len(lines)} of its runs have are drawn.")
    rows = []
    for place in shared:
        values, x = ([table[place][name] for table in tables] for name in ("value", "x"))
        summary = {"x": fmean(x), "value": fmean(values), "low": min(values), "high": max(values), "n": len(lines)}
        rows.append(_in_common([table[place] for table in tables]) | summary | {"band": _RUNS})
    return replace(first, rows=rows)


def _in_common(rows: Sequence[Row]) -> Row:
    """Return a row with the cells in which these agree, and None in the others."""
    return {name: cell if all(row[name] == cell for row in rows) else None for name, cell in rows[0].items()}


def _thinned(line: Line, is_log: bool) -> Line:
    """Return a long log as its mean and range over equal stretches of the axis. A measured curve keeps every point."""
    if len(line.rows) <= _MOST_POINTS or line.is_measured:
        return line
    x = np.array([row["x"] for row in line.rows], dtype=float)
    x = np.log1p(x) if is_log else x
    bins = np.minimum((x - x[0]) / ((x[-1] - x[0]) or 1) * _MOST_POINTS, _MOST_POINTS - 1).astype(int)
    rows, is_of_runs = [], line.rows[0]["band"] == _RUNS
    band = f"{_RUNS} and nearby steps" if is_of_runs else AVERAGED
    for indices in np.split(np.arange(len(x)), np.flatnonzero(np.diff(bins)) + 1):
        part = [line.rows[index] for index in indices]
        names = [name for name in ("x", "step", "tokens", "value") if all(row[name] is not None for row in part)]
        merged = _in_common(part) | {name: fmean(row[name] for row in part) for name in names}
        # The band keeps a spike in view, which its mean would hide.
        ends = [row[name] for row in part for name in (("low", "high") if is_of_runs else ("value",))]
        count = sum(row["n"] for row in part) if is_of_runs else len(part)
        rows.append(merged | {"low": min(ends), "high": max(ends), "band": band, "n": count})
    return replace(line, rows=rows)
