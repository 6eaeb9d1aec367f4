"""A run's measurements, read into the curves that everything else here works from."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import PurePath
from typing import Any

from phasetrace.analysis.losses import training_losses
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.duplicate_weights import Copies, copies_in
from phasetrace.runs.records import Checkpoint, Entry, Row, Series
from phasetrace.runs.run import Run, every_series, measured, read_entries
from phasetrace.runs.stage_starts import StageStart, read_stage_starts
from phasetrace.runs.storage.results import read_arrays, read_details, read_stored_scores
from phasetrace.stats.geometry.intervals import Spread


@dataclass(eq=False)
class Point:
    """One checkpoint's measurement.

    `stale` says that its weights belong to another checkpoint. A stage's step 0 `continues` the point that the stage
    started from, and is drawn in that one's place.
    """

    run: Run
    entry: Entry
    key: str
    name: str
    rows: dict[tuple[str, str], Row]
    details: dict[str, Any]
    notes: list[str]
    stale: bool = False
    continues: "Point | None" = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.entry.checkpoint

    @property
    def headline(self) -> str:
        return str(self.details["headline"])

    def about(self, variant: str | None = None) -> dict[str, Any]:
        return dict(self.details["variants"][variant or self.headline])

    def row(self, metric: str, variant: str | None = None) -> Row | None:
        return self.rows.get((variant or self.headline, metric))

    def value(self, metric: str, variant: str | None = None) -> float | None:
        return row["value"] if (row := self.row(metric, variant)) else None

    @property
    def rankme(self) -> float:
        return float(self.rows[self.headline, "rankme"]["value"])

    @property
    def alpha_window(self) -> tuple[int, ...] | None:
        return tuple(fit["window"]) if (fit := self.about()["fit"]) else None

    def array(self, name: str) -> Any:
        return read_arrays(self.run, self.key).get(f"{self.headline}/{name}")

    def spread(self, metric: str) -> Spread | None:
        errors = self.array(f"{metric}_errors")
        return None if errors is None else Spread(errors, self.about()["freedom"])


@dataclass(eq=False)
class Stage:
    """Checkpoints that follow one another in training. Its `stale` copies are drawn, and count for nothing.

    `parent` is the point that it started from and `from_init` whether it started untrained, as far as they are known.
    """

    name: str
    points: list[Point]
    stale: list[Point] = field(default_factory=list)
    parent: Point | None = None
    from_init: bool | None = None

    def has(self, axis: str) -> bool:
        values = [getattr(point.checkpoint, axis) for point in self.points]
        return None not in values and len(set(values)) == len(values)


@dataclass(eq=False)
class Trace:
    """One series in one run. `superseded` says that the measure has later settings."""

    run: Run
    series: Series
    label: str
    measured: list[Point]
    superseded: bool

    @cached_property
    def points(self) -> list[Point]:
        """Each set of weights once, in its own place."""
        return [point for point in self.listed if not point.stale] or self.listed

    @cached_property
    def listed(self) -> list[Point]:
        """The rows of a table: a stage's step 0 is left to the checkpoint that it continues."""
        return [point for point in self.measured if point.continues not in self.measured]

    @cached_property
    def stages(self) -> list[Stage]:
        named: dict[str, list[Point]] = {}
        for point in self.measured:
            named.setdefault(point.checkpoint.stage or "checkpoints", []).append(point)
        trained, by_address = read_stage_starts(self.run), {point.checkpoint.address: point for point in self.points}
        stages = [stage for name, points in named.items() for stage in _unmixed(name, points, trained)]
        stages = [part for stage in stages for part in _by_tokenizer(stage)]
        for stage in stages:
            stage.stale = [point for point in stage.points if point.stale]
            stage.points = [point for point in stage.points if not point.stale]
            if stage.points:
                beginning = trained.get(stage.points[0].checkpoint.origin, StageStart(None, None))
                stage.parent = stage.points[0].continues or by_address.get(beginning.parent or "")
                stage.from_init = beginning.from_init
        return [stage for stage in stages if not all(point.continues for point in stage.points)]

    @cached_property
    def scores(self) -> list[tuple[Stage | None, Row]]:
        """Each imported score with its stage. One that names none belongs to the first that has steps."""
        stepped = [stage for stage in reversed(self.stages) if stage.has("step")]
        by_origin = {point.checkpoint.origin: stage for stage in stepped for point in stage.points}
        by_name = {name: stage for stage in stepped for name in (None, stage.points[0].checkpoint.stage)}
        return [
            (by_origin.get(row["origin"]) if row.get("origin") else by_name.get(row["stage"]), row)
            for row in [*read_stored_scores(self.run), *training_losses(self.run)]
        ]


def read_traces(runs: Sequence[Run], *, geometry: bool = True) -> list[Trace]:
    """Each run's current series, then its earlier ones: those of geometry, or else all others."""
    names = short_names([Checkpoint(str(run.path.resolve())) for run in runs])
    traces = []
    for run in runs:
        copies, newest_first = copies_in(run), reversed(every_series(run))
        found = [(series, points) for series in newest_first if (points := _points(run, series, copies, geometry))]
        latest = {series.measure: series for series, _ in reversed(found)}
        for series, points in sorted(found, key=lambda pair: (latest[pair[0].measure] != pair[0], pair[0].measure)):
            label = names[str(run.path.resolve())] + _differences(series, [other for other, _ in found])
            traces.append(Trace(run, series, label, points, latest[series.measure] != series))
    return traces


def _points(run: Run, series: Series, copies: Copies, geometry: bool) -> list[Point]:
    everything = read_entries(run)
    names = short_names([entry.checkpoint for entry in everything])
    points = []
    for entry, key, rows in measured(run, series):
        details, notes = read_details(run, key)
        if ("headline" in details) != geometry:
            return []
        if rows:
            by_name = {(row["variant"], row["metric"]): row for row in rows}
            points.append(Point(run, entry, key, names[entry.checkpoint.address], by_name, details, notes))
    by_address = {point.checkpoint.address: point for point in points}
    copies = copies.within({address: list(point.rows.values()) for address, point in by_address.items()})
    for address, point in by_address.items():
        point.stale = address in copies.stale
        start = by_address.get(copies.starts.get(address, ""))
        point.continues = None if start is None or start.checkpoint.address in copies.stale else start
    for point in points:
        # A branch from another branch's step 0 starts where that one did.
        while point.continues and point.continues.continues not in (None, point):
            point.continues = point.continues.continues
    return points


def _differences(series: Series, everything: list[Series]) -> str:
    """The settings that tell a series from the others of its run."""
    differing = [
        name for name in series.settings if any(o.settings.get(name) != series.settings[name] for o in everything)
    ]
    if "texts" in differing and len({one.settings.get("texts") for one in everything}) == len(everything):
        differing.remove("probe")
    parts = [f"{name} {_setting(series.settings[name])}" for name in differing]
    if len({one.measure for one in everything}) > 1:
        parts.insert(0, series.measure)
    return f" ({', '.join(parts)})" if parts else ""


def _setting(value: Any) -> str:
    text = ",".join(map(str, value)) or "none" if isinstance(value, list) else str(value).lower()
    return re.sub(r"\b([0-9a-f]{6})[0-9a-f]{10}\b", r"\1", text)


def _by_tokenizer(stage: Stage) -> list[Stage]:
    """A curve holds only checkpoints that were given the same ids."""
    by_ids: dict[str | None, list[Point]] = {}
    for point in stage.points:
        by_ids.setdefault(point.details.get("token_ids"), []).append(point)
    if len(by_ids) == 1 or not stage.has("step"):
        return [stage]
    return [Stage(f"{stage.name} (tokenizer {at})", points) for at, points in enumerate(by_ids.values(), 1)]


def _unmixed(name: str, points: list[Point], trained: Mapping[str, StageStart]) -> list[Stage]:
    """Two trainings under one stage name, such as two models' `stage1`, are two curves."""
    by_origin: dict[str, list[Point]] = {}
    for point in points:
        by_origin.setdefault(point.checkpoint.origin, []).append(point)
    steps = [[point.checkpoint.step or 0 for point in group] for group in by_origin.values() if len(group) > 1]
    overlap = any(min(one) <= max(other) and min(other) <= max(one) for one, other in combinations(steps, 2))
    if not overlap and len(by_origin.keys() & trained.keys()) < 2:
        return [Stage(name, points)]
    owners = [
        Checkpoint(g[0].checkpoint.source if g[0].checkpoint.revision else str(PurePath(o).parent))
        for o, g in by_origin.items()
    ]
    names, uses = short_names(owners), Counter[str]()
    stages = []
    for owner, group in zip(owners, by_origin.values(), strict=True):
        uses[owner.address] += 1
        suffix = f" {uses[owner.address]}" if uses[owner.address] > 1 else ""
        stages.append(Stage(f"{name} ({names[owner.address]}{suffix})", group))
    return stages
