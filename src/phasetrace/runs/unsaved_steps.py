"""Steps that a training measured but did not save, copied into a run that traces its checkpoints in the same way."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from phasetrace.console import counted, log
from phasetrace.runs.lineage import owner_of
from phasetrace.runs.records import Checkpoint, Entry, Measurement, Series
from phasetrace.runs.run import Run, edit_manifest, finished_keys, measured, read_entries, store
from phasetrace.runs.storage.results import read_arrays, read_details, read_samples
from phasetrace.runs.storage.samples import SampleFile


def copy_unsaved(run: Run, traced: Sequence[Checkpoint], series: Sequence[Series]) -> None:
    """From each training all of whose saved checkpoints are `traced`, so that the trace has its whole curve."""
    for origin, checkpoint in {one.origin: one for one in traced}.items():
        training = owner_of(checkpoint)
        if training is None or training.path.resolve() == run.path.resolve():
            continue
        saved = {one.checkpoint.step: one.weights for one in read_entries(training) if one.saved}
        own = {one.checkpoint.step: one for one in read_entries(run) if one.checkpoint.origin == origin and one.saved}
        # Other weights mean a training that was done again, or checkpoints that are given other ids here.
        is_whole = all(step in own and own[step].weights == weights for step, weights in saved.items())
        found = [
            (one, _placed(entry, checkpoint), key, rows)
            for one in (series if is_whole else ())
            for entry, key, rows in measured(training, one)
            if not entry.saved
        ]
        for one, entry, key, rows in found:
            assert entry.weights
            if one.key(entry.checkpoint, entry.weights) not in finished_keys(run):
                samples = SampleFile(read_samples(training, key))
                results = read_arrays(training, key), *read_details(training, key), samples
                store(run, one, entry.checkpoint, entry.weights, Measurement(rows, *results))
        steps = {entry.checkpoint.step: entry for _, entry, _, _ in found}
        if steps or not is_whole:
            _list(run, origin, [*own.values(), *steps.values()], keep_unsaved=is_whole)
        if steps:
            log.info(
                "%s: %s taken from the training's own measurements.",
                checkpoint.stage,
                counted(len(steps), "unsaved step"),
            )


def _placed(entry: Entry, beside: Checkpoint) -> Entry:
    """Under the name and the stage that its saved neighbours have here."""
    source = f"{beside.source.rpartition('step-')[0]}step-{entry.checkpoint.step}"
    return replace(entry, checkpoint=replace(entry.checkpoint, source=source, stage=beside.stage))


def _list(run: Run, origin: str, listed: Sequence[Entry], *, keep_unsaved: bool) -> None:
    """Make these the run's entries of one training, in its place and in the order of their steps."""
    with edit_manifest(run) as content:
        before = read_entries(run)
        earlier = [one for one in before if one.checkpoint.origin == origin]
        if not keep_unsaved and all(one.saved for one in earlier):
            return
        by_step = {one.checkpoint.step or 0: one for one in [*(earlier if keep_unsaved else ()), *listed]}
        at, others = before.index(earlier[0]), [one for one in before if one.checkpoint.origin != origin]
        ordered = [*others[:at], *(by_step[step] for step in sorted(by_step)), *others[at:]]
        content["checkpoints"] = [asdict(entry) for entry in ordered]
