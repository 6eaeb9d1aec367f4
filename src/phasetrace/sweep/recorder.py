"""Measuring a model while it trains, into a run. Our loop and the callback both go through here."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError, PhasetraceError, warn
from phasetrace.ingest.regrade import regrade_unloadable
from phasetrace.measures.base import Measure
from phasetrace.models.lm import LM
from phasetrace.models.modes import own_random_state, restoring_model_state
from phasetrace.models.weight_fingerprint import weights_in_memory
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Checkpoint, Entry, Row, Series, Weights
from phasetrace.runs.run import Run, edit_manifest, finished_keys, read_entries, training_of
from phasetrace.runs.storage.step_log import Step, append_steps, rewind_steps
from phasetrace.sweep.runner import failure_reason
from phasetrace.sweep.store import measure_and_store


class Recorder:
    """In a team, every process calls `log` and `measure`, and only the first one anything else."""

    def __init__(self, run: Run, measures: Sequence[tuple[Series, Measure]]) -> None:
        self.run, self._measures = run, measures
        self._steps: list[Step] = []

    def begin(self, training: Mapping[str, Any], parent: Mapping[str, Any] | None, step: int | None) -> None:
        """`step` is the one resumed from, if any. What the run has from after it becomes an earlier curve."""
        last = -1 if step is None else step
        with edit_manifest(self.run) as content:
            # Rows are keyed by address, so a run that has been moved goes on under its first one.
            home = content.get("training", {}).get("home", str(self.run.path.resolve()))
            content["training"] = {**training, "home": home, "inputs": content["inputs"]}
            content["parent"] = parent if step is None else content["parent"]
            content["checkpoints"] = [one for one in content["checkpoints"] if (one["checkpoint"]["step"] or 0) <= last]
        rewind_steps(self.run.path, last)
        manifest_updates.begin(self.run, [], [series for series, _ in self._measures], {"from_step": step})
        regrade_unloadable(self.run, self._measures, in_training=True)

    def log(self, step: Step) -> None:
        if process_group().is_main:
            self._steps.append(
                {name: one for name, one in step.items() if not isinstance(one, float) or math.isfinite(one)}
            )

    def flush(self) -> None:
        append_steps(self.run.path, self._steps)
        self._steps = []

    def enter(self, lm: LM, step: int, sequences: int | None, tokens: int | None, *, saved: bool) -> Entry:
        """List the model as it now is among the run's checkpoints."""
        training = training_of(self.run)
        checkpoint = Checkpoint(f"{training['home']}/checkpoints/step-{step}", None, training["stage"], step, tokens)
        known = next((one for one in read_entries(self.run) if one.checkpoint.address == checkpoint.address), None)
        if known and known.saved and known.weights:
            return known
        entry = Entry(checkpoint, self._weights(lm, step, saved), None, sequences, saved)
        with edit_manifest(self.run) as content:
            others = [one for one in content["checkpoints"] if one["checkpoint"]["source"] != checkpoint.source]
            content["checkpoints"] = [*others, asdict(entry)]
        return entry

    def measure(self, lm: LM, entry: Entry) -> list[Row]:
        """A measure that fails costs its own rows, and not the training."""
        assert entry.weights
        processes, errors = process_group(), {}
        keys = [series.key(entry.checkpoint, entry.weights) for series, _ in self._measures]
        missing = processes.on_main_process(
            "what is missing", lambda: [key not in finished_keys(self.run) for key in keys]
        )
        for series, measure in compress(self._measures, missing):
            try:
                with _leaving_no_trace(lm):
                    measure_and_store(self.run, series, measure, lm, entry.checkpoint, entry.weights)
            except Exception as error:
                # A wrong input shows at step 0, where stopping loses nothing.
                late = isinstance(error, InputError) and entry.checkpoint.step
                errors[entry.checkpoint.address] = why = f"{series.measure}: {error if late else failure_reason(error)}"
                warn(f"Step {entry.checkpoint.step:,} lacks {why}")
        return processes.on_main_process("the rows", partial(self._rows, entry, keys, errors))

    def _rows(self, entry: Entry, keys: list[str], errors: dict[str, str]) -> list[Row]:
        if errors or entry.error:
            manifest_updates.note_checkpoints(self.run, {entry.checkpoint.address: entry.weights}, errors)
        return [row for key in keys for row in finished_keys(self.run).get(key, [])]

    def end(self) -> None:
        self.flush()
        manifest_updates.end(self.run, "incomplete" if self.run.failures() else "finished")
        write_report(self.run)

    def abandon(self) -> None:
        with suppress(PhasetraceError):
            manifest_updates.end(self.run, "interrupted")
            write_report(self.run)

    def _weights(self, lm: LM, step: int, saved: bool) -> Weights:
        if saved:
            # As a sweep would see them, so that one can add to this run.
            folder = self.run.path.resolve() / "checkpoints" / f"step-{step}"
            with suppress(CheckpointError):
                return locate(Checkpoint(str(folder), step=step), LoadOptions()).weights()
        return weights_in_memory(lm.model)


@contextmanager
def _leaving_no_trace(lm: LM) -> Iterator[None]:
    """A user's measure may draw random numbers, which must not change the training."""
    states = random.getstate(), np.random.get_state()
    try:
        with own_random_state(lm.model.device), restoring_model_state(lm.model):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
