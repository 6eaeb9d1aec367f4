"""The x axis that the curves of a report share: tokens, steps, or the order of the checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace.analysis.traces import Point, Stage, Trace
from phasetrace.console import amount
from phasetrace.report.charts.count_axes import spaced_ticks, tick_labels
from phasetrace.report.charts.stretch import Stretch
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS

_MOST_TICKS = 12


class TrainingAxis:
    """Tokens or steps on a log scale that keeps 0 in view; or plain order, where those restart or are missing.

    Args:
        traces: The traces that decide the kind of axis. Each must form a curve on it.
        others: Traces that are placed on the axis too, which may have a single checkpoint.

    Attributes:
        kind: `tokens`, `step` or `order`.
        stretch: What widens the stages that would be too short to see. If there are any, positions run from 0 to 1.
    """

    def __init__(self, traces: Sequence[Trace], others: Sequence[Trace] = ()) -> None:
        self.kind = next((kind for kind in ("tokens", "step") if _suits(kind, traces, others)), "order")
        self._slots: dict[Point, int] = {}
        self._labels: dict[tuple[Any, ...], str] = {}
        every = [*traces, *others]
        for run in dict.fromkeys(trace.run for trace in every):
            self._add_run(run, [stage for trace in every if trace.run is run for stage in trace.stages])
        places = [self._place(point) for point in self._slots]
        margin = 0.5 if self.kind == "order" else 0
        self._low, self._high = min(places) - margin, max(places) + margin
        self._smallest = min(filter(None, places), default=1)
        stages = [span for trace in traces for span in self._later_stages(trace)]
        self.stretch = Stretch(self._scaled(self._low), self._scaled(self._high), stages)

    def holds(self, point: Point) -> bool:
        """Return whether a point has a position on the axis."""
        return (point.continues or point) in self._slots

    def position(self, point: Point) -> float:
        """Return a point's position. A stage's step 0 lies where the checkpoint that it started from does."""
        return self._position(self._place(point))

    def positions(self, stage: Stage, unit: str, values: Sequence[float]) -> list[float]:
        """Return the positions of steps or token counts within a stage, with NaN where its checkpoints cannot say."""
        if unit == self.kind:
            return list(map(self._position, values))
        if not stage.has_axis(unit):
            return [math.nan] * len(values)
        known = np.array(sorted((getattr(point.checkpoint, unit), self._place(point)) for point in stage.points))
        places = np.interp(values, known[:, 0], known[:, 1], left=math.nan, right=math.nan)
        return list(map(self._position, places.tolist()))

    def span(self) -> tuple[float, float]:
        """Return the two ends of the axis."""
        return self._position(self._low), self._position(self._high)

    def encoding(self, *, labelled: bool = True) -> dict[str, Any]:
        """Return the Vega-Lite encoding of the field `x`. Of stacked panels, only the lowest is `labelled`."""
        scale: dict[str, Any] = {"domain": list(self.span()), "nice": False}
        names: dict[float, str]
        if self.kind == "order":
            names, title = dict(enumerate(self._labels.values())), "Checkpoints, in order"
            regular = list(names)[:: math.ceil(len(names) / _MOST_TICKS)]
        else:
            regular = [*([] if self._low > 0 else [0]), *_log_ticks(self._smallest, self._high)]
            names = {place: amount(place) for place in [*regular, *map(self._place, self._slots)]}
            title = f"Training {self.kind} (log scale)"
        if self.stretch.stages:
            ends = [place for place in names if any(self._scaled(place) in stage for stage in self.stretch.stages)]
            for start, end in self.stretch.stages if self.kind != "order" else ():
                first, last = (next(place for place in ends if self._scaled(place) == each) for each in (start, end))
                names[last] = f"+{amount(last - first)}"
            ticks = spaced_ticks([(self._position(place), names[place]) for place in [*ends, *regular]], 0.07)
            title += ", with short stages stretched"
        else:
            ticks = {place: names[place] for place in regular}
            if self.kind != "order":
                scale |= {"type": "log"} if self._low > 0 else {"type": "symlog", "constant": self._smallest / 2}
        axis = tick_labels(ticks) | {
            "labelAngle": -30 if self.kind == "order" and len(ticks) > 4 else 0,
            "labelOverlap": "greedy" if self.kind != "order" else False,
            "labelFlush": False,
            "labels": labelled,
            "title": title if labelled else None,
        }
        return {"field": "x", "type": "quantitative", "scale": scale, "axis": axis}

    def _place(self, point: Point) -> float:
        """Return a point's slot, step or count of tokens."""
        point = point.continues or point
        return float(self._slots[point] if self.kind == "order" else getattr(point.checkpoint, self.kind))

    def _scaled(self, place: float) -> float:
        """Return a place on the scale that the axis has before it is stretched."""
        if self.kind == "order":
            return place
        return math.log1p(2 * max(place, 0) / self._smallest)

    def _position(self, place: float) -> float:
        return self.stretch(self._scaled(place)) if self.stretch.stages else place

    def _later_stages(self, trace: Trace) -> list[tuple[float, float]]:
        """Return where each stage but the first starts and ends, unless all are short. Each starts at another's end."""
        placed = [sorted(map(self._place, filter(self.holds, stage.points))) for stage in trace.stages]
        placed = [places for places in placed if places]
        if max(map(len, placed), default=0) < MIN_CHECKPOINTS:
            return []
        spans = []
        for places in placed[1:]:
            before = [other[-1] for other in placed if other is not places and other[-1] <= places[0]]
            spans.append((self._scaled(max(before, default=places[0])), self._scaled(places[-1])))
        return spans

    def _add_run(self, run: Run, stages: list[Stage]) -> None:
        """Give each checkpoint of a run a slot, which it shares with other runs' checkpoints of that stage and step."""
        # The run's own order decides, since its measures need not cover the same checkpoints.
        order = {entry.checkpoint.address: index for index, entry in enumerate(read_entries(run))}
        placed = [(stage, point) for stage in stages for point in [*stage.points, *stage.stale] if not point.continues]
        placed = [pair for pair in placed if self.kind == "order" or getattr(pair[1].checkpoint, self.kind) is not None]
        placed.sort(key=lambda pair: order[pair[1].checkpoint.address])
        names = list(dict.fromkeys(stage.name for stage, _ in placed))
        addresses: dict[tuple[str, int | None], dict[str, int]] = {}
        for stage, point in sorted(placed, key=lambda pair: names.index(pair[0].name)):
            at_step = addresses.setdefault((stage.name, point.checkpoint.step), {})
            slot = (stage.name, point.checkpoint.step, at_step.setdefault(point.checkpoint.address, len(at_step)))
            self._labels.setdefault(slot, _tick_label(stage, point, several_stages=len(names) > 1))
            self._slots[point] = list(self._labels).index(slot)


def _suits(kind: str, traces: Sequence[Trace], others: Sequence[Trace]) -> bool:
    """Return whether `tokens` or `step` makes a curve of each of `traces`, and has a place for all `others`."""
    for trace in traces:
        is_published = all(point.checkpoint.revision for point in trace.points)
        # Only a published family's token counts go on from one stage to the next.
        continuous = len(trace.stages) == 1 or (kind == "tokens" and is_published)
        if not (
            continuous and len(trace.points) > 1 and any(getattr(point.checkpoint, kind) for point in trace.points)
        ):
            return False
    names = {stage.name for trace in traces for stage in trace.stages}
    return all(stage.has_axis(kind) and stage.name in names for trace in [*traces, *others] for stage in trace.stages)


def _tick_label(stage: Stage, point: Point, *, several_stages: bool) -> str:
    if point.checkpoint.step is None:
        return stage.name if len(stage.points) == 1 else point.name
    return f"{stage.name} {amount(point.checkpoint.step)}" if several_stages else point.name


def _log_ticks(smallest: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(smallest)), math.floor(math.log10(high)) + 1)
    for multiples in ((1,), (1, 2, 5), range(1, 10)):
        ticks = [tick for power in decades for m in multiples if smallest <= (tick := m * 10**power) <= high]
        if len(ticks) >= 4:
            break
    return ticks if len(ticks) > 1 else sorted({smallest, high})
