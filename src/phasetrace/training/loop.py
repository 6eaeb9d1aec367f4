"""The one loop that every objective runs in."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from phasetrace.console import log
from phasetrace.data.seeding import seed_of
from phasetrace.distributed import ProcessGroupError, process_group
from phasetrace.errors import DiskFullError, PhasetraceError
from phasetrace.models.modes import own_random_state
from phasetrace.runs.lineage import tasks_trained_on
from phasetrace.runs.records import Entry
from phasetrace.sweep.recorder import Recorder
from phasetrace.training.checkpoint_files import write_checkpoint
from phasetrace.training.logging import TrainingLogger
from phasetrace.training.lr_schedules import rate_at
from phasetrace.training.objectives.base import BatchSource, TrainingContext
from phasetrace.training.optimizer import Updater, explaining_memory
from phasetrace.training.resume_state import Position, write_state
from phasetrace.training.stop_signals import stop_requests

# The resume state is written this often, or less often if that would take more than this share of the time.
SECONDS_BETWEEN_STATES = 60.0
_SHARE_OF_TIME = 0.03


@dataclass
class Loop:
    """Every random number is a function of the seed and the step, so `position` and the optimizer are all its state."""

    session: TrainingContext
    feed: BatchSource
    updater: Updater
    recorder: Recorder
    settings: Mapping[str, Any]
    saved: frozenset[int]
    position: Position
    _state_written: int | None = field(default=None, init=False)

    def run(self, *, resumed: bool) -> bool:
        """Returns whether a stop was asked for too late to matter here. The caller's script should still stop."""
        self._narrator = TrainingLogger(
            self.session.steps, self.session.measured, on_own_samples=self.feed.on_own_samples
        )
        self._state_written = self.position.step if resumed else None
        processes, self._state_due = process_group(), time.monotonic() + SECONDS_BETWEEN_STATES
        with stop_requests() as stop, self.updater.parallel.training():
            if not resumed:
                with self.session.whole():
                    processes.on_main_process("the reference", self.session.reference.save)
            # On resuming too: a kill may have come between this step's state and its checkpoint or its rows.
            self._milestone()
            while self.position.step < self.session.steps:
                stops, dues = zip(
                    *processes.all_gather("a step", (stop.is_set(), time.monotonic() >= self._state_due)), strict=True
                )
                if any(stops):
                    self._milestone(save=True)
                    log.info("Saved at step %s. Run the same command to go on.", f"{self.position.step:,}")
                    break
                if any(dues):
                    self._write_state()
                self._step_or_save()
                self._milestone()
        if self.position.step < self.session.steps:
            raise KeyboardInterrupt
        return any(processes.all_gather("the end", stop.is_set()))

    def _step_or_save(self) -> None:
        try:
            with explaining_memory():
                process_group().collectively("a step's end", self._step)
        except (DiskFullError, ProcessGroupError):
            raise
        except Exception as error:
            # The weights are still those of the last whole step. Saving and measuring them need the gradients' room.
            self.updater.optimizer.zero_grad()
            self._milestone(save=True)
            if not isinstance(error, PhasetraceError):
                raise
            kept = f"The training is saved at step {self.position.step:,}."
            raise type(error)(f"Step {self.position.step + 1:,}: {error} {kept}") from error

    def _step(self) -> None:
        before, rate = self.position, rate_at(self.position.step, self.settings)
        # Each process has its own dropout.
        seed = seed_of("step", self.session.seed, before.step, *filter(None, [process_group().rank]))
        with own_random_state(self.session.lm.model.device, seed):
            with self.updater.in_precision():
                batch = self.feed.batch(before.step, before.objective)
            update = self.updater.update(batch, rate) if batch.sequences else {}
        counts = {"step": before.step + 1, "sequences": before.sequences + batch.seen[0]}
        counts["tokens"] = before.tokens + batch.seen[1]
        self.position = Position(**counts, objective=batch.state)
        step: dict[str, Any] = {**batch.stats, **update, "learning_rate": rate}
        step |= {"note": batch.note, "skipped": not update} if batch.note else {}
        self.recorder.log({**counts, **step, **counts})
        self._narrator.stepped({**step, **counts})

    def _milestone(self, *, save: bool = False) -> None:
        at = self.position
        save, measure = save or at.step in self.saved, at.step in self.session.measured
        if not (save or measure):
            return
        process_group().on_main_process("the log", self.recorder.flush)
        # The state first, so that no checkpoint is ever later than the step that a training resumes from.
        if save:
            self._write_state()
        with self.session.whole():
            entry = process_group().on_main_process("a checkpoint", partial(self._enter, save))
            if measure:
                self._narrator.measured(at.step, self.recorder.measure(self.session.lm, entry))

    def _write_state(self) -> None:
        if self._state_written != self.position.step:
            started = time.monotonic()
            process_group().on_main_process("the log", self.recorder.flush)
            write_state(self.recorder.run.path, self.updater, self.position)
            self._state_written, now = self.position.step, time.monotonic()
            self._state_due = now + max(SECONDS_BETWEEN_STATES, (now - started) / _SHARE_OF_TIME)

    def _enter(self, save: bool) -> Entry:
        at, lm = self.position, self.session.lm
        folder = self.recorder.run.path / "checkpoints" / f"step-{at.step}"
        if save and not folder.exists():
            progress = {
                "stage": self.settings["stage"],
                "step": at.step,
                "sequences": at.sequences,
                "tokens": at.tokens,
                "tasks": tasks_trained_on(self.recorder.run, at.sequences),
            }
            write_checkpoint(folder, lm.model, lm.tokenizer, progress)
        return self.recorder.enter(lm, at.step, at.sequences, at.tokens, saved=folder.exists())
