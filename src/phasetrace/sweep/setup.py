"""What every command that measures does first."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from phasetrace.checkpoints.load_options import DTYPES, LoadOptions
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import log
from phasetrace.credentials import without_credentials
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.folder_kinds import check_folder
from phasetrace.measures.base import Measure
from phasetrace.models.loading.loader import choose_device
from phasetrace.models.precision import default_dtype, has_tf32, require_dtype
from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, every_series, is_run, lock, read_manifest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import build
from phasetrace.tasks.code_fingerprint import code_fingerprint


def parse_load_options(values: Mapping[str, Any]) -> LoadOptions:
    paths = {name: os.fspath(value) for name, value in values.items() if isinstance(value, os.PathLike)}
    options = build(LoadOptions, {**values, **paths}, "Loading")
    choose_device(options.device)
    for name in filter(None, (options.tokenizer, options.base)):
        if not Path(name).expanduser().is_dir():
            one_checkpoint(name)
    return options


def existing_run(out: str | os.PathLike[str]) -> Run | None:
    check_folder(Path(out).expanduser(), "run")
    return Run.open(out) if is_run(Path(out).expanduser()) else None


def dtype_for(given: str, device: Any, run: Run | None, trainings: Sequence[Run] = ()) -> str:
    """For `auto`: what the run began in, or else the training behind its checkpoints, or else the device's default."""
    if given != "auto":
        return given
    if began := _dtypes_of(run):
        return began[0]
    usable = {"float32", default_dtype(device)}
    return next((one for own in trainings for one in _dtypes_of(own)[:1] if one in usable), default_dtype(device))


def dtype_in_training(given: str, model: Any, run: Run | None, trainings: Sequence[Run] = ()) -> str:
    """A model that trains is measured in the type of its weights, and goes on if its new device lacks TF32."""
    if (own := str(model.dtype).removeprefix("torch.")) != "float32":
        return own
    require_dtype(given, model.device)
    return "tf32" if dtype_for(given, model.device, run, trainings) == "tf32" and has_tf32(model.device) else own


def _dtypes_of(run: Run | None) -> list[str]:
    """In the order in which its commands first used them."""
    if run is None:
        return []
    dtypes = {one.id: one.settings.get("dtype") for one in every_series(run)}
    used = [*(one for command in read_manifest(run)["commands"] for one in command["series"]), *dtypes]
    return [dtype for one in used if (dtype := dtypes.get(one)) in DTYPES]


def prepare_measures(measures: Measure | Sequence[Measure], inputs: Inputs, dtype: str) -> list[tuple[Series, Measure]]:
    uses: Counter[str] = Counter()
    found = []
    for measure in measures if isinstance(measures, Sequence) else [measures]:
        if not hasattr(measure, "prepare") or isinstance(measure, type):
            raise InputError(f"A measure is a Geometry(...), an Accuracy(...) or a Loss(...); not {measure!r:.60}.")
        if measure.name == "training" or (measure.name == "geometry" and hasattr(measure, "task")):
            raise InputError(f"The name {measure.name} is taken by other rows of a run. Give another, with --name.")
        uses[measure.name] += 1
        name = measure.name if uses[measure.name] == 1 else f"{measure.name}-{uses[measure.name]}"
        settings = {**without_credentials(dict(measure.prepare(inputs.of(name)))), "dtype": dtype}
        found.append(
            (Series(name, settings | ({"code": code} if (code := code_fingerprint(type(measure))) else {})), measure)
        )
    return found


def save_inputs(inputs: Inputs, run: Run) -> None:
    """One worker at a time, so that the others find the slow answers of a web service already there."""
    with lock(run, "inputs"):
        inputs.save(run)


@contextmanager
def command_lock(run: Run, command: str) -> Iterator[None]:
    """The same command started twice takes turns, and the second finds the work done."""
    turn = lock(run, command)

    def take() -> None:
        try:
            turn.acquire(timeout=0)
        except Timeout:
            log.info("The same command is already running in %s. Waiting for it.", run.path)
            turn.acquire()

    process_group().on_main_process("its turn", take)
    try:
        yield
    finally:
        turn.release()
