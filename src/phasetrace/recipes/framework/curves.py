"""A run's rows as curves, and several seeds' curves as one line of a figure."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.console import number
from phasetrace.errors import PhasetraceError
from phasetrace.runs.claims import Line
from phasetrace.runs.lineage import before_start
from phasetrace.runs.run import Run, read_entries, training_of


@dataclass(frozen=True)
class Results:
    """A finished run's rows, by measure, variant and metric, at each checkpoint. What is absent or stale is NaN.

    `seen` counts sequences from the start of the first ancestor.
    """

    steps: list[int]
    seen: list[int]
    tokens: list[int]
    values: dict[tuple[str, str, str], list[float]]

    @classmethod
    def of(cls, run: Run) -> "Results":
        if failures := run.failures():
            address, reason = next(iter(failures.items()))
            raise PhasetraceError(f"No verdict is given from a part of the data, and {address} failed: {reason}")
        rows = [row for row in run.rows() if row["measure"] != "training"]
        addresses = {row["checkpoint"] for row in rows}
        measured = [one for one in read_entries(run) if one.checkpoint.address in addresses]
        places = {one.checkpoint.address: at for at, one in enumerate(measured)}
        values: dict[tuple[str, str, str], list[float]] = {}
        for row in rows:
            own = values.setdefault((row["measure"], row["variant"], row["metric"]), [math.nan] * len(places))
            own[places[row["checkpoint"]]] = math.nan if row.get("stale") else row["value"]
        earlier = before_start(run)["sequences"] if training_of(run) else 0
        steps, tokens = ([getattr(one.checkpoint, name) or 0 for one in measured] for name in ("step", "tokens"))
        return cls(steps, [(earlier or 0) + (one.sequences or 0) for one in measured], tokens, values)

    def curve(self, variant: str, metric: str = "accuracy", measure: str = "accuracy") -> list[float]:
        return self.values.get((measure, variant, metric), [math.nan] * len(self.steps))

    def last(self, variant: str, metric: str = "accuracy", measure: str = "accuracy") -> float:
        return self.curve(variant, metric, measure)[-1]


def lasts(runs: Iterable[Results], *key: str) -> list[float]:
    return [one.last(*key) for one in runs]


def line(name: str, x: Iterable[float], curves: Any, *, guide: bool = False, dots: bool = False) -> Line:
    """The median of several curves, in a band from the lowest to the highest. Places with no value are left out."""
    table, places = np.atleast_2d(np.asarray(curves, float)), np.array(list(x), float)
    known = np.isfinite(table).any(axis=0)
    if not known.any():
        return Line(name, [], [])
    middle, low, high = np.nanquantile(table[:, known], [0.5, 0, 1], axis=0).tolist()
    low, high = (low, high) if len(table) > 1 else (None, None)
    return Line(name, places[known].tolist(), middle, low, high, guide, dots)


def over_sequences(name: str, runs: Sequence[Results], *key: str, **style: bool) -> Line:
    return line(name, runs[0].seen, [one.curve(*key) for one in runs], **style)


def each_of(values: Iterable[float]) -> str:
    """Every seed's value, and not a summary that could hide one."""
    return ", ".join("none" if math.isnan(value) else number(value) for value in values)
