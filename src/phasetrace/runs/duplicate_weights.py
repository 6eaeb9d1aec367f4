"""Which of a run's checkpoints repeat another's weights, and what to make of each.

A stage's step 0 is the checkpoint that it started from, and the two are one point. Any other repeat is a stale copy:
its weights belong to another place in training, so it would bend a curve where nothing happened.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from phasetrace.runs.duplicate_owner import Curve, best_placed
from phasetrace.runs.records import Entry, Row
from phasetrace.runs.run import Run, every_series, measured, read_entries
from phasetrace.runs.stage_starts import StageStart, read_stage_starts

# The curves that tell where in training some weights belong, by variant and metric.
_TELLING = (("last", "rankme"), ("last", "alpha"), ("held-out", "loss"))


@dataclass
class Copies:
    """Each mapping goes from a checkpoint's address to that of the one whose weights it has.

    `starts` are the stages' steps 0. `stale` are the stale copies, among which those in `partial` share only some
    weight files, and those in `resaved` have other files but the very same spectrum. `unchanged` are in their right
    place although they equal another: a step 1 whose learning rate was zero, a stage of one model that differs from the
    last only in its tokenizer, its settings or its output head, or a whole series that is listed twice.
    """

    starts: dict[str, str] = field(default_factory=dict)
    stale: dict[str, str] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    resaved: set[str] = field(default_factory=set)
    unchanged: dict[str, str] = field(default_factory=dict)

    def within(self, rows: Mapping[str, Sequence[Row]]) -> "Copies":
        """Those that hold in one series, which has these rows by address.

        Equal spectra say nothing about the output head, and equal weights nothing about the chat template. So a step 0,
        or a copy that was saved anew, counts only where its values equal those of its original.
        """

        def repeats(address: str, original: str) -> bool:
            return address in rows and original in rows and _same_values(rows[address], rows[original])

        stale = {
            address: original
            for address, original in self.stale.items()
            if address in rows and (address not in self.resaved or repeats(address, original))
        }
        starts = {address: original for address, original in self.starts.items() if repeats(address, original)}
        return Copies(starts, stale, self.partial, self.resaved, self.unchanged)


def copies_in(run: Run) -> Copies:
    curves: dict[tuple[str, str], dict[str, float]] = {}
    for series in every_series(run):
        rows = [row for _, _, own in measured(run, series) for row in own]
        for key in _TELLING:
            found = {row["checkpoint"]: row["value"] for row in rows if (row["variant"], row["metric"]) == key}
            # Values under different settings cannot be set side by side, so the fullest series speaks for all.
            curves[key] = max(found, curves.get(key, {}), key=len)
    return find_copies(read_entries(run), curves.pop(_TELLING[0], {}), read_stage_starts(run), list(curves.values()))


def find_copies(
    entries: Sequence[Entry], rankme: Curve, trained: Mapping[str, StageStart], other_curves: Sequence[Curve] = ()
) -> Copies:
    """`entries` are in the run's order, and `rankme` holds the last layer's values by address, as far as known.

    `trained` has phasetrace's own trainings by origin. There, neighbours are equal if the updates between were skipped.
    """
    curves = [{address: math.log(value) for address, value in rankme.items()}, *other_curves]
    known = [entry for entry in entries if entry.weights]
    found = Copies()
    for checkpoint in (entry.checkpoint for entry in known):
        if checkpoint.step == 0 and checkpoint.origin in trained and (parent := trained[checkpoint.origin].parent):
            found.starts[checkpoint.address] = parent
    whole = _groups(known, lambda entry: [_all_files(entry)])
    # Two texts always give a RankMe of 1.
    spectra = {address: f"{value:.12g}" for address, value in rankme.items() if value > 1.001}
    resaved = _groups(known, lambda entry: filter(None, [spectra.get(entry.checkpoint.address)]))
    others = [entry for entry in known if entry.checkpoint.origin not in trained]
    partial = [group for group in _groups(others, _each_file) if not _is_frozen(group, known)]
    repeated = {entry.checkpoint.address for group in (*whole, *resaved, *partial) for entry in group}
    for groups, kind in ((whole, set[str]()), (resaved, found.resaved), (partial, found.partial)):
        for group in groups:
            members = [entry for entry in group if entry.checkpoint.address not in found.stale]
            if len(members) < 2:
                continue
            original = _original(members, known, curves, repeated)
            for entry in (member for member in members if member is not original):
                address, step = entry.checkpoint.address, entry.checkpoint.step
                if step == 0:
                    # Trainings from one initialisation each keep their own first point.
                    if original.checkpoint.step != 0 and kind is not found.partial:
                        found.starts.setdefault(address, original.checkpoint.address)
                elif entry.checkpoint.origin in trained and _follows_its_like(entry, group, known, trained):
                    continue
                elif step == 1 and (start := _start_among(group, entry)):
                    found.unchanged[address] = start.checkpoint.address
                elif kind is not found.partial and _is_next_stage(entry, group, known):
                    found.unchanged[address] = original.checkpoint.address
                else:
                    found.stale[address] = original.checkpoint.address
                    kind.add(address)
    for address in _whole_series(found.starts | found.stale, known):
        found.unchanged[address] = (found.stale if address in found.stale else found.starts).pop(address)
    return found


def _whole_series(copies: Mapping[str, str], entries: Sequence[Entry]) -> list[str]:
    """The addresses in stages that repeat another one checkpoint for checkpoint. Each curve is sound by itself."""
    stages: dict[tuple[str, str | None], list[str]] = {}
    for checkpoint in (entry.checkpoint for entry in entries):
        stages.setdefault((checkpoint.origin, checkpoint.stage), []).append(checkpoint.address)
    repeating = [stage for stage in stages.values() if len(stage) > 1 and all(address in copies for address in stage)]
    return [one for stage in repeating if len({copies[one] for one in stage}) == len(stage) for one in stage]


def _groups(entries: Sequence[Entry], keys: Callable[[Entry], Iterable[Hashable]]) -> list[list[Entry]]:
    """The entries that have each key, where there are several."""
    found: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        for key in keys(entry):
            found.setdefault(key, []).append(entry)
    return [group for group in found.values() if len(group) > 1]


def _all_files(entry: Entry) -> Hashable:
    assert entry.weights
    # One adapter on two bases is two models, which only the fingerprint tells apart.
    return entry.weights.fingerprint if entry.weights.adapter else frozenset(entry.weights.files.values())


def _each_file(entry: Entry) -> set[str]:
    return set(entry.weights.files.values()) if entry.weights and len(entry.weights.files) > 1 else set()


def _stage_of(entry: Entry, entries: Sequence[Entry]) -> list[Entry]:
    """The checkpoints of the same training and stage, by step."""
    place = (entry.checkpoint.origin, entry.checkpoint.stage)
    stage = [other for other in entries if (other.checkpoint.origin, other.checkpoint.stage) == place]
    return sorted(stage, key=lambda other: other.checkpoint.step or 0)


def _is_frozen(holders: Sequence[Entry], entries: Sequence[Entry]) -> bool:
    """Whether a weight file is shared as frozen tensors are: by every checkpoint of each stage that has it.

    The first such stage may have trained it, and then has it in its last checkpoint alone.
    """
    addresses = {entry.checkpoint.address for entry in holders}
    first = _stage_of(holders[0], entries)
    later = holders[1:] if holders[0] is first[-1] else holders
    stages = {(entry.checkpoint.origin, entry.checkpoint.stage): entry for entry in later}.values()
    return all(other.checkpoint.address in addresses for entry in stages for other in _stage_of(entry, entries))


def _follows_its_like(
    entry: Entry, group: Sequence[Entry], entries: Sequence[Entry], trained: Mapping[str, StageStart]
) -> bool:
    """Whether the checkpoint before it is in the group. Before a training's first comes its parent's."""
    addresses = [other.checkpoint.address for other in _stage_of(entry, entries)]
    before = [trained[entry.checkpoint.origin].parent, *addresses][addresses.index(entry.checkpoint.address)]
    return any(other.checkpoint.address == before for other in group)


def _is_next_stage(entry: Entry, group: Sequence[Entry], entries: Sequence[Entry]) -> bool:
    before = next((before for before, after in pairwise(entries) if after is entry), None)
    if before is None or before not in group or len(_stage_of(entry, entries)) > 1:
        return False
    assert entry.weights
    assert before.weights
    return entry.weights.fingerprint != before.weights.fingerprint


def _start_among(group: Sequence[Entry], entry: Entry) -> Entry | None:
    starts = [other for other in group if other.checkpoint.step == 0]
    return next((other for other in starts if other.checkpoint.origin == entry.checkpoint.origin), None)


def _original(
    group: Sequence[Entry], entries: Sequence[Entry], curves: Sequence[Curve], repeated: Collection[str]
) -> Entry:
    """The member that the weights belong to: the first, unless another fits the curves clearly better."""
    # A later stage's step 0 is never the original, however the checkpoints were listed.
    first = next((entry for entry in group if entry.checkpoint.step != 0 or _has_later(entry, group)), group[0])
    if first.checkpoint.step is None:
        # A final model, listed before the series that it ends.
        stages = [_stage_of(entry, entries) for entry in group]
        return next((stage[-1] for stage in stages if len(stage) > 1 and stage[-1] in group), first)
    stage = {entry.checkpoint.address: entry for entry in _stage_of(first, entries)}
    members = [address for address, entry in stage.items() if entry in group]
    if stage[members[0]].checkpoint.step == 0:
        return stage[members[0]]
    return stage[best_placed(members, list(stage), curves, repeated)]


def _has_later(start: Entry, group: Sequence[Entry]) -> bool:
    """Whether the group's members from this one on are all that it has, and some are of the same training."""
    return start is group[0] and any(entry.checkpoint.origin == start.checkpoint.origin for entry in group[1:])


def _same_values(first: Sequence[Row], second: Sequence[Row]) -> bool:
    """But for rounding, which differs once an adapter has been merged."""
    values = {(row["variant"], row["metric"]): row["value"] for row in first}
    return len(first) == len(second) and all(
        math.isclose(values.get((row["variant"], row["metric"]), math.nan), row["value"], rel_tol=1e-4, abs_tol=1e-6)
        for row in second
    )
