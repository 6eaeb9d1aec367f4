"""The x axis that a report's curves share."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace.analysis.traces import Point, Stage, Trace
from phasetrace.console import amount
from phasetrace.runs.run import read_entries

_MOST_TICKS = 12


class Axis:
    """Tokens or steps on a log scale that keeps 0 in view; or, where counters restart or are missing, mere order."""

    def __init__(self, traces: Sequence[Trace], others: Sequence[Trace] = ()) -> None:
        """`others` are placed on the axis too, and need not be curves on it themselves."""

        def suits(kind: str) -> bool:
            stages = {stage.name for trace in traces for stage in trace.stages}
            placed = all(stage.has(kind) and stage.name in stages for trace in others for stage in trace.stages)
            return placed and all(_runs_on(trace, kind) for trace in traces)

        self.kind = next(filter(suits, ("tokens", "step")), "order")
        self._slots: dict[Point, int] = {}
        self._names: dict[tuple[Any, ...], str] = {}
        every = [*traces, *others]
        for run in dict.fromkeys(trace.run for trace in every):
            # In the run's own order, since its measures need not cover the same checkpoints.
            order = {entry.checkpoint.address: at for at, entry in enumerate(read_entries(run))}
            staged = [
                (stage, point)
                for trace in every
                if trace.run is run
                for stage in trace.stages
                for point in [*stage.points, *stage.stale]
                if not point.continues and (self.kind == "order" or getattr(point.checkpoint, self.kind) is not None)
            ]
            firsts = {
                name: min(order[p.checkpoint.address] for s, p in staged if s.name == name)
                for name in {s.name for s, _ in staged}
            }
            uses: dict[tuple[Any, ...], list[str]] = {}
            for stage, point in sorted(
                staged, key=lambda pair: (firsts[pair[0].name], order[pair[1].checkpoint.address])
            ):
                place, address = (stage.name, point.checkpoint.step), point.checkpoint.address
                uses[place] = list(dict.fromkeys([*uses.get(place, []), address]))
                slot = (*place, uses[place].index(address))
                self._names.setdefault(slot, _tick(stage, point, len(firsts) > 1))
                self._slots[point] = list(self._names).index(slot)

    def holds(self, point: Point) -> bool:
        return (point.continues or point) in self._slots

    def of(self, point: Point) -> float:
        point = point.continues or point
        return float(self._slots[point] if self.kind == "order" else getattr(point.checkpoint, self.kind))

    def place(self, stage: Stage, unit: str, values: Sequence[float]) -> list[float]:
        """Steps or tokens within a stage, as positions; NaN where the stage's checkpoints cannot say."""
        if unit == self.kind:
            return list(values)
        if not stage.has(unit):
            return [math.nan] * len(values)
        known = sorted((getattr(point.checkpoint, unit), self.of(point)) for point in stage.points)
        units, positions = np.array(known).T
        return [float(at) for at in np.interp(values, units, positions, left=math.nan, right=math.nan)]

    def span(self) -> tuple[float, float]:
        positions = [self.of(point) for point in self._slots]
        margin = 0.5 if self.kind == "order" else 0
        return min(positions) - margin, max(positions) + margin

    def encoding(self, field: str = "x", *, titled: bool = True) -> dict[str, Any]:
        low, high = self.span()
        scale: dict[str, Any] = {"domain": [low, high], "nice": False}
        if self.kind == "order":
            every = math.ceil(len(self._names) / _MOST_TICKS)
            ticks = {at: name for at, name in enumerate(self._names.values()) if at % every == 0}
            title = "Checkpoints, in order"
        else:
            smallest = min(position for point in self._slots if (position := self.of(point)) > 0)
            scale |= {"type": "log"} if low > 0 else {"type": "symlog", "constant": smallest / 2}
            ticks = {tick: amount(tick) for tick in _log_ticks(low, smallest, high)}  # type: ignore[misc]
            title = f"Training {'tokens' if self.kind == 'tokens' else 'step'} (log scale)"
        axis = {
            "values": list(ticks),
            "labelExpr": f"{json.dumps(list(ticks.values()))}[indexof({json.dumps(list(ticks))}, datum.value)]",
            "labelAngle": -30 if self.kind == "order" and len(ticks) > 4 else 0,
            "labelOverlap": "greedy" if self.kind != "order" else False,
            "labelFlush": False,
            "labels": titled,
            "title": title if titled else None,
            "grid": False,
        }
        return {"field": field, "type": "quantitative", "scale": scale, "axis": axis}


def _runs_on(trace: Trace, kind: str) -> bool:
    # Only a published family's token counts go on from one stage to the next.
    continuous = len(trace.stages) == 1 or (kind == "tokens" and all(p.checkpoint.revision for p in trace.points))
    return (
        continuous
        and len(trace.points) > 1
        and all(stage.has(kind) for stage in trace.stages)
        and any(getattr(point.checkpoint, kind) for point in trace.points)
    )


def _tick(stage: Stage, point: Point, staged: bool) -> str:
    if point.checkpoint.step is None:
        return stage.name if len(stage.points) == 1 else point.name
    return f"{stage.name} {amount(point.checkpoint.step)}" if staged else point.name


def _log_ticks(low: float, smallest: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(smallest)), math.floor(math.log10(high)) + 1)
    for multiples in ((1,), (1, 2, 5), range(1, 10)):
        ticks = [tick for power in decades for m in multiples if smallest <= (tick := m * 10**power) <= high]
        if len(ticks) >= 4:
            break
    return [0] * (low == 0) + (ticks if len(ticks) > 1 else sorted({smallest, high}))
