"""The first steps of every command that measures: checking its options, choosing a precision, preparing measures."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from filelock import Timeout

from phasetrace import keys
from phasetrace.checkpoints.load_options import DTYPES, LoadOptions, load_options_from
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import log
from phasetrace.credentials import without_credentials
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.folder_kinds import check_output_folder
from phasetrace.measures import base
from phasetrace.measures.settings_digest import digest_held_values
from phasetrace.models.loading.device_map import choose_device
from phasetrace.models.loading.user_loader import with_imported_loader
from phasetrace.models.precision import default_dtype, has_tf32, require_dtype
from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, every_series
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.manifest import is_run, lock, read_manifest
from phasetrace.sweep.references.live import named_reference_weights
from phasetrace.sweep.store import REFERENCE_WEIGHTS
from phasetrace.user_code.fingerprint import code_fingerprint


def parse_load_options(values: Mapping[str, Any]) -> LoadOptions:
    """Check the keywords that a user gave for loading models, including that the device and named models exist."""
    return checked_load_options(load_options_from(values))


def checked_load_options(options: LoadOptions) -> LoadOptions:
    """Check that the device and the named models exist, and import a loader that is given by its name."""
    choose_device(options.device)
    for name in filter(None, (options.tokenizer, options.base)):
        if not Path(name).expanduser().is_dir():
            one_checkpoint(name)
    return with_imported_loader(options)


def existing_run(out: str | os.PathLike[str]) -> Run | None:
    """Return the run at `out`, or None if there is none yet. A folder that holds other files is refused."""
    check_output_folder(Path(out).expanduser(), "run")
    return Run.open(out) if is_run(Path(out).expanduser()) else None


def resolve_dtype(given: str, device: Any, run: Run | None, trainings: Sequence[Run] = ()) -> str:
    """Replace `auto` with the run's first precision, or that of the checkpoints' training, or the device's default."""
    if given != "auto":
        return given
    usable = [dtype for dtype in map(_first_dtype, trainings) if dtype and dtype in ("float32", default_dtype(device))]
    return (run and _first_dtype(run)) or next(iter(usable), default_dtype(device))


def dtype_in_training(given: str, model: Any, run: Run | None, trainings: Sequence[Run] = ()) -> str:
    """Return the precision in which a training is measured: that of its weights, or TF32 where the device has it."""
    if (dtype := str(model.dtype).removeprefix("torch.")) != "float32":
        return dtype
    require_dtype(given, model.device)
    return "tf32" if resolve_dtype(given, model.device, run, trainings) == "tf32" and has_tf32(model.device) else dtype


def _first_dtype(run: Run) -> str | None:
    dtypes = {series.id: series.settings.get("dtype") for series in every_series(run)}
    used = [series_id for command in read_manifest(run)["commands"] for series_id in command["series"]]
    return next((dtypes[series_id] for series_id in [*used, *dtypes] if dtypes.get(series_id) in DTYPES), None)


def as_list(measures: base.Measure | Sequence[base.Measure]) -> list[base.Measure]:
    """Return one measure, or several, as a list."""
    return list(measures) if isinstance(measures, Sequence) and not isinstance(measures, str) else [measures]


def prepare_measures(
    measures: base.Measure | Sequence[base.Measure], inputs: Inputs, dtype: str, *, is_live: bool = True
) -> list[tuple[Series, base.Measure]]:
    """Check each measure, let it read its data, and return it with its series. A repeated name gets a number.

    A series holds all that a result depends on but the weights, so that no stale result is ever reused. `is_live`
    says that the model is being trained, and so there is no plan to choose the references.
    """
    uses: Counter[str] = Counter()
    prepared = []
    inputs.measures |= {measure_name(measure): measure for measure in reversed(as_list(measures))}
    for measure in as_list(measures):
        if not callable(measure) or isinstance(measure, type):
            raise InputError(f"A measure is a function of an LM, or an object like Geometry(...); not {measure!r:.60}.")
        name = measure_name(measure)
        if name in ("training", keys.IMPORTED) or (name == "geometry" and base.measured_task(measure)):
            raise InputError(f"The name {name} is taken by other rows of a run. Give the measure another name.")
        if base.requested_reference(measure) is not None:
            if is_live and not isinstance(measure, base.SavesReference):
                raise InputError(
                    f"{name} has a reference_checkpoint, so give it `save_reference`, or trace the saved checkpoints "
                    "with it instead."
                )
            if not base.accepts(measure, "reference"):
                raise InputError(f"{name} has a reference_checkpoint, so give it a parameter named `reference`.")
        # One with `prepare` may be a subclass of a built-in measure, which then takes a pass of its own.
        has_request = isinstance(measure, base.UsesFeatures) and not isinstance(measure, base.HasSettings)
        if has_request and not base.accepts(measure, "features"):
            raise InputError(f"{name} has a feature_request, so give it a parameter named `features`.")
        uses[name] += 1
        name = name if uses[name] == 1 else f"{name}-{uses[name]}"
        if isinstance(measure, base.HasSettings):
            settings = without_credentials(dict(measure.prepare(inputs.of(name))))
            code = code_fingerprint(measure if isinstance(measure, FunctionType) else type(measure))
        else:
            settings, code = {"held_values": digest_held_values(measure)}, code_fingerprint(measure)
        if request := base.requested_features(measure):
            settings |= request.settings
        if is_live and (reference := base.requested_reference(measure)) not in ("first", "previous", None):
            settings[REFERENCE_WEIGHTS] = named_reference_weights(reference).fingerprint
        prepared.append((Series(name, {**settings, "dtype": dtype, **({"code": code} if code else {})}), measure))
    return prepared


def measure_name(measure: base.Measure) -> str:
    """Return a measure's `name`, or else the name of its function or class."""
    if isinstance(measure, base.HasName):
        return measure.name
    if isinstance(measure, partial):
        return measure_name(measure.func)
    return measure.__name__.strip("<>") if isinstance(measure, FunctionType | MethodType) else type(measure).__name__


def save_inputs(inputs: Inputs, run: Run) -> None:
    """Write the inputs into the run, one worker at a time, so that the others find a web service's answers there."""
    with lock(run, "inputs"):
        inputs.save(run)


@contextmanager
def command_lock(run: Run, command: str) -> Iterator[None]:
    """Wait until no other process runs this command in the run. One that had to wait then finds the work done."""
    file_lock = lock(run, command)

    def acquire() -> None:
        try:
            file_lock.acquire(timeout=0)
        except Timeout:
            log.info("The same command is already running in %s. Waiting for it.", run.path)
            file_lock.acquire()

    process_group().on_main_process("the command's lock", acquire)
    try:
        yield
    finally:
        file_lock.release()
