"""Keep references in the run while a training goes on, since its first or previous weights may soon be nowhere else."""

import shutil
from functools import partial
from pathlib import Path

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.checkpoints.series import ModelSource, one_checkpoint
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.base import Measure, requested_reference
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.models.device_memory import release_memory
from phasetrace.models.from_files import load_checkpoint
from phasetrace.runs.records import Entry, Series, Weights
from phasetrace.runs.run import Run, finished_keys
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.runs.storage.results import read_details
from phasetrace.sweep.shared_tokenization import SharedFormat, format_for_other_model
from phasetrace.sweep.store import (
    REFERENCE_WEIGHTS,
    LoadedCheckpoint,
    SavedCheckpoint,
    measure_and_store,
    save_reference,
)


def named_reference_weights(source: ModelSource) -> Weights:
    """Return the digests of the files of a model that is named as a reference."""
    checkpoint = one_checkpoint(source)
    try:
        return locate(checkpoint, LoadOptions()).weights()
    except CheckpointError as error:
        raise InputError(f"The reference {checkpoint.address} cannot be used. {error}") from error


def compare_live(run: Run, series: Series, measure: Measure, model: LoadedCheckpoint) -> None:
    """Save the newest of a run's checkpoints if later ones will need it, and compare it with its own reference.

    A comparison that the run has is not taken again. Every process of a group must make this call.
    """
    processes, wanted = process_group(), requested_reference(measure)
    key, reference = series.key(model.checkpoint, model.weights), None
    earlier = processes.on_main_process("the earlier steps", partial(_earlier, run, series, model))
    if wanted == "previous" or (wanted == "first" and not earlier):
        reference = save_reference(series, measure, model, reference_folder(run, series, key))
        processes.on_main_process("clearing", partial(_clear, run, series, earlier, key))
    if wanted == "previous" and not earlier:
        return
    entry = None if wanted not in ("first", "previous") or not earlier else earlier[0 if wanted == "first" else -1]
    expected = entry.weights if entry else reference.weights if reference else None
    if processes.on_main_process("whether it is done", partial(_is_done, run, key, expected)):
        return
    if entry:
        reference = processes.on_main_process("its reference", partial(_saved, run, series, entry))
    elif wanted not in ("first", "previous", None):
        reference = _named_reference(run, series, measure, model, wanted)
    measure_and_store(run, series, measure, model, reference)


def reference_folder(run: Run, series: Series, key: str) -> Path:
    """Return where a run keeps what a series has saved of the weights with this key."""
    return run.path / "references" / series.id / key


def _key(series: Series, entry: Entry) -> str:
    return series.key(entry.checkpoint, entry.weights) if entry.weights else "unknown"


def _earlier(run: Run, series: Series, model: LoadedCheckpoint) -> list[Entry]:
    """Return the same training's earlier steps at which the series was measured, saved or tried, in order."""
    origin, step, finished = model.checkpoint.origin, model.checkpoint.step or 0, finished_keys(run)
    steps = {entry.checkpoint.step or 0: entry for entry in read_entries(run) if entry.checkpoint.origin == origin}
    keyed = [(steps[earlier], _key(series, steps[earlier])) for earlier in sorted(steps) if earlier < step]
    return [
        entry for entry, key in keyed if entry.error or key in finished or reference_folder(run, series, key).exists()
    ]


def _is_done(run: Run, key: str, reference: Weights | None) -> bool:
    """Return whether the run has a comparison, and withdraw one that was made with another reference than this.

    A training that is repeated may reach the very same weights, and measure other steps on the way.
    """
    if (
        key in finished_keys(run)
        and reference
        and read_details(run, key)[0][REFERENCE_WEIGHTS] != reference.fingerprint
    ):
        run.metrics_log.withdraw(key)
    return key in finished_keys(run)


def _saved(run: Run, series: Series, entry: Entry) -> SavedCheckpoint:
    folder = reference_folder(run, series, _key(series, entry))
    if not (entry.weights and folder.exists()):
        cause = "failed" if entry.error else "is no longer in the run"
        raise CheckpointError(f"Its reference {Path(entry.checkpoint.source).name} {cause}.")
    return SavedCheckpoint(entry.checkpoint, entry.weights, folder)


def _clear(run: Run, series: Series, earlier: list[Entry], key: str) -> None:
    """Delete the references that neither this checkpoint nor a later one needs, also those of replaced weights."""
    needed = {_key(series, entry) for entry in read_entries(run) if entry not in earlier[:-1]}
    for folder in reference_folder(run, series, key).parent.iterdir():
        if folder.name not in (key, *needed):
            shutil.rmtree(folder, ignore_errors=True)


def _named_reference(
    run: Run, series: Series, measure: Measure, model: LoadedCheckpoint, source: ModelSource
) -> SavedCheckpoint:
    """Return a named model as a reference. The first time, it is loaded beside the trained one and saved."""
    processes, checkpoint, folder = process_group(), one_checkpoint(source), reference_folder(run, series, "named")
    weights = Weights(series.settings[REFERENCE_WEIGHTS], {})
    if processes.on_main_process("a saved reference", folder.exists):
        return SavedCheckpoint(checkpoint, weights, folder)
    options = LoadOptions(str(model.lm.model.device), series.settings["dtype"])
    lm = processes.collectively("its reference", partial(load_checkpoint, source, options))
    own = SharedFormat(model.lm.tokenizer_settings(), False) if model.lm.has_tokenizer else None
    if shared := format_for_other_model(lm, [own]):
        shared.apply(lm)
    try:
        return save_reference(series, measure, LoadedCheckpoint(checkpoint, weights, lm, SharedFeatures(lm)), folder)
    finally:
        del lm
        release_memory()
