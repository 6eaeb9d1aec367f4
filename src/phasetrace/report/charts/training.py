"""Charts of training runs: their measures, with branches leaving their parents; answer formats; and the step log."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import median

from phasetrace import keys
from phasetrace.analysis.training.headlines import format_row
from phasetrace.analysis.training.seed_curves import RowPicker, logged_curves, measured_curve
from phasetrace.analysis.training.seed_groups import SeedGroup, Study
from phasetrace.console import amount, upper_first
from phasetrace.errors import InputError
from phasetrace.report.charts import vega_lite as vl
from phasetrace.runs.records import Row

_AXIS_TITLES = {"sequences": "Sequences seen", "step": "Steps", "tokens": "Tokens seen"}
_OVERVIEW_KINDS = (
    *("greedy accuracy", "sampled accuracy", "greedy length", "held-out loss"),
    *("preference margin", "multiple-choice accuracy", "win rate", "RankMe", "alpha"),
)
# These come first. Whatever else a step logged follows, under the name that it was logged by.
_LOGGED_TITLES = {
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
# Branches that span less of the axis than this get a chart of their own.
_SHORT_BRANCH = 0.1
_RARE_FORMAT = 0.05


def study_charts(study: Study, axis: str | None, suffix: str) -> list[vl.Chart]:
    """Return a study's charts over `sequences`, `tokens` or `step`. `suffix` keeps several studies' files apart."""
    axis, charts = _choose_axis(study, axis), []
    shading = "Shading is the 95% interval over test examples."
    if study.has_several_seeds:
        shading = "With several seeds, the line is their mean and the shading their range; with one, its 95% interval."
    headlines = [headline for kind in _OVERVIEW_KINDS for headline in study.headlines if headline.kind == kind]
    overview: dict[str, RowPicker] = {upper_first(headline.title): headline.row for headline in headlines}
    branches = [group for group in study.groups if group.first.parent]

    def add(name: str, title: str, caption: str, body: vl.Spec | None) -> None:
        if body:
            charts.append(vl.Chart(name + suffix, f"{study.subject}: {title}", caption, body))

    if not study.is_plain_geometry:
        caption = f"Each branch leaves its parent at a ring. {shading}" if branches else shading
        add("training", "behaviour and geometry", caption, _measured(study, overview, axis))
    if branches and _are_short(branches, study, axis):
        enlarged = _measured(study, overview, axis, branches)
        add("branches", "the branches, enlarged", "Each is counted from its own start.", enlarged)
    add("formats", "answer formats", f"Of sampled answers. {shading}", _measured(study, _format_panels(study), axis))
    caption = f"On the training batches, from each run's own start, averaged to at most {_MOST_LOGGED_POINTS} points."
    add("steps", "what each step logged", caption, _logged(study))
    return charts


def _choose_axis(study: Study, wanted: str | None) -> str:
    if wanted not in (None, *_AXIS_TITLES):
        raise InputError(f"The axis is step, sequences or tokens; not {wanted!r}.")
    counts = [step.counts for training in study.trainings for step in training.measured_steps.values()]
    known = [axis for axis in _AXIS_TITLES if all(count[axis] is not None for count in counts)]
    if wanted and wanted not in known:
        raise InputError(f"Not every run has counted its {wanted}, so choose another axis.")
    return wanted or known[0]


def _are_short(branches: Sequence[SeedGroup], study: Study, axis: str) -> bool:
    lengths = {run: max([0, *(step.counts[axis] for step in run.measured_steps.values())]) for run in study.trainings}
    whole_axis = max(length + run.counts_before[axis] for run, length in lengths.items())
    return all(lengths[member] < _SHORT_BRANCH * whole_axis for group in branches for member in group.members)


def _format_panels(study: Study) -> dict[str, RowPicker]:
    """Return, by title, the panels for the share and accuracy of each common answer format, and for length."""
    panels: dict[str, RowPicker] = {}
    for length in (headline for headline in study.headlines if headline.kind == "sampled length"):
        rows = [row for training in study.trainings for row in training.rows if row["series"] == length.series]
        # A format that is rare, or that only an untrained model stumbles into, is not worth a panel.
        shares = [row for row in rows if row["metric"] == "share" and row["value"] >= _RARE_FORMAT and row["step"]]
        for name, _ in sorted(Counter(keys.parse_format(row["variant"]) or "" for row in shares).most_common(4)):
            for title, metric in ((f"share {name}", "share"), (f"accuracy of {name}", "accuracy")):
                pick = partial(format_row, answer_format=name, metric=metric, series=length.series)
                panels[upper_first(length.title.replace(length.kind, title))] = pick
        panels[upper_first(length.title.replace(length.kind, "length"))] = length.row
    return panels


def _measured(
    study: Study, panels: dict[str, RowPicker], axis: str, branches: Sequence[SeedGroup] = ()
) -> vl.Spec | None:
    """Return a grid of measured figures. Given `branches`, it has those alone, each counted from its own start."""
    data: dict[str, list[Row]] = {title: [] for title in panels}
    for title, pick in panels.items():
        for group in branches or study.groups:
            for row in measured_curve(group, pick, axis, with_ancestors=not branches):
                data[title].append(_datum(group, row) | {"leaves": row["step"] == 0 and group.first.parent is not None})
    steps = [step for group in study.groups for step in group.first.measured_steps if step]
    has_branches = any(group.first.parent for group in study.groups)
    is_log_spaced = not has_branches and len(steps) > 4 and median(steps) < max(steps) / 8
    x_title = f"{_AXIS_TITLES[axis]} in the branch" if branches else _AXIS_TITLES[axis]
    return _grid(study, data, x_title, logarithmic=is_log_spaced, is_step_log=False)


def _logged(study: Study) -> vl.Spec | None:
    data: dict[str, list[Row]] = {title: [] for title in _LOGGED_TITLES.values()}
    for group in study.groups:
        for name, curve in logged_curves(group, _MOST_LOGGED_POINTS).items():
            data.setdefault(_LOGGED_TITLES.get(name, name), []).extend(_datum(group, row) for row in curve)
    return _grid(study, data, "Steps", logarithmic=False, is_step_log=True)


def _datum(group: SeedGroup, row: Row) -> Row:
    return vl.datum(row, x=row["x"], Curve=group.name, Step=amount(row["step"]))


def _grid(
    study: Study, data: dict[str, list[Row]], x_title: str, *, logarithmic: bool, is_step_log: bool
) -> vl.Spec | None:
    """Return a panel for each title that has rows, two to a row; or None if none has."""
    data = {title: rows for title, rows in data.items() if rows}
    every_row = [row for rows in data.values() for row in rows]
    names = [group.name for group in study.groups]
    cells = []
    drawn = [name for name in names if any(row["Curve"] == name for row in every_row)]
    colours = vl.colour("Curve", names, values=drawn, orient="top", columns=5, symbolType="stroke", symbolStrokeWidth=3)
    ring = {"type": "point", "size": 110, "strokeWidth": 1.5, "color": "#333333", "opacity": 1}
    for index, (title, rows) in enumerate(data.items()):
        # A value that only short runs log would be a sliver on a shared axis.
        positions = [row["x"] for row in (rows if is_step_log else every_row)]
        x = counts_axis(positions, x_title if index >= len(data) - 2 else None, logarithmic)
        y = vl.quantity("value", None)
        is_share = any(word in title.lower() for word in ("accuracy", "share", "groups"))
        if is_share and all(0 <= row["value"] <= 1 for row in rows):
            y["scale"]["domain"] = [0, 1]
        layers = [
            vl.band(rows, y, color=colours),
            vl.line(rows, 1.5 if is_step_log else 2, color=colours),
            vl.dots(rows, 18, ("Curve", "Step", "Value"), visible=not is_step_log or len(rows) < 30, color=colours),
            vl.layer([row for row in rows if row.get("leaves")], ring),
        ]
        heading = {"text": title, "fontSize": 12, "fontWeight": "normal", "offset": 6, "frame": "group"}
        cells.append({"title": heading, **vl.panel(320, 130, layers, x=x, y=y)})
    return {"concat": cells, "columns": 2, "spacing": 16} if cells else None


def counts_axis(positions: list[float], title: str | None, logarithmic: bool) -> vl.Spec:
    """Return the encoding of an x axis of steps, sequences or tokens that spans these positions."""
    scale: vl.Spec = {"domain": [min(positions), max(positions)], "nice": False}
    labels = {"grid": False, "labelExpr": "replace(format(datum.value, '~s'), 'G', 'B')"}
    axis: vl.Spec = {"title": title, "tickCount": 5, "tickMinStep": 1, **labels}
    if logarithmic:
        smallest = min(filter(None, positions))
        scale |= {"type": "symlog", "constant": smallest / 2}
        ticks = [0, *(10**power for power in range(16) if smallest <= 10**power <= max(positions))]
        axis = {"title": title and f"{title} (log scale)", "values": ticks, **labels}
    return {"field": "x", "type": "quantitative", "scale": scale, "axis": axis}
