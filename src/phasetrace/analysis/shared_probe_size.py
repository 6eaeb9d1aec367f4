"""RankMe and alpha depend on the number of texts, so probes of different sizes are overlaid at a count they share."""

from collections.abc import Sequence

from phasetrace import keys
from phasetrace.analysis.traces import Point, Trace
from phasetrace.runs.records import Row


def common_text_count(traces: Sequence[Trace]) -> int | None:
    """Return the largest number of texts at which every checkpoint of these geometries has a RankMe.

    Return None if their probes are all of one size, or if they have no such number in common.
    """
    if len({trace.series.settings["texts"] for trace in traces}) < 2:
        return None
    counts = [
        {_probe_size(point), *point.rows_by_text_count("rankme"), *map(int, point.details.get("common_counts", {}))}
        for trace in traces
        for point in trace.measured
    ]
    return max(set.intersection(*counts), default=None)


def row_at_text_count(point: Point, metric: str, count: int | None) -> Row | None:
    """Return a geometry's row of a metric over the probe's first `count` texts, or over all of them if that is None."""
    if row := point.row(keys.at_text_count(metric, None if count == _probe_size(point) else count)):
        return row
    value = point.details.get("common_counts", {}).get(str(count), {}).get(metric)
    return None if value is None else {"value": value, "low": None, "high": None}


def _probe_size(point: Point) -> int:
    return int(point.rows[point.headline, "rankme"]["n"])
