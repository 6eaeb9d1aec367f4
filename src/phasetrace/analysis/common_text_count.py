"""RankMe and alpha depend on the number of texts, so probes of different sizes are overlaid at a shared count."""

from collections.abc import Sequence

from phasetrace.analysis.traces import Point, Trace
from phasetrace.runs.records import Row


def shared_count(traces: Sequence[Trace]) -> int | None:
    """The largest number of texts at which every point has a RankMe. None if the sizes are equal, or there is none."""
    if len({trace.series.settings["texts"] for trace in traces}) < 2:
        return None
    return max(set.intersection(*(_counts(point) for trace in traces for point in trace.measured)), default=None)


def row_at(point: Point, metric: str, count: int | None) -> Row | None:
    """The value over the probe's first `count` texts, or over all of them."""
    if count in (None, _size(point)):
        return point.row(metric)
    if row := point.row(f"{metric}@{count}"):
        return row
    value = point.details.get("common_counts", {}).get(str(count), {}).get(metric)
    return None if value is None else {"value": value, "low": None, "high": None}


def _size(point: Point) -> int:
    return int(point.rows[point.headline, "rankme"]["n"])


def _counts(point: Point) -> set[int]:
    parts = [metric for variant, metric in point.rows if variant == point.headline and metric.startswith("rankme@")]
    stored = [*(metric.removeprefix("rankme@") for metric in parts), *point.details.get("common_counts", {})]
    return {_size(point), *map(int, stored)}
