"""The training loop, which is the same for every objective: take a step, log it, and save or measure when it is due."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phasetrace.console import log
from phasetrace.data.seeded_random import seed_of
from phasetrace.distributed import ProcessGroupError, process_group
from phasetrace.errors import DiskFullError, PhasetraceError
from phasetrace.models.temporary_modes import fork_random_state
from phasetrace.runs.lineage import tasks_trained_on
from phasetrace.runs.records import Entry
from phasetrace.sweep.recorder import Recorder
from phasetrace.training.checkpoint_files import write_checkpoint
from phasetrace.training.logging import TrainingLogger
from phasetrace.training.lr_schedules import learning_rate_at
from phasetrace.training.objectives.base import BatchSource, TrainingContext, count_seen
from phasetrace.training.optimizer import TrainingOptimizer, explain_out_of_memory
from phasetrace.training.resume_state import Position, write_state
from phasetrace.training.stop_signals import defer_stop_signals

# The resume state is written this often, or less often if that would take more than this share of the time.
_SECONDS_BETWEEN_STATES = 60.0
_MAX_SHARE_OF_TIME = 0.03


@dataclass
class Loop:
    """Takes the steps of one training, under the `settings` that its run records.

    Every random number is a function of the seed and the step, so `position` and the optimizer are all of its state.
    """

    context: TrainingContext
    batches: BatchSource
    optimizer: TrainingOptimizer
    recorder: Recorder
    logger: TrainingLogger
    settings: Mapping[str, Any]
    saved_steps: frozenset[int]

    def run(self, resume_from: Position | None) -> bool:
        """Train to the last step. If a signal asks for a stop before that, save and raise `KeyboardInterrupt`.

        Returns whether such a signal came during the last step, in which case the caller's script should still stop.
        """
        processes, self.position = process_group(), resume_from or Position()
        self._step_of_state = resume_from.step if resume_from else None
        self._next_state_time = time.monotonic() + _SECONDS_BETWEEN_STATES
        with defer_stop_signals() as stop, self.optimizer.strategy.training():
            if resume_from is None:
                with self.context.full_weights():
                    processes.on_main_process("the reference", self.context.reference.save)
            # On resuming too: a kill may have come between this step's state and its checkpoint or its rows.
            self._save_and_measure()
            while self.position.step < self.context.steps:
                flags = processes.all_gather("a step", (stop.is_set(), time.monotonic() >= self._next_state_time))
                if any(should_stop for should_stop, _ in flags):
                    self._save_and_measure(force_save=True)
                    log.info("Saved at step %s. Run the same command to go on.", f"{self.position.step:,}")
                    break
                if any(state_is_due for _, state_is_due in flags):
                    self._write_state()
                self._step_or_save()
                self._save_and_measure()
        if self.position.step < self.context.steps:
            raise KeyboardInterrupt
        return any(processes.all_gather("the end", stop.is_set()))

    def _step_or_save(self) -> None:
        """Take a step. If it fails, save the training before raising the error."""
        try:
            with explain_out_of_memory():
                process_group().collectively("a step's end", self._step)
        except (DiskFullError, ProcessGroupError):
            raise
        except Exception as error:
            # The weights are still those of the last whole step. Saving and measuring need the gradients' memory.
            self.optimizer.adamw.zero_grad()
            self._save_and_measure(force_save=True)
            if not isinstance(error, PhasetraceError):
                raise
            step = self.position.step
            raise type(error)(f"Step {step + 1:,}: {error} The training is saved at step {step:,}.") from error

    def _step(self) -> None:
        before, learning_rate = self.position, learning_rate_at(self.position.step, self.settings)
        # Each process has its own dropout. Rank 0 is left out of the seed, so that it matches a single process.
        seed = seed_of("step", self.context.seed, before.step, *filter(None, [process_group().rank]))
        with fork_random_state(self.context.lm.model.device, seed):
            with self.optimizer.autocast():
                batch = self.batches.make_batch(before.step, before.objective)
            update = self.optimizer.step(batch, learning_rate) if batch.sequences else {}
        sequences, tokens = batch.seen or count_seen(batch.sequences)
        counts = {"step": before.step + 1, "sequences": before.sequences + sequences, "tokens": before.tokens + tokens}
        self.position = Position(**counts, objective=batch.state)
        # The counts come first in the log, and no statistic of the same name may replace them.
        logged: dict[str, Any] = {**counts, **batch.stats, **update, "learning_rate": learning_rate, **counts}
        if batch.note:
            logged |= {"note": batch.note, "skipped": not update}
        self.recorder.log(logged)
        self.logger.log_step(logged)

    def _save_and_measure(self, *, force_save: bool = False) -> None:
        """Save a checkpoint and measure the model, each if it is due at this step."""
        step = self.position.step
        save, measure = force_save or step in self.saved_steps, step in self.context.measured_steps
        if not (save or measure):
            return
        process_group().on_main_process("the log", self.recorder.flush)
        # The state first, so that no checkpoint or reference is ever later than the step that a training resumes from.
        if save or self.recorder.compares_with_previous:
            self._write_state()
        with self.context.full_weights():
            entry = process_group().on_main_process("a checkpoint", lambda: self._add_checkpoint(save))
            if measure:
                self.logger.log_measurements(step, self.recorder.measure(self.context.lm, entry))

    def _write_state(self) -> None:
        if self._step_of_state != self.position.step:
            started = time.monotonic()
            process_group().on_main_process("the log", self.recorder.flush)
            write_state(self.recorder.run.path, self.optimizer, self.position)
            self._step_of_state, now = self.position.step, time.monotonic()
            self._next_state_time = now + max(_SECONDS_BETWEEN_STATES, (now - started) / _MAX_SHARE_OF_TIME)

    def _add_checkpoint(self, save: bool) -> Entry:
        """List the present model among the run's checkpoints, and with `save` write its files."""
        position, lm, run = self.position, self.context.lm, self.recorder.run
        folder = run.path / "checkpoints" / f"step-{position.step}"
        if save and not folder.exists():
            counts = {"step": position.step, "sequences": position.sequences, "tokens": position.tokens}
            progress = {"stage": self.settings["stage"], **counts, "tasks": tasks_trained_on(run, position.sequences)}
            write_checkpoint(folder, lm.model, lm.tokenizer, progress)
        return self.recorder.enter(lm, position.step, position.sequences, position.tokens, saved=folder.exists())
