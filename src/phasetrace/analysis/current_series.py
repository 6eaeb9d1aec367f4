"""Which of a training's series its charts show, now that some may have been superseded."""

from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, every_series, latest_series, measured

EARLIER = " (earlier settings)"


def shown_series(run: Run) -> list[tuple[str, Series]]:
    """The latest series under their measures' names, then the fullest earlier one of each that covers other steps.

    Steps that were not saved can never be measured again, so their curve must outlast a change of settings.
    """
    covered = {
        series.id: {entry.checkpoint.address for entry, _, _ in measured(run, series)} for series in every_series(run)
    }
    latest, earlier = latest_series(run), []
    for series in latest:
        own = covered.get(series.id, set())
        others = [one for one in every_series(run) if one.measure == series.measure and covered[one.id] - own]
        if others:
            earlier.append((series.measure + EARLIER, max(others, key=lambda one: len(covered[one.id]))))
    return [*((series.measure, series) for series in latest), *earlier]
