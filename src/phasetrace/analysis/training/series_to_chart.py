"""Chooses which series of a training its charts show, where a measure's settings changed along the way."""

from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, every_series, latest_series, read_measurements

EARLIER = " (earlier settings)"


def series_to_show(run: Run) -> dict[str, Series]:
    """Return each measure's latest series under the measure's name, and then some earlier ones under a marked name.

    An earlier series is shown if it is the fullest of those that cover steps which the latest lacks. Steps that were
    not saved can never be measured again, so their curve must outlast a change of settings.
    """
    every = every_series(run)
    covered = {
        series.id: {entry.checkpoint.address for entry, _, _ in read_measurements(run, series)} for series in every
    }
    shown = {series.measure: series for series in latest_series(run)}
    for measure, latest in list(shown.items()):
        latest_covers = covered.get(latest.id, set())
        if earlier := [series for series in every if series.measure == measure and covered[series.id] - latest_covers]:
            shown[measure + EARLIER] = max(earlier, key=lambda series: len(covered[series.id]))
    return shown
