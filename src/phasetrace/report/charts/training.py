"""Charts of training runs: their measures, with branches leaving their parents; answer formats; and the step log."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from phasetrace import keys
from phasetrace.analysis.training.headlines import format_row
from phasetrace.analysis.training.seed_curves import RowPicker, logged_curves, measured_curve
from phasetrace.analysis.training.seed_groups import SeedGroup, Study
from phasetrace.console import amount, upper_first
from phasetrace.errors import InputError
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.count_axes import counts_axis, is_log_spaced, stretched_counts_axis
from phasetrace.report.charts.stretch import Stretch
from phasetrace.report.labels import LOGGED_LABELS
from phasetrace.runs.records import Row

_AXIS_TITLES = {"sequences": "Sequences seen", "step": "Steps", "tokens": "Tokens seen"}
_OVERVIEW_KINDS = (
    *("greedy accuracy", "sampled accuracy", "greedy length", "held-out loss"),
    *("preference margin", "multiple-choice accuracy", "win rate", "RankMe", "alpha"),
)
_MOST_LOGGED_POINTS = 100
_RARE_FORMAT = 0.05


def study_charts(study: Study, axis: str | None, suffix: str) -> list[vl.Chart]:
    """Return a study's charts over `sequences`, `tokens` or `step`. `suffix` keeps several studies' files apart."""
    axis, charts = _choose_axis(study, axis), []
    shading = "Shading is the 95% interval over test examples."
    if study.has_several_seeds:
        shading = "With several seeds, the line is their mean and the shading their range; with one, its 95% interval."
    headlines = [headline for kind in _OVERVIEW_KINDS for headline in study.headlines if headline.kind == kind]
    overview: dict[str, RowPicker] = {upper_first(headline.title): headline.row for headline in headlines}

    def add(name: str, title: str, caption: str, body: vl.Spec | None) -> None:
        if body:
            charts.append(vl.Chart(name + suffix, f"{study.subject}: {title}", caption, body))

    if not study.is_plain_geometry:
        add("training", "behaviour and geometry", shading, _measured(study, overview, axis))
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


def _format_panels(study: Study) -> dict[str, RowPicker]:
    """Return, by title, the panels for the share and accuracy of each common answer format, and for length."""
    panels: dict[str, RowPicker] = {}
    for length in (headline for headline in study.headlines if headline.kind == "sampled length"):
        rows = [row for training in study.trainings for row in training.rows if row["series"] == length.series]
        # A format that is rare, or that only an untrained model stumbles into, is not worth a panel.
        shares = [row for row in rows if row["metric"] == "share" and row["value"] >= _RARE_FORMAT and row["step"]]
        for name, _ in sorted(Counter(keys.parse_format(row["variant"]) or "" for row in shares).most_common(4)):
            for title, metric in ((f"share of {name} answers", "share"), (f"accuracy of {name} answers", "accuracy")):
                pick = partial(format_row, answer_format=name, metric=metric, series=length.series)
                panels[upper_first(length.title.replace(length.kind, title))] = pick
        panels[upper_first(length.title.replace(length.kind, "length"))] = length.row
    return panels


def _measured(study: Study, panels: dict[str, RowPicker], axis: str) -> vl.Spec | None:
    """Return a grid of measured figures, in which each branch goes on from where it left its parent."""
    data: dict[str, list[Row]] = {title: [] for title in panels}
    branches: dict[SeedGroup, list[float]] = {}
    for title, pick in panels.items():
        for group in study.groups:
            for row in measured_curve(group, pick, axis):
                data[title].append(_datum(group, row) | {"leaves": row["step"] == 0 and group.first.parent is not None})
                if group.first.parent:
                    branches.setdefault(group, []).append(row["x"])
    if not (positions := [row["x"] for rows in data.values() for row in rows]):
        return None
    stretch = Stretch(min(positions), max(positions), [(min(each), max(each)) for each in branches.values()])
    if stretch.stages:
        data = {title: [row | {"x": stretch(row["x"])} for row in rows] for title, rows in data.items()}
        x = stretched_counts_axis(stretch, _AXIS_TITLES[axis])
    else:
        steps = [step for group in study.groups for step in group.first.measured_steps if step]
        x = counts_axis(positions, _AXIS_TITLES[axis], not branches and is_log_spaced(steps))
    return _grid(study, data, x, [stretch.marks()])


def _logged(study: Study) -> vl.Spec | None:
    data: dict[str, list[Row]] = {title: [] for title in LOGGED_LABELS.values()}
    for group in study.groups:
        for name, curve in logged_curves(group, _MOST_LOGGED_POINTS).items():
            data.setdefault(LOGGED_LABELS.get(name, name), []).extend(_datum(group, row) for row in curve)
    return _grid(study, data, None)


def _datum(group: SeedGroup, row: Row) -> Row:
    return vl.datum(row, x=row["x"], Curve=group.name, Step=amount(row["step"]))


def _grid(
    study: Study, data: dict[str, list[Row]], x: vl.Spec | None, behind: Sequence[vl.Spec] = ()
) -> vl.Spec | None:
    """Return a panel for each title that has rows, two to a row; or None if none has.

    With no `x`, the rows are of the step log. Each panel then spans its own steps, since a value that only short runs
    log would be a sliver on a shared axis.
    """
    data = {title: rows for title, rows in data.items() if rows}
    every_row = [row for rows in data.values() for row in rows]
    names = [group.name for group in study.groups]
    cells = []
    drawn = [name for name in names if any(row["Curve"] == name for row in every_row)]
    colours = vl.colour("Curve", names, values=drawn, orient="top", columns=5, symbolType="stroke", symbolStrokeWidth=3)
    ring = {"type": "point", "size": 110, "strokeWidth": 1.5, "color": "#333333", "opacity": 1}
    shading = f"{vl.SEED_RANGE}, or one seed's interval" if study.has_several_seeds else vl.INTERVAL
    for title, rows in data.items():
        y = vl.quantity("value", None)
        is_share = any(word in title.lower() for word in ("accuracy", "share", "groups"))
        if is_share and all(0 <= row["value"] <= 1 for row in rows):
            y["scale"]["domain"] = [0, 1]
        layers = [
            vl.band(rows, y, shading, color=colours),
            vl.line(rows, 2 if x else 1.5, y=y, color=colours),
            vl.dots(rows, 18, ("Curve", "Step", "Value"), visible=bool(x) or len(rows) < 30, y=y, color=colours),
            vl.explained(vl.layer([row for row in rows if row.get("leaves")], ring, y=y), "Start of a branch"),
        ]
        own_x = x or counts_axis([row["x"] for row in rows], "Steps", logarithmic=False)
        cells.append({"title": vl.heading(title), **vl.panel(320, 130, [*behind, *layers], x=own_x)})
    return {"concat": cells, "columns": 2, "spacing": 16} if cells else None
