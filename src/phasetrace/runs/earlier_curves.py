"""Measurements and logs whose weights have been replaced. They stay in the run, since they cannot be made again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from phasetrace.runs.records import COLUMNS, Entry, Row
from phasetrace.runs.run import (
    Run,
    edit_manifest,
    entries_of,
    every_series,
    finished_keys,
    measured,
    measurement_rows,
    read_entries,
    read_manifest,
)
from phasetrace.runs.storage.step_log import Step, read_earlier_steps, read_steps

# Unlike an accuracy, these would not agree by chance for other weights.
_TELLING = ("rankme", "loss")
# Another device or batch size moves them by less than this.
_TOLERANCE = 1e-5


def earlier_rows(run: Run) -> list[tuple[str, Row]]:
    """Each row with the name of its curve, oldest first. A curve that the current one repeats is left out."""
    series, found = every_series(run), list[tuple[str, Row]]()
    current = {
        one.id: {entry.checkpoint.address: (key, rows) for entry, key, rows in measured(run, one)} for one in series
    }
    listed = {key for own in current.values() for key, _ in own.values()}
    number = 0
    for curve in map(entries_of, read_manifest(run).get("earlier", [])):
        own = [(one.id, entry, key, rows) for one in series for entry, key, rows in measured(run, one, curve)]
        listed |= {key for _, _, key, _ in own}
        if any(not _agree(rows, current[id].get(entry.checkpoint.address, ("", []))[1]) for id, entry, _, rows in own):
            number += 1
            found += [(f"{id}-earlier-{number}", row) for id, _, _, rows in own for row in rows]
    # The rows name their checkpoints themselves, so those that no list holds are reached too.
    by_id, unlisted = {one.id: one for one in series}, []
    for key, rows in finished_keys(run).items():
        if key not in listed:
            unlisted += measurement_rows(run, by_id[rows[0]["series"]], key) if rows[0]["series"] in by_id else rows
    return [(f"{row['series']}-earlier", {name: row.get(name) for name in COLUMNS}) for row in unlisted] + found


def earlier_steps(run: Run) -> Iterator[Step]:
    """With a `series` column. Steps that were taken again with the same result, as after a kill, are left out."""
    current = {step["step"]: step for step in read_steps(run.path)}
    logs = [log for log in read_earlier_steps(run.path) if any(current.get(step["step"]) != step for step in log)]
    return (step | {"series": f"earlier-{number}"} for number, log in enumerate(logs, 1) for step in log)


def restore_unchanged(run: Run) -> None:
    """Put deleted checkpoints back on the current curve if those beside them have only been saved in another form."""
    now = {entry.checkpoint.address: entry for entry in read_entries(run)}
    returning: dict[str, Entry] = {}
    for curve in map(entries_of, read_manifest(run).get("earlier", [])[-1:]):
        for origin in {entry.checkpoint.origin for entry in curve}:
            own = [one for one in curve if one.checkpoint.origin == origin and one.checkpoint.address in now]
            gone = [one for one in own if one.is_gone() and now[one.checkpoint.address].weights is None]
            if gone and _have_the_same_weights(run, [one for one in own if one not in gone]):
                returning |= {entry.checkpoint.address: entry for entry in gone}
    if returning:
        with edit_manifest(run) as content:
            content["checkpoints"] = [asdict(returning.get(one.checkpoint.address, one)) for one in read_entries(run)]


def _have_the_same_weights(run: Run, earlier: Sequence[Entry]) -> bool:
    """Judged by their rows, since the files that they had are gone."""
    confirmed = set()
    for series in every_series(run):
        now = {entry.checkpoint.address: rows for entry, _, rows in measured(run, series)}
        for entry, _, rows in measured(run, series, earlier):
            before, after = (
                [row for row in own if row["metric"] in _TELLING]
                for own in (rows, now.get(entry.checkpoint.address, []))
            )
            if before and after:
                if not _agree(before, after):
                    return False
                confirmed.add(entry.checkpoint.address)
    return len(confirmed) == len(earlier) > 0


def _agree(first: Sequence[Row], second: Sequence[Row]) -> bool:
    return len(first) == len(second) and all(
        one["value"] == other["value"] or math.isclose(one["value"] or 0, other["value"] or 0, rel_tol=_TOLERANCE)
        for one, other in zip(first, second, strict=True)
    )
