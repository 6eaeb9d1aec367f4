"""Give a stored geometry measurement the spectrum metrics that were added after it was made."""

from phasetrace.errors import InputError, warn
from phasetrace.runs.records import Row
from phasetrace.runs.storage.manifest import RunFolder
from phasetrace.runs.storage.results import read_arrays
from phasetrace.stats.geometry.metrics import SPECTRUM_METRICS, compute_metrics

# A variant's rows begin with these metrics. Those of the table follow, and then those of subsamples.
_LEADING = ("rankme", "alpha", "alpha_r2")


def add_missing_metrics(run: RunFolder, key: str, rows: list[Row]) -> list[Row]:
    """Return one `Geometry` measurement's rows, with a row added for each metric of the table that a variant lacks.

    The values come from the stored eigenvalues, which are read only if something is lacking. A new row stands where a
    fresh measurement would have it. Nothing is written.
    """
    by_variant: dict[str, dict[str, Row]] = {}
    for row in rows:
        by_variant.setdefault(row["variant"], {})[row["metric"]] = row
    if all(stored.keys() >= SPECTRUM_METRICS.keys() for stored in by_variant.values()):
        return rows
    try:
        arrays = read_arrays(run, key)
    except InputError as error:
        warn(f"{error} Metrics that are newer than this measurement cannot be added to its rows.")
        return rows
    places = {metric: place for place, metric in enumerate([*_LEADING, *SPECTRUM_METRICS])}
    completed = []
    for variant, stored in by_variant.items():
        for metric, value in compute_metrics(arrays[f"{variant}/eigenvalues"], skip=stored).items():
            stored[metric] = stored["rankme"] | {"metric": metric, "value": value, "low": None, "high": None}
        completed += sorted(stored.values(), key=lambda row: places.get(row["metric"], len(places)))
    return completed
