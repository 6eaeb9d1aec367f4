"""Recording a training in a run: its log, its checkpoints and their measurements. `train` and `Monitor` use it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError, PhasetraceError, warn
from phasetrace.ingest.regrade import regrade_unloadable
from phasetrace.measures.base import Measure, measured_task, requested_features, requested_reference
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.models.lm import LM
from phasetrace.models.temporary_modes import plain_inference, restored_random_state
from phasetrace.models.weight_fingerprint import fingerprint_weights
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Checkpoint, Entry, Measurement, Row, Series, Weights
from phasetrace.runs.run import Run, finished_keys, store_measurement
from phasetrace.runs.storage.manifest import edit_manifest, read_entries, training_of
from phasetrace.runs.storage.step_log import Step, append_steps, rewind_steps
from phasetrace.sweep.failures import failure_reason
from phasetrace.sweep.references.live import compare_live
from phasetrace.sweep.store import LoadedCheckpoint, measure_and_store


class Recorder:
    """Writes a training into a run. `measures` are what `prepare_measures` returns.

    In a process group, every process calls `log` and `measure`, and only the main one calls the other methods.
    Without `durable_log`, writing the log does not wait for the disk: it survives a kill, but not a power cut.
    """

    def __init__(self, run: Run, measures: Sequence[tuple[Series, Measure]], *, durable_log: bool = True) -> None:
        self.run, self._measures, self._durable_log = run, measures, durable_log
        self._steps: list[Step] = []

    @property
    def compares_with_previous(self) -> bool:
        """Whether a measure needs the step that was measured before, of which the run keeps only the latest."""
        return any(requested_reference(measure) == "previous" for _, measure in self._measures)

    def begin(
        self, training: Mapping[str, Any], parent: Mapping[str, Any] | None, step: int | None, *, rewind: bool = True
    ) -> None:
        """Start or resume the training.

        Args:
            training: Its record for the run's manifest: id, stage and settings.
            parent: The record of the checkpoint that it branched from, if any.
            step: The step that it resumes from, if any.
            rewind: Whether to call `rewind` with that step.
        """
        with edit_manifest(self.run) as content:
            # Rows are keyed by address, so a run that has been moved goes on under its first one.
            home = content.get("training", {}).get("home", str(self.run.path.resolve()))
            content["training"] = {**training, "home": home, "inputs": content["inputs"]}
            content["parent"] = parent if step is None else content["parent"]
        if rewind:
            self.rewind(step)
        manifest_updates.begin_command(self.run, [], [series for series, _ in self._measures], {"from_step": step})
        tasks = [(series, measured_task(measure)) for series, measure in self._measures]
        regrade_unloadable(self.run, tasks, in_training=True)

    def rewind(self, step: int | None) -> None:
        """Make what the run has from after this step an earlier curve. With None, that is all of it."""
        last = -1 if step is None else step
        with edit_manifest(self.run) as content:
            content["checkpoints"] = [row for row in content["checkpoints"] if (row["checkpoint"]["step"] or 0) <= last]
        rewind_steps(self.run.path, last)

    def forget(self, step: int) -> None:
        """Take one step's measurements off the curve."""
        with edit_manifest(self.run) as content:
            content["checkpoints"] = [row for row in content["checkpoints"] if row["checkpoint"]["step"] != step]

    def log(self, step: Step) -> None:
        """Buffer one step's log until `flush`. Values that are NaN or infinite are left out."""
        finite = {name: value for name, value in step.items() if not isinstance(value, float) or math.isfinite(value)}
        if process_group().is_main:
            self._steps.append(finite)

    def flush(self) -> None:
        """Write the buffered steps to the run."""
        steps, self._steps = self._steps, []
        append_steps(self.run.path, steps, durable=self._durable_log)

    def enter(self, lm: LM, step: int, sequences: int | None, tokens: int | None, *, saved: bool) -> Entry:
        """Add the model as it now is to the run's checkpoints, and return its entry.

        `sequences` and `tokens` count what it has been trained on, and `saved` says whether its files are in the run.
        """
        address = self._checkpoint(step, tokens).address
        for known in read_entries(self.run):
            if known.checkpoint.address == address and known.saved and known.weights:
                return known
        return self.enter_weights(self._weights(lm, step, saved), step, sequences, tokens, saved=saved)

    def _checkpoint(self, step: int, tokens: int | None) -> Checkpoint:
        training = training_of(self.run)
        return Checkpoint(f"{training['home']}/checkpoints/step-{step}", None, training["stage"], step, tokens)

    def enter_weights(
        self, weights: Weights, step: int, sequences: int | None, tokens: int | None, *, saved: bool
    ) -> Entry:
        """Do what `enter` does, for weights whose fingerprint is known."""
        entry = Entry(checkpoint := self._checkpoint(step, tokens), weights, None, sequences, saved)
        with edit_manifest(self.run) as content:
            others = [row for row in content["checkpoints"] if row["checkpoint"]["source"] != checkpoint.source]
            content["checkpoints"] = [*others, asdict(entry)]
        return entry

    def measure(self, lm: LM, entry: Entry) -> list[Row]:
        """Take the measurements that an entry lacks, and return all its rows. A failed one does not stop training."""
        assert entry.weights
        processes, errors = process_group(), {}
        keys = [series.key(entry.checkpoint, entry.weights) for series, _ in self._measures]
        lacking = processes.on_main_process("missing", lambda: [key not in finished_keys(self.run) for key in keys])
        # A resumed training may have the rows of a comparison, and still need to be saved as the next one's reference.
        pairs = zip(self._measures, lacking, strict=True)
        missing = [(series, measure) for (series, measure), lacks in pairs if lacks or requested_reference(measure)]
        features = SharedFeatures(lm, [requested_features(measure) for _, measure in missing])
        for series, measure in missing:
            try:
                with restored_random_state(lm.model.device), plain_inference(lm.model):
                    take = compare_live if requested_reference(measure) else measure_and_store
                    take(self.run, series, measure, LoadedCheckpoint(entry.checkpoint, entry.weights, lm, features))
            except Exception as error:
                # A wrong input shows at step 0, where stopping loses nothing.
                reason = error if isinstance(error, InputError) and entry.checkpoint.step else failure_reason(error)
                errors[entry.checkpoint.address] = f"{series.measure}: {reason}"
                warn(f"Step {entry.checkpoint.step:,} lacks {series.measure}: {reason}")
        return processes.on_main_process("the rows", partial(self._rows, entry, keys, errors))

    def store(self, series: Series, entry: Entry, measurement: Measurement) -> None:
        """Store a measurement of an entry's weights that was taken earlier, unless the run has it."""
        assert entry.weights
        if series.key(entry.checkpoint, entry.weights) not in finished_keys(self.run):
            store_measurement(self.run, series, entry.checkpoint, entry.weights, measurement)

    def _rows(self, entry: Entry, keys: list[str], errors: dict[str, str]) -> list[Row]:
        if errors or entry.error:
            manifest_updates.record_checkpoints(self.run, {entry.checkpoint.address: entry.weights}, errors)
        return [row for key in keys for row in finished_keys(self.run).get(key, [])]

    def end(self) -> None:
        """Mark the training as ended, and write its report."""
        self.flush()
        manifest_updates.end_command(self.run, "incomplete" if self.run.failures() else "finished")
        write_report(self.run)

    def abandon(self) -> None:
        """Mark the training as interrupted, and write its report if that can be done."""
        mark_interrupted(self.run)

    def _weights(self, lm: LM, step: int, saved: bool) -> Weights:
        if saved:
            # As a sweep would see them, so that one can add to this run.
            folder = self.run.path.resolve() / "checkpoints" / f"step-{step}"
            with suppress(CheckpointError):
                return locate(Checkpoint(str(folder), step=step), LoadOptions()).weights()
        return fingerprint_weights(lm.model)


def mark_interrupted(run: Run) -> None:
    """Mark a run as interrupted and write its report, without hiding the error that interrupted it."""
    with suppress(PhasetraceError):
        manifest_updates.end_command(run, "interrupted")
        write_report(run)
