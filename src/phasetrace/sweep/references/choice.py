"""Choose the reference of each checkpoint of a sweep: the run's first one, the previous one, or a named model."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.errors import InputError
from phasetrace.measures.base import Measure, requested_reference
from phasetrace.runs.records import Checkpoint, Entry
from phasetrace.runs.stage_starts import stage_starts_of
from phasetrace.sweep.planned_checkpoint import PlannedCheckpoint, locate_all

_GONE = "It has been deleted. Name another model to compare with, or use --follow, which keeps what it needs."


def unnamed_checkpoints(
    order: list[Entry], named: list[PlannedCheckpoint], wanted: list[Any], find: Callable[[Checkpoint], ModelFiles]
) -> list[PlannedCheckpoint]:
    """Return the run's checkpoints that are not named, since `first` and `previous` count those too.

    Only those that a named one may be compared with are located. A deleted one keeps its place, unless a named one's
    weights show that its folder has been trained into again.
    """
    now = {item.checkpoint.address: item.weights for item in named}
    if not {"first", "previous"} & set(map(str, wanted)):
        return []
    known = [(entry, now.get(entry.checkpoint.address)) for entry in order]
    replaced = {
        entry.checkpoint.origin for entry, new in known if new and entry.weights and new.files != entry.weights.files
    }
    order = [entry for entry in order if not (entry.is_gone() and entry.checkpoint.origin in replaced)]
    parents = {start.parent for start in stage_starts_of(item.checkpoint for item in named).values()}
    needed = [order[0]] if "first" in wanted else []
    if "previous" in wanted:
        needed += [
            entry
            for entry, after in pairwise(order)
            if after.checkpoint.address in now or entry.checkpoint.address in parents
        ]
    items = []
    for entry in (entry for entry in order if entry.checkpoint.address not in now):
        if entry in needed and not entry.is_gone():
            items += locate_all([entry.checkpoint], None, find, read_now=[entry.checkpoint])
        else:
            items.append(PlannedCheckpoint(entry.checkpoint, weights=entry.weights, error=_GONE))
    return items


def choose_references(
    measure: Measure, items: list[PlannedCheckpoint], find: Callable[[Checkpoint], ModelFiles]
) -> dict[str, PlannedCheckpoint]:
    """Return the model that a measure compares each checkpoint with, by the address of the checkpoint."""
    wanted, reference = requested_reference(measure), items[0]
    if wanted == "previous":
        if len(items) < 2:
            raise InputError("To compare each checkpoint with the previous one, name at least two checkpoints.")
        by_address = {item.checkpoint.address: item for item in items}
        starts, chosen = stage_starts_of(item.checkpoint for item in items), {}
        for previous, item in pairwise(items):
            # A branch follows its parent, and not the sibling that is listed before it.
            start = starts.get(item.checkpoint.origin) if previous.checkpoint.origin != item.checkpoint.origin else None
            chosen[item.checkpoint.address] = by_address.get((start and start.parent) or "", previous)
        return chosen
    if wanted not in ("first", None):
        checkpoint = one_checkpoint(wanted)
        (reference,) = locate_all([checkpoint], None, find, read_now=[checkpoint])
        if reference.error:
            raise InputError(f"The reference {checkpoint.address} cannot be used. {reference.error}")
    return {item.checkpoint.address: reference for item in items}
