"""Find the checkpoints of a run that repeat another's weights, and classify each.

A stage's step 0 is the checkpoint that it started from, and the two are one point. Any other repeat is a stale copy:
its weights belong to another place in training, so it would bend a curve where nothing happened.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from phasetrace.runs.choose_original import Curve, choose_original
from phasetrace.runs.records import Entry, Row
from phasetrace.runs.run import Run, every_series, read_measurements
from phasetrace.runs.stage_starts import StageStart, read_stage_starts
from phasetrace.runs.storage.manifest import read_entries

# The curves that tell where in training some weights belong, by variant and metric.
_PLACING_CURVES = (("last", "rankme"), ("last", "alpha"), ("held-out", "loss"))


@dataclass
class Copies:
    """The checkpoints that repeat another's weights. Each mapping goes from a copy's address to its original's.

    Attributes:
        starts: The stages' steps 0, which equal the checkpoints that they started from.
        stale: The stale copies, whose weights belong to another place in training.
        partial: Those of the stale copies that share only some weight files.
        resaved: Those of the stale copies that have other files, but the very same spectrum.
        unchanged: The checkpoints that are in their right place although they equal another: a step 1 whose learning
            rate was zero, a stage of one model that differs from the last only in its tokenizer, its settings or its
            output head, or a whole series that is listed twice.
    """

    starts: dict[str, str] = field(default_factory=dict)
    stale: dict[str, str] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    resaved: set[str] = field(default_factory=set)
    unchanged: dict[str, str] = field(default_factory=dict)

    def within(self, rows: Mapping[str, Sequence[Row]]) -> "Copies":
        """Return the copies that hold in one series, given its rows by address.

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
    """Return the copies among a run's checkpoints, judged by their files and by the run's measurements."""
    curves: dict[tuple[str, str], dict[str, float]] = {}
    for series in every_series(run):
        rows = [row for _, _, part in read_measurements(run, series) for row in part]
        for key in _PLACING_CURVES:
            curve = {row["checkpoint"]: row["value"] for row in rows if (row["variant"], row["metric"]) == key}
            # Values under different settings cannot be set side by side, so the fullest series speaks for all.
            curves[key] = max(curve, curves.get(key, {}), key=len)
    rankme, *other_curves = (curves.get(key, {}) for key in _PLACING_CURVES)
    return find_copies(read_entries(run), rankme, read_stage_starts(run), other_curves)


def find_copies(
    entries: Sequence[Entry], rankme: Curve, trained: Mapping[str, StageStart], other_curves: Sequence[Curve] = ()
) -> Copies:
    """Return the copies among these checkpoints.

    Args:
        entries: The checkpoints, in the run's order.
        rankme: The last layer's RankMe by address, as far as it is known.
        trained: The starts of phasetrace's own trainings, by origin. In those, neighbours are rightly equal if the
            updates between them were skipped.
        other_curves: Further metrics by address, which help to tell the original from its copy.
    """
    curves = [{address: math.log(value) for address, value in rankme.items()}, *other_curves]
    known = [entry for entry in entries if entry.weights]
    copies = Copies()
    for checkpoint in (entry.checkpoint for entry in known):
        if checkpoint.step == 0 and checkpoint.origin in trained and (parent := trained[checkpoint.origin].parent):
            copies.starts[checkpoint.address] = parent
    whole = _groups_sharing(known, lambda entry: [_weights_identity(entry)])
    # Two texts always give a RankMe of 1.
    spectra = {address: f"{value:.12g}" for address, value in rankme.items() if value > 1.001}
    resaved = _groups_sharing(known, lambda entry: filter(None, [spectra.get(entry.checkpoint.address)]))
    others = [entry for entry in known if entry.checkpoint.origin not in trained]
    partial = [group for group in _groups_sharing(others, _shard_digests) if not _is_frozen(group, known)]
    repeated = {entry.checkpoint.address for group in (*whole, *resaved, *partial) for entry in group}
    for groups, kind in ((whole, set[str]()), (resaved, copies.resaved), (partial, copies.partial)):
        for group in groups:
            members = [entry for entry in group if entry.checkpoint.address not in copies.stale]
            if len(members) < 2:
                continue
            original = _original_in(members, known, curves, repeated)
            for entry in (member for member in members if member is not original):
                address, step = entry.checkpoint.address, entry.checkpoint.step
                if step == 0:
                    # Trainings from one initialisation each keep their own first point.
                    if original.checkpoint.step != 0 and kind is not copies.partial:
                        copies.starts.setdefault(address, original.checkpoint.address)
                elif entry.checkpoint.origin in trained and _repeats_its_predecessor(entry, group, known, trained):
                    continue
                elif step == 1 and (start := _step_zero_among(group, entry)):
                    copies.unchanged[address] = start.checkpoint.address
                elif kind is not copies.partial and _is_next_stage(entry, group, known):
                    copies.unchanged[address] = original.checkpoint.address
                else:
                    copies.stale[address] = original.checkpoint.address
                    kind.add(address)
    for address in _in_repeated_stages(copies.starts | copies.stale, known):
        copies.unchanged[address] = (copies.stale if address in copies.stale else copies.starts).pop(address)
    return copies


def _in_repeated_stages(copies: Mapping[str, str], entries: Sequence[Entry]) -> list[str]:
    """Return the addresses in stages that repeat another stage checkpoint for checkpoint.

    Each of the two curves is sound by itself.
    """
    groups = _groups_sharing(entries, lambda entry: [_stage_key(entry)])
    stages = [[entry.checkpoint.address for entry in group] for group in groups]
    repeating = [stage for stage in stages if all(address in copies for address in stage)]
    one_to_one = [stage for stage in repeating if len({copies[address] for address in stage}) == len(stage)]
    return [address for stage in one_to_one for address in stage]


def _groups_sharing(entries: Sequence[Entry], keys: Callable[[Entry], Iterable[Hashable]]) -> list[list[Entry]]:
    """Return the entries that have each key, for the keys that several have."""
    by_key: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        for key in keys(entry):
            by_key.setdefault(key, []).append(entry)
    return [group for group in by_key.values() if len(group) > 1]


def _weights_identity(entry: Entry) -> Hashable:
    assert entry.weights
    # One adapter on two bases is two models, which only the fingerprint tells apart.
    return entry.weights.fingerprint if entry.weights.adapter else frozenset(entry.weights.files.values())


def _shard_digests(entry: Entry) -> set[str]:
    """Return the digests of a checkpoint's weight files, if it has more than one."""
    return set(entry.weights.files.values()) if entry.weights and len(entry.weights.files) > 1 else set()


def _stage_key(entry: Entry) -> tuple[str, str | None]:
    return entry.checkpoint.origin, entry.checkpoint.stage


def _stage_of(entry: Entry, entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries of the same training and stage as this one, by step."""
    stage = [other for other in entries if _stage_key(other) == _stage_key(entry)]
    return sorted(stage, key=lambda other: other.checkpoint.step or 0)


def _is_frozen(holders: Sequence[Entry], entries: Sequence[Entry]) -> bool:
    """Return whether a weight file is shared as frozen tensors are: by every checkpoint of each stage with it.

    The first such stage may have trained it, and then has it in its last checkpoint alone.
    """
    addresses = {entry.checkpoint.address for entry in holders}
    first = _stage_of(holders[0], entries)
    later = holders[1:] if holders[0] is first[-1] else holders
    stages = {_stage_key(entry): entry for entry in later}.values()
    return all(other.checkpoint.address in addresses for entry in stages for other in _stage_of(entry, entries))


def _repeats_its_predecessor(
    entry: Entry, group: Sequence[Entry], entries: Sequence[Entry], trained: Mapping[str, StageStart]
) -> bool:
    """Return whether the checkpoint before this one is in the group. Before a first comes the parent."""
    addresses = [other.checkpoint.address for other in _stage_of(entry, entries)]
    before = [trained[entry.checkpoint.origin].parent, *addresses][addresses.index(entry.checkpoint.address)]
    return any(other.checkpoint.address == before for other in group)


def _is_next_stage(entry: Entry, group: Sequence[Entry], entries: Sequence[Entry]) -> bool:
    """Return whether this is a stage of one checkpoint that repeats only the weights of the entry before it."""
    before = next((before for before, after in pairwise(entries) if after is entry), None)
    if before is None or before not in group or len(_stage_of(entry, entries)) > 1:
        return False
    assert entry.weights
    assert before.weights
    return entry.weights.fingerprint != before.weights.fingerprint


def _step_zero_among(group: Sequence[Entry], entry: Entry) -> Entry | None:
    """Return the group's step 0 from the same training as this entry, if there is one."""
    starts = [other for other in group if other.checkpoint.step == 0]
    return next((other for other in starts if other.checkpoint.origin == entry.checkpoint.origin), None)


def _original_in(
    group: Sequence[Entry], entries: Sequence[Entry], curves: Sequence[Curve], repeated: Collection[str]
) -> Entry:
    """Return the member that the weights belong to: the first, unless another fits the curves clearly better."""
    # A later stage's step 0 is never the original, however the checkpoints were listed.
    candidates = [entry for entry in group if entry.checkpoint.step != 0 or _leads_its_training(entry, group)]
    first = (candidates or group)[0]
    if first.checkpoint.step is None:
        # A final model, listed before the series that it ends.
        stages = [_stage_of(entry, entries) for entry in group]
        return next((stage[-1] for stage in stages if len(stage) > 1 and stage[-1] in group), first)
    stage = {entry.checkpoint.address: entry for entry in _stage_of(first, entries)}
    members = [address for address, entry in stage.items() if entry in group]
    if stage[members[0]].checkpoint.step == 0:
        return stage[members[0]]
    return stage[choose_original(members, list(stage), curves, repeated)]


def _leads_its_training(start: Entry, group: Sequence[Entry]) -> bool:
    """Return whether this step 0 is the group's first member, and a later one is from the same training."""
    return start is group[0] and any(entry.checkpoint.origin == start.checkpoint.origin for entry in group[1:])


def _same_values(first: Sequence[Row], second: Sequence[Row]) -> bool:
    """Return whether two measurements are equal but for rounding, which differs once an adapter is merged."""
    values = {(row["variant"], row["metric"]): row["value"] for row in first}
    return len(first) == len(second) and all(
        math.isclose(values.get((row["variant"], row["metric"]), math.nan), row["value"], rel_tol=1e-4, abs_tol=1e-6)
        for row in second
    )
