"""The x axis that the curves of a report share: tokens, steps, or the order of the checkpoints."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace.analysis.traces import Point, Stage, Trace
from phasetrace.console import amount
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import read_entries

_MOST_TICKS = 12


class TrainingAxis:
    """Tokens or steps on a log scale that keeps 0 in view; or plain order, where those restart or are missing.

    Args:
        traces: The traces that decide the kind of axis. Each must form a curve on it.
        others: Traces that are placed on the axis too, which may have a single checkpoint.

    Attributes:
        kind: `tokens`, `step` or `order`.
    """

    def __init__(self, traces: Sequence[Trace], others: Sequence[Trace] = ()) -> None:
        self.kind = next((kind for kind in ("tokens", "step") if _suits(kind, traces, others)), "order")
        self._slots: dict[Point, int] = {}
        self._labels: dict[tuple[Any, ...], str] = {}
        every = [*traces, *others]
        for run in dict.fromkeys(trace.run for trace in every):
            self._add_run(run, [stage for trace in every if trace.run is run for stage in trace.stages])

    def holds(self, point: Point) -> bool:
        """Return whether a point has a position on the axis."""
        return (point.continues or point) in self._slots

    def position(self, point: Point) -> float:
        """Return a point's position. A stage's step 0 lies where the checkpoint that it started from does."""
        point = point.continues or point
        return float(self._slots[point] if self.kind == "order" else getattr(point.checkpoint, self.kind))

    def positions(self, stage: Stage, unit: str, values: Sequence[float]) -> list[float]:
        """Return the positions of steps or token counts within a stage, with NaN where its checkpoints cannot say."""
        if unit == self.kind:
            return list(values)
        if not stage.has_axis(unit):
            return [math.nan] * len(values)
        known = np.array(sorted((getattr(point.checkpoint, unit), self.position(point)) for point in stage.points))
        return [float(x) for x in np.interp(values, known[:, 0], known[:, 1], left=math.nan, right=math.nan)]

    def span(self) -> tuple[float, float]:
        """Return the two ends of the axis."""
        positions, margin = [self.position(point) for point in self._slots], 0.5 if self.kind == "order" else 0
        return min(positions) - margin, max(positions) + margin

    def encoding(self, *, labelled: bool = True) -> dict[str, Any]:
        """Return the Vega-Lite encoding of the field `x`. Of stacked panels, only the lowest is `labelled`."""
        low, high = self.span()
        scale: dict[str, Any] = {"domain": [low, high], "nice": False}
        ticks: dict[float, str]
        if self.kind == "order":
            stride = math.ceil(len(self._labels) / _MOST_TICKS)
            ticks = {slot: label for slot, label in enumerate(self._labels.values()) if slot % stride == 0}
            title = "Checkpoints, in order"
        else:
            smallest = min(position for point in self._slots if (position := self.position(point)) > 0)
            scale |= {"type": "log"} if low > 0 else {"type": "symlog", "constant": smallest / 2}
            ticks = {tick: amount(tick) for tick in [*([] if low > 0 else [0]), *_log_ticks(smallest, high)]}
            title = f"Training {self.kind} (log scale)"
        axis = {
            "values": list(ticks),
            "labelExpr": f"{json.dumps(list(ticks.values()))}[indexof({json.dumps(list(ticks))}, datum.value)]",
            "labelAngle": -30 if self.kind == "order" and len(ticks) > 4 else 0,
            "labelOverlap": "greedy" if self.kind != "order" else False,
            "labelFlush": False,
            "labels": labelled,
            "title": title if labelled else None,
            "grid": False,
        }
        return {"field": "x", "type": "quantitative", "scale": scale, "axis": axis}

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
