"""Copy the steps that a training measured but did not save into a run that traces its checkpoints the same way."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from phasetrace.console import log, plural
from phasetrace.runs.lineage import training_that_saved
from phasetrace.runs.records import Checkpoint, Entry, Measurement, Row, Series
from phasetrace.runs.run import Run, finished_keys, read_measurements, store_measurement
from phasetrace.runs.storage.manifest import edit_manifest, read_entries
from phasetrace.runs.storage.results import read_arrays, read_details, read_samples
from phasetrace.runs.storage.samples import SampleFile


def copy_unsaved_steps(run: Run, traced: Sequence[Checkpoint], all_series: Sequence[Series]) -> None:
    """Copy the measurements of unsaved steps from each training all of whose saved checkpoints are `traced`.

    Only the given series are copied. The run then has those trainings' whole curves.
    """
    for origin, checkpoint in {checkpoint.origin: checkpoint for checkpoint in traced}.items():
        training = training_that_saved(checkpoint)
        if training is None or training.path.resolve() == run.path.resolve():
            continue
        here = [entry for entry in read_entries(run) if entry.checkpoint.origin == origin and entry.saved]
        # Other weights mean a training that was done again, or checkpoints that are given other token ids here.
        weights = {entry.checkpoint.step: entry.weights for entry in here}
        saved = {entry.checkpoint.step: entry.weights for entry in read_entries(training) if entry.saved}
        is_whole = saved.items() <= weights.items()
        copied: dict[int | None, Entry] = {}
        for series in all_series if is_whole else ():
            for entry, key, rows in read_measurements(training, series):
                if not entry.saved:
                    entry = _renamed_like(entry, checkpoint)
                    copied[entry.checkpoint.step] = entry
                    assert entry.weights
                    if series.key(entry.checkpoint, entry.weights) not in finished_keys(run):
                        measurement = read_measurement(training, key, rows)
                        store_measurement(run, series, entry.checkpoint, entry.weights, measurement)
        if copied or not is_whole:
            _set_entries(run, origin, [*here, *copied.values()], keep_unsaved=is_whole)
        if copied:
            count = plural(len(copied), "unsaved step")
            log.info("%s: %s taken from the training's own measurements.", checkpoint.stage, count)


def read_measurement(run: Run, key: str, rows: list[Row]) -> Measurement:
    """Return the whole of a stored measurement, given its key and its rows."""
    arrays = read_arrays(run, key) if (run.path / "arrays" / f"{key}.safetensors").exists() else {}
    return Measurement(rows, arrays, *read_details(run, key), SampleFile(read_samples(run, key)))


def _renamed_like(entry: Entry, neighbour: Checkpoint) -> Entry:
    """Return the entry with the path and the stage that its saved neighbour has in the tracing run."""
    source = f"{neighbour.source.rpartition('step-')[0]}step-{entry.checkpoint.step}"
    return replace(entry, checkpoint=replace(entry.checkpoint, source=source, stage=neighbour.stage))


def _set_entries(run: Run, origin: str, entries: Sequence[Entry], *, keep_unsaved: bool) -> None:
    """Make these the run's entries of one training, where that stands in the list, in the order of their steps."""
    with edit_manifest(run) as manifest:
        before = read_entries(run)
        earlier = [entry for entry in before if entry.checkpoint.origin == origin]
        if not keep_unsaved and all(entry.saved for entry in earlier):
            return
        by_step = {entry.checkpoint.step or 0: entry for entry in [*(earlier if keep_unsaved else ()), *entries]}
        place = before.index(earlier[0])
        others = [entry for entry in before if entry.checkpoint.origin != origin]
        ordered = [*others[:place], *(by_step[step] for step in sorted(by_step)), *others[place:]]
        manifest["checkpoints"] = [asdict(entry) for entry in ordered]
