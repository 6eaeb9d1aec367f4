"""Calling one measure on a loaded checkpoint, with all that it has asked for, and storing the result in a run."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

from phasetrace import keys
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures import base
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.models.lm import LM
from phasetrace.models.precision import use_compute_dtype
from phasetrace.models.tokenization.chat_detection import needs_chat_template
from phasetrace.runs.records import BY_MODEL, Checkpoint, Measurement, Series, Weights
from phasetrace.runs.run import Run, every_series, finished_keys, read_measurements, store_measurement
from phasetrace.runs.storage.atomic_files import explain_write_errors
from phasetrace.runs.storage.results import read_details, read_samples
from phasetrace.runs.unsaved_steps import read_measurement

# In a series' settings, a digest of all of its references. In a measurement's details, the fingerprint of its own.
REFERENCE_WEIGHTS = "reference_weights"


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint whose model is in memory. `notes` are about its loading, and are stored with each measurement."""

    checkpoint: Checkpoint
    weights: Weights
    lm: LM
    features: SharedFeatures
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class SavedCheckpoint:
    """A reference of which a measure has saved what it needs in `folder`."""

    checkpoint: Checkpoint
    weights: Weights
    folder: Path


def save_reference(series: Series, measure: base.Measure, model: LoadedCheckpoint, folder: Path) -> SavedCheckpoint:
    """Let a measure save a model as a reference, unless the folder has it. Every process of a group must call this."""
    assert isinstance(measure, base.SavesReference)
    processes, request = process_group(), base.requested_features(measure)

    def write(features: base.Features) -> None:
        # Under another name until it is whole, since a kill may come at any time.
        shutil.rmtree(unfinished := folder.with_suffix(".partial"), ignore_errors=True)
        with explain_write_errors(folder):
            unfinished.mkdir(parents=True)
            measure.save_reference(model.lm, unfinished, features)
            model.lm.require_unchanged_files()
            unfinished.rename(folder)

    if not processes.on_main_process("a saved reference", folder.exists):
        with _series_precision(model.lm, series):
            features = processes.collectively("reference", lambda: model.features.get(request) if request else {})
            processes.on_main_process("saving a reference", partial(write, features))
    return SavedCheckpoint(model.checkpoint, model.weights, processes.on_main_process("its folder", lambda: folder))


def measure_and_store(
    run: Run,
    series: Series,
    measure: base.Measure,
    model: LoadedCheckpoint,
    reference: LoadedCheckpoint | SavedCheckpoint | None = None,
) -> None:
    """Call a measure on `model`, and store its result in `series`. Every process of a group must make this call."""
    processes, lm, request = process_group(), model.lm, base.requested_features(measure)
    models = [model, reference] if isinstance(reference, LoadedCheckpoint) else [model]
    details: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    if _follows_chat_models(series):
        in_chat = processes.on_main_process("the stage's format", partial(stage_uses_chat, run, model.checkpoint))
        if in_chat is not None:
            lm.uses_chat_template = in_chat
        details["chat_by_model"] = needs_chat_template(lm)
    if isinstance(measure, base.ReusesSamples) and base.accepts(measure, "stored"):
        find = partial(_keys_with_samples, run, series, measure, model, details.get("chat_by_model", False))
        found = processes.on_main_process("stored samples", find)
        arguments["stored"] = (
            (read_details(run, key)[0].get("max_new_tokens"), read_samples(run, key)) for key in found
        )

    def keep(returned: base.Result) -> None:
        for loaded in models:
            loaded.lm.require_unchanged_files()
        result = _as_measurement(returned, series.measure)
        shortcuts = {"shortcuts": dict(lm.self_checks.outcomes)} if lm.self_checks.outcomes else {}
        result.notes, result.details = [*result.notes, *model.notes], result.details | shortcuts | details
        store_measurement(run, series, model.checkpoint, model.weights, result)

    with ExitStack() as stack:
        for loaded in models:
            stack.enter_context(_series_precision(loaded.lm, series))
        if request:
            arguments["features"] = processes.collectively("requested features", partial(model.features.get, request))
        if isinstance(reference, SavedCheckpoint):
            arguments["reference"] = base.SavedReference(reference.checkpoint, reference.folder)
        elif reference:
            features = processes.collectively("reference", lambda: reference.features.get(request) if request else {})
            arguments["reference"] = base.ReferenceCheckpoint(reference.checkpoint, reference.lm, features)
        if reference:
            details |= {"reference": reference.checkpoint.address, REFERENCE_WEIGHTS: reference.weights.fingerprint}
        call = partial(measure, lm, **arguments)
        if base.runs_on_every_process(measure):
            processes.on_main_process("storing", partial(keep, processes.collectively(series.measure, call)))
        else:
            processes.on_main_process(series.measure, lambda: keep(call()))
    # The features of a comparison stay, since this checkpoint may be the reference of later ones.
    if request and not isinstance(reference, LoadedCheckpoint):
        model.features.release(request)


@contextmanager
def _series_precision(lm: LM, series: Series) -> Iterator[None]:
    """Compute in the precision that the series names, whatever the `LM` was loaded for."""
    before, lm.compute_dtype = lm.compute_dtype, None
    try:
        with use_compute_dtype(lm.model, series.settings["dtype"]):
            yield
    finally:
        lm.compute_dtype = before


def _as_measurement(returned: base.Result, name: str) -> Measurement:
    """Return what a measure returned as a `Measurement`. Plain numbers get the variant `all`."""
    if isinstance(returned, Measurement) and returned.rows:
        # NumPy's and torch's scalars are not JSON.
        rows = [{key: cell.item() if _is_scalar(cell) else cell for key, cell in row.items()} for row in returned.rows]
        return replace(returned, rows=[{"variant": keys.ALL, **row} for row in rows])
    values: Mapping[str, Any] = returned if isinstance(returned, Mapping) else {name: returned}
    numbers = {str(metric): float(value) for metric, value in values.items() if _is_number(value)}
    if not numbers or len(numbers) < len(values):
        raise InputError(
            f"The measure {name} must return a number, a dict of numbers, or a Measurement with rows; "
            f"not {returned!r:.60}."
        )
    if not all(map(math.isfinite, numbers.values())):
        raise CheckpointError(f"The measure {name} returned NaN or infinity: {numbers!r:.120}.")
    return Measurement([{"variant": keys.ALL, "metric": metric, "value": value} for metric, value in numbers.items()])


def _is_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _is_number(value: Any) -> bool:
    # Arrays and tensors of any size have `__float__`.
    return isinstance(value, SupportsFloat) and math.prod(getattr(value, "shape", ())) == 1


def _keys_with_samples(
    run: Run, series: Series, measure: base.ReusesSamples, model: LoadedCheckpoint, in_chat: bool
) -> list[str]:
    """Return the keys of the run's measurements of these weights whose samples the measure can use."""
    usable = [earlier for earlier in every_series(run) if measure.can_reuse_samples(earlier.settings, series.settings)]
    found = [key for earlier in usable if (key := earlier.key(model.checkpoint, model.weights)) in finished_keys(run)]
    return [key for key in found if read_details(run, key)[0].get("chat_by_model", False) == in_chat]


def _follows_chat_models(series: Series) -> bool:
    return BY_MODEL.items() <= series.settings.items()


def stage_uses_chat(run: Run, checkpoint: Checkpoint) -> bool | None:
    """Return whether this checkpoint's stage was asked in the chat template, or None if it has not been asked yet."""
    for series in filter(_follows_chat_models, every_series(run)):
        for entry, key, _ in read_measurements(run, series):
            if entry.checkpoint.stage == checkpoint.stage:
                return bool(read_details(run, key)[0].get("chat_by_model"))
    return None


def with_reference(series: Series, references_digest: str | None) -> Series:
    """Return the series of the same measure against particular reference weights."""
    return Series(series.measure, {**series.settings, REFERENCE_WEIGHTS: references_digest})


def find_same_comparison(
    run: Run, series: Series, checkpoint: Checkpoint, weights: Weights, reference: Weights
) -> dict[str, str]:
    """Find this comparison of two models in a series that differs only in the references of other checkpoints.

    Returns:
        The id of `series` with the key of that measurement, or nothing if the run has none.
    """
    for earlier in reversed(every_series(run)):
        key = with_reference(series, earlier.settings.get(REFERENCE_WEIGHTS)).key(checkpoint, weights)
        if key in finished_keys(run) and read_details(run, key)[0][REFERENCE_WEIGHTS] == reference.fingerprint:
            return {series.id: key}
    return {}


def copy_measurement(run: Run, key: str, series: Series, checkpoint: Checkpoint, weights: Weights) -> None:
    """Store the run's measurement with this key in another series too."""
    store_measurement(run, series, checkpoint, weights, read_measurement(run, key, finished_keys(run)[key]))
