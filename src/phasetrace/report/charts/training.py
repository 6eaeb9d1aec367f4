"""Charts of a study: behaviour and geometry with branches leaving their parents, answer formats, and the step log."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from phasetrace.analysis.headlines import format_row
from phasetrace.analysis.losses import EVALUATION_LOSS
from phasetrace.analysis.training_runs import SeedGroup, Study
from phasetrace.console import amount, capitalised, number
from phasetrace.errors import InputError
from phasetrace.report.charts.vega_lite import Chart, Spec, chart, colour, layer, quantity, tooltip
from phasetrace.runs.records import Row
from phasetrace.runs.storage.step_log import AXES

Rows = list[dict[str, Any]]
Pick = Callable[[Sequence[Row]], Row | None]

_AXIS_TITLES = {"step": "Steps", "sequences": "Sequences seen", "tokens": "Tokens seen"}
_OVERVIEW = (
    *("greedy accuracy", "sampled accuracy", "greedy length", "held-out loss"),
    *("preference margin", "multiple-choice accuracy", "win rate", "RankMe", "alpha"),
)
_LOGGED = {
    "loss": "Training loss",
    "reward": "Reward",
    "reward_margin": "Implicit reward margin",
    "length": "Length of samples",
    "entropy": "Entropy a token",
    "kl": "KL from the start, a token",
    "groups_all_wrong": "Groups all wrong",
    "groups_all_right": "Groups all right",
    "groups_truncated": "Groups with a cut sample",
    "kept": "Samples kept",
    "clipped": "Tokens clipped",
    "batch_rankme": "RankMe of the batch",
    "grad_norm": "Gradient norm",
}
_MOST_LOGGED_POINTS = 100
_BRIEF_BRANCH = 0.1
_RARE_FORMAT = 0.05


def study_charts(study: Study, axis: str | None, suffix: str) -> list[Chart]:
    """`suffix` keeps the file names of several studies apart."""
    axis = _chosen_axis(study, axis)
    spread = "Shading is the 95% interval over test examples."
    if any(len(family.members) > 1 for family in study.families):
        spread = "With several seeds, the line is their median and the shading their range; with one, its 95% interval."
    headlines = [one for kind in _OVERVIEW for one in study.headlines if one.kind == kind]
    overview: dict[str, Pick] = {capitalised(one.title): one.row for one in headlines}
    branches = [family for family in study.families if family.first.parent]
    drawn = []
    if not study.is_plain_geometry:
        caption = f"{'Each branch leaves its parent at a ring. ' * bool(branches)}{spread}"
        drawn.append(("training", "behaviour and geometry", caption, _measured(study, study.families, overview, axis)))
    if branches and _longest(branches, axis, own=True) < _BRIEF_BRANCH * _longest(study.families, axis, own=False):
        enlarged = _measured(study, branches, overview, axis, own=True)
        drawn.append(("branches", "the branches, enlarged", "Each counted from its own start.", enlarged))
    formats = _measured(study, study.families, _format_panels(study), axis)
    drawn.append(("formats", "answer formats", f"Of sampled answers. {spread}", formats))
    caption = f"On the training batches, from each run's own start, averaged to at most {_MOST_LOGGED_POINTS} points."
    drawn.append(("steps", "what each step saw", caption, _logged(study)))
    return [chart(name + suffix, f"{study.subject}: {title}", text, spec) for name, title, text, spec in drawn if spec]


def _chosen_axis(study: Study, wanted: str | None) -> str:
    if wanted not in (None, *AXES):
        raise InputError(f"The axis is step, sequences or tokens; not {wanted!r}.")
    counts = [moment.counts for one in study.trainings for moment in one.moments.values()]
    known = [axis for axis in ("sequences", "step", "tokens") if all(count[axis] is not None for count in counts)]
    if wanted and wanted not in known:
        raise InputError(f"Not every run has counted its {wanted}, so choose another axis.")
    return wanted or known[0]


def _longest(families: Sequence[SeedGroup], axis: str, *, own: bool) -> float:
    members = [one for family in families for one in family.members]
    return float(
        max([0, *(m.counts[axis] + one.before[axis] * (not own) for one in members for m in one.moments.values())])
    )


def _format_panels(study: Study) -> dict[str, Pick]:
    panels: dict[str, Pick] = {}
    lengths = [one for one in study.headlines if one.kind == "sampled length"]
    for length in lengths:
        rows = [row for one in study.trainings for row in one.rows if row["series"] == length.series]
        # A format that is rare, or that only an untrained model stumbles into, is not worth a panel.
        shares = [row for row in rows if row["metric"] == "share" and row["value"] >= _RARE_FORMAT and row["step"]]
        common = [format for format, _ in Counter(row["variant"].partition(":")[2] for row in shares).most_common(4)]
        for format in sorted(common):
            for title, metric in ((f"share {format}", "share"), (f"accuracy of {format}", "accuracy")):
                pick = partial(_format_row_in, series=length.series, format=format, metric=metric)
                panels[capitalised(length.title.replace(length.kind, title))] = pick
        panels[capitalised(length.title.replace(length.kind, "length"))] = length.row
    return panels


def _format_row_in(rows: Sequence[Row], series: str, format: str, metric: str) -> Row | None:
    return format_row([row for row in rows if row["series"] == series], format, metric)


def _measured(
    study: Study, families: Sequence[SeedGroup], panels: dict[str, Pick], axis: str, *, own: bool = False
) -> Spec | None:
    found: dict[str, Rows] = {title: [] for title in panels}
    for family in families:
        for moments in family.common_moments():
            starts = [0 if own else one.before[axis] for one in family.members]
            x = float(np.median([start + moment.counts[axis] for start, moment in zip(starts, moments, strict=True)]))
            step = moments[0].counts["step"]
            for title, pick in panels.items():
                if all(rows := [pick(moment.rows) or {} for moment in moments]):
                    interval = (rows[0]["low"], rows[0]["high"])
                    point = _point(family, x, step, [row["value"] for row in rows], interval)
                    found[title].append(point | {"leaves": step == 0 and family.first.parent is not None})
    title = _AXIS_TITLES[axis] + " in the branch" * own
    return _grid(study, found, title, logarithmic=not own and _is_log_spaced(families), dots=True)


def _is_log_spaced(families: Sequence[SeedGroup]) -> bool:
    steps = [step for family in families for step in family.first.moments if step]
    return not any(family.first.parent for family in families) and len(steps) > 4 and median(steps) < max(steps) / 8


def _logged(study: Study) -> Spec | None:
    names = dict.fromkeys(name for one in study.trainings for step in one.steps for name in step)
    titles = _LOGGED | {name: name for name in names if EVALUATION_LOSS.fullmatch(name)}
    found: dict[str, Rows] = {title: [] for title in titles.values()}
    for family in study.families:
        last = min(one.steps[-1]["step"] if one.steps else 0 for one in family.members)
        width = -(-last // _MOST_LOGGED_POINTS) or 1
        for name, title in titles.items():
            # A policy gradient's loss is zero by construction, or near it.
            if name == "loss" and family.first.objective in ("grpo", "reinforce"):
                continue
            binned: list[dict[int, list[float]]] = [{} for _ in family.members]
            for bins, member in zip(binned, family.members, strict=True):
                for step in (step for step in member.steps if name in step and step["step"] <= last):
                    bins.setdefault(min(last, -(-step["step"] // width) * width), []).append(step[name])
            for end in (end for end in binned[0] if all(end in bins for bins in binned)):
                found[title].append(_point(family, end, end, [float(np.mean(bins[end])) for bins in binned]))
    return _grid(study, found, "Steps", logarithmic=False, dots=False)


def _point(
    family: SeedGroup, x: float, step: int, values: list[float], interval: tuple[Any, Any] = (None, None)
) -> dict[str, Any]:
    low, high = (min(values), max(values)) if len(values) > 1 else interval
    value = float(np.median(values))
    shown = number(value) + ("" if low is None else f" ({number(low)} to {number(high)})")
    return {
        "x": x,
        "value": value,
        "low": low,
        "high": high,
        "Curve": family.name,
        "Step": amount(step),
        "Value": shown,
    }


def _grid(study: Study, panels: dict[str, Rows], x_title: str, *, logarithmic: bool, dots: bool) -> Spec | None:
    filled = {title: rows for title, rows in panels.items() if rows}
    if not filled:
        return None
    names = [family.name for family in study.families]
    legend: Spec = {"orient": "top", "columns": 5, "symbolType": "stroke", "symbolStrokeWidth": 3}
    shown = {row["Curve"] for rows in filled.values() for row in rows}
    colours = colour("Curve", names, values=[name for name in names if name in shown], **legend)
    cells = []
    for at, (title, rows) in enumerate(filled.items()):
        # Panels share an axis, unless one is of short runs alone and would be a sliver on it.
        positions = [row["x"] for one in (filled.values() if dots else [rows]) for row in one]
        x = _x(positions, x_title if at >= len(filled) - 2 else None, logarithmic)
        is_share = any(word in title.lower() for word in ("accuracy", "share", "groups"))
        is_share = is_share and all(0 <= row["value"] <= 1 for row in rows)
        scale = {"domain": [0, 1]} if is_share else {}
        y, tips = quantity("value", None, **scale), tooltip("Curve", "Step", "Value")
        bounds = {"y": quantity("low", None, **scale), "y2": {"field": "high"}}
        ring = {"type": "point", "size": 110, "strokeWidth": 1.5, "color": "#333333", "opacity": 1}
        layers = [
            layer([row for row in rows if row["low"] is not None], {"type": "area", "opacity": 0.18}, **bounds),
            layer(rows, {"type": "line", "strokeWidth": 2 if dots else 1.5}, y=y),
            layer(
                rows,
                {"type": "circle", "size": 18, "opacity": 1 if dots or len(rows) < 30 else 0.01},
                y=y,
                tooltip=tips,
            ),
        ]
        layers = [one | {"encoding": {**one["encoding"], "color": colours}} for one in layers]
        layers.append(layer([row for row in rows if row.get("leaves")], ring, y=y))
        heading = {"text": title, "fontSize": 12, "fontWeight": "normal", "offset": 6, "frame": "group"}
        drawn = [one for one in layers if one["data"]["values"]]
        cells.append({"title": heading, "width": 320, "height": 130, "encoding": {"x": x}, "layer": drawn})
    return {"concat": cells, "columns": 2, "spacing": 16}


def _x(positions: list[float], title: str | None, logarithmic: bool) -> Spec:
    scale: Spec = {"domain": [min(positions), max(positions)], "nice": False}
    labels = {"grid": False, "labelExpr": "replace(format(datum.value, '~s'), 'G', 'B')"}
    axis: Spec = {"title": title, "tickCount": 5, "tickMinStep": 1, **labels}
    if logarithmic:
        smallest = min(filter(None, positions))
        scale |= {"type": "symlog", "constant": smallest / 2}
        ticks = [0, *(10**power for power in range(16) if smallest <= 10**power <= max(positions))]
        axis = {"title": title and f"{title} (log scale)", "values": ticks, **labels}
    return {"field": "x", "type": "quantitative", "scale": scale, "axis": axis}
