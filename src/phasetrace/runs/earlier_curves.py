"""Read the measurements and logs of weights that were replaced. They are kept, since they cannot be made again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from phasetrace.runs.records import COLUMNS, Entry, Row
from phasetrace.runs.run import Run, every_series, finished_keys, measurement_rows, read_measurements
from phasetrace.runs.storage.manifest import edit_manifest, read_earlier_entries, read_entries
from phasetrace.runs.storage.step_log import Step, read_earlier_steps, read_steps

# Unlike an accuracy, these would not agree by chance for other weights.
_IDENTIFYING_METRICS = ("rankme", "loss")
# Another device or batch size moves them by less than this.
_TOLERANCE = 1e-5


def earlier_rows(run: Run) -> list[tuple[str, Row]]:
    """Return each row of replaced weights after its curve's name, oldest first.

    A curve that the current one repeats is left out.
    """
    by_id = {series.id: series for series in every_series(run)}
    current, listed_keys = dict[tuple[str, str], list[Row]](), set[str]()
    for series in by_id.values():
        for entry, key, rows in read_measurements(run, series):
            current[series.id, entry.checkpoint.address] = rows
            listed_keys.add(key)
    named, number = list[tuple[str, Row]](), 0
    for curve in read_earlier_entries(run):
        parts = [(id, *found) for id, series in by_id.items() for found in read_measurements(run, series, curve)]
        listed_keys |= {key for _, _, key, _ in parts}
        if any(not _agree(rows, current.get((id, entry.checkpoint.address), [])) for id, entry, _, rows in parts):
            number += 1
            named += [(f"{id}-earlier-{number}", row) for id, _, _, rows in parts for row in rows]
    # The rows name their checkpoints themselves, so those that the manifest does not list are reached too.
    unlisted = []
    for key, rows in finished_keys(run).items():
        if key not in listed_keys:
            unlisted += measurement_rows(run, by_id[rows[0]["series"]], key) if rows[0]["series"] in by_id else rows
    return [(f"{row['series']}-earlier", {name: row.get(name) for name in COLUMNS}) for row in unlisted] + named


def earlier_steps(run: Run) -> Iterator[Step]:
    """Yield the logged steps that a later training replaced, each with a `series` column.

    Steps that were taken again with the same result, as after a kill, are left out.
    """
    current = {step["step"]: step for step in read_steps(run.path)}
    logs = [log for log in read_earlier_steps(run.path) if any(current.get(step["step"]) != step for step in log)]
    return (step | {"series": f"earlier-{number}"} for number, log in enumerate(logs, 1) for step in log)


def restore_unchanged(run: Run) -> None:
    """Put deleted checkpoints back on the current curve, if their neighbours were only saved again in another form."""
    current = {entry.checkpoint.address: entry for entry in read_entries(run)}
    restored: dict[str, Entry] = {}
    for curve in read_earlier_entries(run)[-1:]:
        listed = [entry for entry in curve if entry.checkpoint.address in current]
        for origin in {entry.checkpoint.origin for entry in listed}:
            entries = [entry for entry in listed if entry.checkpoint.origin == origin]
            gone = [entry for entry in entries if entry.is_gone() and current[entry.checkpoint.address].weights is None]
            if gone and _have_the_same_weights(run, [entry for entry in entries if entry not in gone]):
                restored |= {entry.checkpoint.address: entry for entry in gone}
    if restored:
        with edit_manifest(run) as manifest:
            entries = [restored.get(entry.checkpoint.address, entry) for entry in read_entries(run)]
            manifest["checkpoints"] = list(map(asdict, entries))


def _have_the_same_weights(run: Run, earlier: Sequence[Entry]) -> bool:
    """Return whether these earlier entries had the weights that their checkpoints have now.

    That is judged by their rows, since the files that they had are gone.
    """
    confirmed = set()
    for series in every_series(run):
        current = {entry.checkpoint.address: rows for entry, _, rows in read_measurements(run, series)}
        for entry, _, rows in read_measurements(run, series, earlier):
            before = [row for row in rows if row["metric"] in _IDENTIFYING_METRICS]
            after = [row for row in current.get(entry.checkpoint.address, []) if row["metric"] in _IDENTIFYING_METRICS]
            if before and after:
                if not _agree(before, after):
                    return False
                confirmed.add(entry.checkpoint.address)
    return len(confirmed) == len(earlier) > 0


def _agree(first: Sequence[Row], second: Sequence[Row]) -> bool:
    """Return whether two lists of rows have the same values, in order, but for rounding."""
    return len(first) == len(second) and all(
        row["value"] == other["value"] or math.isclose(row["value"] or 0, other["value"] or 0, rel_tol=_TOLERANCE)
        for row, other in zip(first, second, strict=True)
    )
