"""X axes of steps, sequences or tokens, and their ticks."""

import json
from collections.abc import Iterable, Sequence
from statistics import median

from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.stretch import Stretch


def is_log_spaced(counts: Iterable[float]) -> bool:
    """Return whether so many of these steps are early ones that only a log scale would keep them apart."""
    if len(distinct := sorted(set(counts))) < 5:
        return False
    # Pythia's double up to 512, and are even from there on.
    starts_by_doubling = len(distinct) > 10 and distinct[5] - distinct[0] < (distinct[-1] - distinct[-2]) / 10
    return median(distinct) < distinct[-1] / 8 or starts_by_doubling


def counts_axis(positions: Sequence[float], title: str, logarithmic: bool) -> vl.Spec:
    """Return the encoding of an x axis that spans these positions."""
    scale: vl.Spec = {"domain": [min(positions), max(positions)], "nice": False}
    labels = {"grid": False, "labelExpr": "replace(format(datum.value, '~s'), 'G', 'B')"}
    axis: vl.Spec = {"title": title, "tickCount": 5, "tickMinStep": 1, **labels}
    if logarithmic:
        smallest = min(filter(None, positions))
        scale |= {"type": "symlog", "constant": smallest / 2}
        ticks = [0, *(10**power for power in range(16) if smallest <= 10**power <= max(positions))]
        axis = {"title": f"{title} (log scale)", "values": ticks, **labels}
    return {"field": "x", "type": "quantitative", "scale": scale, "axis": axis}


def stretched_counts_axis(stretch: Stretch, title: str) -> vl.Spec:
    """Return the encoding of a stretched x axis. A short stage's end is labelled with its own length, as in `+6.4k`."""
    ticks = [(stretch(count), short_count(count)) for count in (stretch.low, stretch.stages[0][0])]
    ticks += [(stretch(end), f"+{short_count(end - start)}") for start, end in stretch.stages]
    halfway = float(f"{(stretch.low + stretch.stages[0][0]) / 2:.1g}")
    ticks += [(stretch(count), short_count(count)) for count in (stretch.high, halfway) if count >= stretch.low]
    axis = tick_labels(spaced_ticks(ticks, 0.12)) | {"title": f"{title}, with short branches stretched"}
    return {"field": "x", "type": "quantitative", "scale": {"domain": [0, 1], "nice": False}, "axis": axis}


def short_count(count: float, digits: int = 3) -> str:
    """Format a count for a tick, as in `512`, `6.4k`, `2.1M` and `300B`."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= unit * 0.9995:
            return f"{count / unit:.{digits}g}{suffix}"
    return f"{count:g}"


def spaced_ticks(ticks: Iterable[tuple[float, str]], gap: float) -> dict[float, str]:
    """Return those of the ticks that lie at least `gap` from all that were listed before them, from left to right."""
    kept: dict[float, str] = {}
    for position, label in ticks:
        if all(abs(position - other) >= gap for other in kept):
            kept[position] = label
    return dict(sorted(kept.items()))


def tick_labels(ticks: dict[float, str]) -> vl.Spec:
    """Return the part of an axis that puts these labels at these positions."""
    labels = f"{json.dumps(list(ticks.values()))}[indexof({json.dumps(list(ticks))}, datum.value)]"
    return {"values": list(ticks), "labelExpr": labels, "grid": False}
