"""Reads runs into traces. A trace holds one measure's results at every checkpoint, and every analysis starts there."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import PurePath
from typing import Any

from phasetrace import keys
from phasetrace.analysis.imported_scores import imported_in, leading_scores, score_title
from phasetrace.analysis.training.losses import training_losses
from phasetrace.console import digits_like
from phasetrace.errors import InputError
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.duplicate_weights import Copies, copies_in
from phasetrace.runs.records import Checkpoint, Entry, Row, Series
from phasetrace.runs.run import Run, every_series, read_measurements
from phasetrace.runs.stage_starts import StageStart, read_stage_starts
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.runs.storage.results import read_arrays, read_details
from phasetrace.runs.storage.scores import read_training_logs

_UNUSABLE_ROWS = (
    "Some rows are left out of the report, since their value is not a number, or their variant and metric repeat "
    "another row's. `phasetrace export` gives every row."
)


@dataclass(eq=False)
class Point:
    """One measure's results at one checkpoint.

    Attributes:
        key: The name under which the run stores the measurement's arrays, samples and details.
        name: The checkpoint's short name, for tables and sentences.
        kind: Which built-in measure made it, as `keys.builtin_kind` says, or None for a user's own.
        rows: The rows, by variant and metric.
        details: A built-in measure's details. A user's own are never interpreted, so for those it is empty.
        stale: Whether the checkpoint's weights are a stale copy of another checkpoint's.
        continues: For a stage's step 0, the point that the stage started from. It is drawn in that point's place.
    """

    run: Run
    entry: Entry
    key: str
    name: str
    kind: str | None
    rows: dict[tuple[str, str], Row]
    details: dict[str, Any]
    notes: list[str]
    stale: bool = False
    continues: "Point | None" = None

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint that was measured."""
        return self.entry.checkpoint

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """The measurement's stored arrays, by names such as `last/eigenvalues`."""
        return read_arrays(self.run, self.key)

    @property
    def headline(self) -> str:
        """The variant that leads a geometry's report, which is the deepest layer that was asked for."""
        return str(self.details["headline"])

    @property
    def headline_details(self) -> dict[str, Any]:
        """A geometry's details of its headline variant, such as the power-law `fit` and the `dominant` texts."""
        return dict(self.details["variants"][self.headline])

    @property
    def layers(self) -> list[str]:
        """The variants of a geometry that are layers, and not other text lengths or probes."""
        return [variant for variant, details in self.details["variants"].items() if details["varies"] == "layer"]

    @property
    def rankme(self) -> float:
        """A geometry's RankMe, for its headline variant."""
        return float(self.rows[self.headline, "rankme"]["value"])

    @property
    def alpha_window(self) -> tuple[int, ...] | None:
        """The first and last rank over which a geometry's alpha was fitted, or None if it has no alpha."""
        return tuple(fit["window"]) if (fit := self.headline_details["fit"]) else None

    def row(self, metric: str, variant: str | None = None) -> Row | None:
        """Return the row of a metric and variant, if there is one. A geometry's variant defaults to its headline."""
        return self.rows.get((self.headline if variant is None else variant, metric))

    def value(self, metric: str, variant: str | None = None) -> float | None:
        """Return the value of a metric and variant, if there is one. A geometry's variant defaults to its headline."""
        return row["value"] if (row := self.row(metric, variant)) else None

    def rankme_text(self, value: float | None = None) -> str:
        """Return a geometry's RankMe, or a `value` from the same texts, with the digits that its interval supports."""
        return digits_like(value or self.rankme, self.row("rankme"))

    def rows_by_variant(self, metric: str) -> dict[str, Row]:
        """Return the rows of a metric, by their variant."""
        return {variant: row for (variant, name), row in self.rows.items() if name == metric}

    def rows_by_text_count(self, metric: str) -> dict[int, Row]:
        """Return a geometry's rows of a metric over the first half, quarter and so on of its texts, by that count."""
        rows = {name: row for (variant, name), row in self.rows.items() if variant == self.headline}
        return {count: row for name, row in rows.items() if (count := keys.parse_text_count(name, metric))}


@dataclass(eq=False)
class Stage:
    """Checkpoints that follow one another in one training, such as a pretraining or an SFT.

    Attributes:
        points: Its points, without the stale copies.
        stale: Its stale copies of other checkpoints, which are drawn but count in no analysis.
        parent: The point that it started from, if that is known.
        from_init: Whether it started from untrained weights, if that is known.
    """

    name: str
    points: list[Point]
    stale: list[Point] = field(default_factory=list)
    parent: Point | None = None
    from_init: bool | None = None

    def has_axis(self, axis: str) -> bool:
        """Return whether `step` or `tokens` can order the stage: every checkpoint has a value, and no two the same."""
        values = [getattr(point.checkpoint, axis) for point in self.points]
        return None not in values and len(set(values)) == len(values)

    @property
    def last_by_step(self) -> Point:
        """The point with the highest step, or the one listed last where there are no steps."""
        return max(reversed(self.points), key=lambda point: point.checkpoint.step or 0)


@dataclass(eq=False)
class Trace:
    """The results of one measure, under one set of settings, over the checkpoints of one run.

    Attributes:
        label: The run's name. For a geometry, it adds the settings that tell it from the run's other geometries.
        measured: A point for every checkpoint that was measured, in the run's order.
        superseded: Whether the run also has this measure under later settings.
    """

    run: Run
    series: Series
    label: str
    measured: list[Point]
    superseded: bool

    @property
    def kind(self) -> str | None:
        """Which built-in measure this is, such as `geometry` or `accuracy`, or None for a user's own."""
        return self.measured[0].kind

    @cached_property
    def table_points(self) -> list[Point]:
        """The points that a table lists: all but each stage's step 0 that repeats the checkpoint it started from."""
        return [point for point in self.measured if point.continues not in self.measured]

    @cached_property
    def points(self) -> list[Point]:
        """The points that analyses use. Each set of weights is there once, with no stale copy or repeated step 0."""
        return [point for point in self.table_points if not point.stale] or self.table_points

    @cached_property
    def row_keys(self) -> list[tuple[str, str]]:
        """Every variant and metric that some checkpoint has a row for, in the order in which they were stored."""
        return list(dict.fromkeys(key for point in self.points for key in point.rows))

    @cached_property
    def stages(self) -> list[Stage]:
        """The points, divided into one stage for each training and tokenizer."""
        by_name = _group_points(self.measured, lambda point: point.checkpoint.stage or "checkpoints")
        starts = read_stage_starts(self.run)
        by_address = {point.checkpoint.address: point for point in self.points}
        stages = [stage for name, points in by_name.items() for stage in _split_by_training(name, points, starts)]
        stages = [part for stage in stages for part in _split_by_tokenizer(stage)]
        for stage in stages:
            stage.stale = [point for point in stage.points if point.stale]
            stage.points = [point for point in stage.points if not point.stale]
            if stage.points:
                start = starts.get(stage.points[0].checkpoint.origin, StageStart(None, None))
                stage.parent = stage.points[0].continues or by_address.get(start.parent or "")
                stage.from_init = start.from_init
        return [stage for stage in stages if not all(point.continues for point in stage.points)]

    @cached_property
    def training_logs(self) -> list[tuple[Stage | None, Row]]:
        """What the checkpoints' own trainings logged. Each row comes with its stage, or None if it has none."""
        return self._with_stages([*read_training_logs(self.run), *training_losses(self.run)])

    @cached_property
    def scores(self) -> list[tuple[Stage | None, Row]]:
        """The `training_logs`, and in the same form the imported scores that are joined to the run's checkpoints."""
        imported = [
            row | {"metric": score_title(row)} for row in leading_scores(imported_in(self.run).current) if row["joined"]
        ]
        return self.training_logs + self._with_stages(imported)

    def _with_stages(self, rows: list[Row]) -> list[tuple[Stage | None, Row]]:
        placed = [stage for stage in reversed(self.stages) if stage.has_axis("step") or stage.has_axis("tokens")]
        by_origin = {point.checkpoint.origin: stage for stage in placed for point in stage.points}
        by_name = {stage.points[0].checkpoint.stage: stage for stage in placed}
        return [(by_origin.get(row["origin"]) if row.get("origin") else by_name.get(row["stage"]), row) for row in rows]


def read_traces(runs: Sequence[Run], *, geometry: bool = True) -> list[Trace]:
    """Return the runs' traces of geometry, or with `geometry=False` those of every other measure.

    Within each run, the traces under the latest settings come before the superseded ones.
    """
    traces = []
    for run, name in run_names(runs).items():
        copies, newest_first = copies_in(run), reversed(every_series(run))
        pairs = [(series, points) for series in newest_first if (points := _read_points(run, series, copies, geometry))]
        latest = {series.measure: series for series, _ in reversed(pairs)}
        for series, points in sorted(pairs, key=lambda pair: (latest[pair[0].measure] != pair[0], pair[0].measure)):
            label = name + _distinguishing_settings(series, [other for other, _ in pairs]) if geometry else name
            traces.append(Trace(run, series, label, points, latest[series.measure] != series))
    return traces


def read_behaviour(runs: Sequence[Run]) -> list[Trace]:
    """Return a trace for each measure other than geometry, users' own included, under its latest settings."""
    return [trace for trace in read_traces(runs, geometry=False) if not trace.superseded]


def latest_geometry(run: Run) -> Trace:
    """Return the run's geometry under its latest settings, or raise an InputError if it has none."""
    traces = read_traces([run])
    if not traces:
        raise InputError(f"{run.path} has no geometry yet. Run `phasetrace trace` first.")
    return traces[0]


def find_point(trace: Trace, name: Checkpoint | str) -> Point | None:
    """Return a trace's point for a checkpoint, its address or its short name; or a named stage's last point."""
    wanted = name.address if isinstance(name, Checkpoint) else name
    spellings = {wanted, os.path.abspath(wanted)}  # noqa: PTH100 - a link's own name is the address
    exact = [point for point in trace.points if spellings & {point.name, point.checkpoint.address}]
    return next(reversed(exact or [point for point in trace.points if point.checkpoint.stage == wanted]), None)


def run_names(runs: Sequence[Run]) -> dict[Run, str]:
    """Return a short name for each run: as much of its path as tells it from the others."""
    names = short_names([Checkpoint(str(run.path.resolve())) for run in runs])
    return {run: names[str(run.path.resolve())] for run in runs}


def _read_points(run: Run, series: Series, copies: Copies, geometry: bool) -> list[Point]:
    """Return a series' points, or none if whether it is a geometry differs from `geometry`."""
    names, points = short_names([entry.checkpoint for entry in read_entries(run)]), {}
    for entry, key, rows in read_measurements(run, series):
        details, notes = read_details(run, key)
        kind, address = keys.builtin_kind(series.settings, details), entry.checkpoint.address
        if (kind == "geometry") != geometry:
            return []
        by_key = {(row["variant"], row["metric"]): row for row in (rows if kind else _usable_rows(rows))}
        if len(by_key) < len(rows):
            notes.append(_UNUSABLE_ROWS)
        if rows:
            points[address] = Point(run, entry, key, names[address], kind, by_key, details if kind else {}, notes)
    copies = copies.within({address: list(point.rows.values()) for address, point in points.items()})
    for address, point in points.items():
        point.stale = address in copies.stale
        start = points.get(copies.starts.get(address, ""))
        point.continues = None if start is None or start.checkpoint.address in copies.stale else start
    for point in points.values():
        # A branch from another branch's step 0 starts where that one did.
        while point.continues and point.continues.continues not in (None, point):
            point.continues = point.continues.continues
    return list(points.values())


def _usable_rows(rows: list[Row]) -> list[Row]:
    """Return a user's rows whose value is a number, with names as text and an interval only if it has both ends."""
    usable = []
    for row in rows:
        names = {part: "" if row[part] is None else str(row[part]) for part in ("variant", "metric")}
        has_interval = all(isinstance(row[end], int | float) for end in ("low", "high"))
        if isinstance(row["value"], int | float):
            usable.append(row | names if has_interval else row | names | {"low": None, "high": None})
    return usable


def _distinguishing_settings(series: Series, geometries: list[Series]) -> str:
    """Return, in brackets, the settings that tell a geometry from the others of its run."""
    settings = series.settings
    differing = [name for name in settings if any(other.settings.get(name) != settings[name] for other in geometries)]
    if "texts" in differing and len({other.settings["texts"] for other in geometries}) == len(geometries):
        differing.remove("probe")
    parts = [f"{name} {_format_setting(settings[name])}" for name in differing]
    if len({other.measure for other in geometries}) > 1:
        parts.insert(0, series.measure)
    return f" ({', '.join(parts)})" if parts else ""


def _format_setting(value: Any) -> str:
    """Return a setting as text, with each digest in it cut to six digits."""
    text = ",".join(map(str, value)) or "none" if isinstance(value, list) else str(value).lower()
    return re.sub(r"\b([0-9a-f]{6})[0-9a-f]{10}\b", r"\1", text)


def _group_points(points: list[Point], key: Callable[[Point], Any]) -> dict[Any, list[Point]]:
    groups: dict[Any, list[Point]] = {}
    for point in points:
        groups.setdefault(key(point), []).append(point)
    return groups


def _split_by_tokenizer(stage: Stage) -> list[Stage]:
    """Split a stage so that each part holds only checkpoints that were given the same token ids."""
    groups = _group_points(stage.points, lambda point: point.details.get("token_ids")).values()
    if len(groups) == 1 or not stage.has_axis("step"):
        return [stage]
    return [Stage(f"{stage.name} (tokenizer {number})", points) for number, points in enumerate(groups, 1)]


def _split_by_training(name: str, points: list[Point], starts: Mapping[str, StageStart]) -> list[Stage]:
    """Return a stage for each training, where several share one stage name, as two models' `stage1` do."""
    by_origin = _group_points(points, lambda point: point.checkpoint.origin)
    steps = [[point.checkpoint.step or 0 for point in group] for group in by_origin.values() if len(group) > 1]
    overlap = any(min(first) <= max(second) and min(second) <= max(first) for first, second in combinations(steps, 2))
    if not overlap and len(by_origin.keys() & starts.keys()) < 2:
        return [Stage(name, points)]
    owners = [
        Checkpoint(group[0].checkpoint.source if group[0].checkpoint.revision else str(PurePath(origin).parent))
        for origin, group in by_origin.items()
    ]
    names, uses = short_names(owners), Counter[str]()
    stages = []
    for owner, group in zip(owners, by_origin.values(), strict=True):
        uses[owner.address] += 1
        suffix = f" {uses[owner.address]}" if uses[owner.address] > 1 else ""
        stages.append(Stage(f"{name} ({names[owner.address]}{suffix})", group))
    return stages
