"""Give a stored geometry measurement the spectrum metrics that were added after it was made."""

from pathlib import Path

from phasetrace.errors import InputError, warn
from phasetrace.runs.records import Row
from phasetrace.runs.storage.results import read_arrays
from phasetrace.stats.geometry.metrics import SPECTRUM_METRICS, compute_metrics

# A variant's rows begin with these metrics, and the table's follow.
_LEADING = ("rankme", "alpha", "alpha_r2")


class DerivedMetrics:
    """Completes the rows of one run's geometry measurements, and remembers them.

    A metric that is undefined for a spectrum stays missing, so without that memory its arrays would be read each time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._completed: dict[tuple[str, ...], list[Row]] = {}

    def complete(self, key: str, rows: list[Row]) -> list[Row]:
        """Return the stored `rows` of the measurement with this key, with every metric of the table that is defined."""
        if (request := (key, *SPECTRUM_METRICS)) not in self._completed:
            self._completed[request] = _add_missing_metrics(self._folder, key, rows)
        return self._completed[request]


def _add_missing_metrics(folder: Path, key: str, rows: list[Row]) -> list[Row]:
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
        arrays = read_arrays(folder, key)
    except InputError as error:
        warn(f"{error} Metrics that are newer than this measurement cannot be added to its rows.")
        return rows
    order, completed = [*_LEADING, *SPECTRUM_METRICS], []
    for variant, stored in by_variant.items():
        eigenvalues, names = arrays[f"{variant}/eigenvalues"], list(stored)
        eigenvalues.flags.writeable = False
        for metric, value in compute_metrics(eigenvalues, skip=stored).items():
            previous = [name for name in order[: order.index(metric)] if name in stored][-1]
            names.insert(names.index(previous) + 1, metric)
            stored[metric] = stored["rankme"] | {"metric": metric, "value": value, "low": None, "high": None}
        completed += [stored[name] for name in names]
    return completed
