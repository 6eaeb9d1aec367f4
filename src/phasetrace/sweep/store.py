"""Taking one measurement into a run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from phasetrace.distributed import process_group
from phasetrace.measures.base import Measure
from phasetrace.models.lm import LM
from phasetrace.models.precision import computing_in
from phasetrace.models.tokenization.chat_detection import asks_in_chat
from phasetrace.runs.records import BY_MODEL, Checkpoint, Measurement, Series, Weights
from phasetrace.runs.run import Run, every_series, finished_keys, measured, store
from phasetrace.runs.storage.results import read_details, read_samples


def measure_and_store(
    run: Run,
    series: Series,
    measure: Measure,
    lm: LM,
    checkpoint: Checkpoint,
    weights: Weights,
    notes: Sequence[str] = (),
) -> None:
    """A measure that can build on samples stored under other settings is given those of the same weights."""
    processes = process_group()
    builder: Any = measure

    in_chat = False
    if BY_MODEL.items() <= series.settings.items():
        if (
            stored := processes.on_main_process("the stage's format", partial(format_of_stage, run, checkpoint))
        ) is not None:
            lm.uses_chat_template = stored
        in_chat = asks_in_chat(lm)

    def usable_keys() -> list[str]:
        usable = [one for one in every_series(run) if builder.builds_on(one.settings, series.settings)]
        keys = [key for one in usable if (key := one.key(checkpoint, weights)) in finished_keys(run)]
        return [key for key in keys if read_details(run, key)[0].get("chat_by_model", False) == in_chat]

    def keep(found: Measurement) -> None:
        lm.require_unchanged_files()
        found.notes += notes
        found.details |= {"shortcuts": dict(lm.self_checks.outcomes)} if lm.self_checks.outcomes else {}
        found.details |= {"chat_by_model": in_chat} if BY_MODEL.items() <= series.settings.items() else {}
        store(run, series, checkpoint, weights, found)

    take = partial(builder, lm)
    if hasattr(builder, "builds_on"):
        keys = processes.on_main_process("stored samples", usable_keys)
        take = partial(
            take, ((read_details(run, key)[0].get("max_new_tokens"), read_samples(run, key)) for key in keys)
        )
    # The series names the precision, so nothing else may choose one.
    own, lm.compute_dtype = lm.compute_dtype, None
    try:
        with computing_in(lm.model, series.settings["dtype"]):
            # Only a class that says so itself: a user's code may not make the same calls in every process.
            if vars(type(measure)).get("_splits"):
                processes.on_main_process("storing", partial(keep, processes.collectively(series.measure, take)))
            else:
                processes.on_main_process(series.measure, lambda: keep(take()))
    finally:
        lm.compute_dtype = own


def format_of_stage(run: Run, checkpoint: Checkpoint) -> bool | None:
    """Whether the checkpoints of its stage were asked in chat, if any has been asked. A curve keeps one format."""
    asked = (
        one
        for series in every_series(run)
        if BY_MODEL.items() <= series.settings.items()
        for one in measured(run, series)
    )
    key = next((key for entry, key, _ in asked if entry.checkpoint.stage == checkpoint.stage), None)
    return None if key is None else bool(read_details(run, key)[0].get("chat_by_model"))
