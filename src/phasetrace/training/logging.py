"""The lines that a training logs to the terminal: its start, its progress, its measurements and the time left."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from phasetrace.analysis.training.answer_length_checks import nothing_to_amplify
from phasetrace.analysis.training.headlines import headlines_in
from phasetrace.console import amount, duration, log, number, plural
from phasetrace.distributed import process_group
from phasetrace.runs.records import Row
from phasetrace.runs.storage.step_log import Step, means_of
from phasetrace.tasks.task import Task
from phasetrace.training.objectives.base import Objective, TrainingContext
from phasetrace.training.objectives.reference_model import trainable_weights

_SECONDS_BETWEEN_LINES = 30


class TrainingLogger:
    """Logs a progress line at each measured step, and every 30 seconds between them."""

    def __init__(self, context: TrainingContext, objective: Objective) -> None:
        self._context, self._objective = context, objective
        self._last_line_time = self._last_event_time = time.monotonic()
        self._step_seconds: deque[float] = deque(maxlen=1000)
        self._measuring_seconds = 0.0
        self._steps_since_line: list[Step] = []
        self._notes_logged: set[str] = set()

    def log_start(self, settings: Mapping[str, Any], strategy: str, resumed_step: int | None) -> None:
        """Say what is about to be trained, and where. `strategy` is `DDP`, `FSDP`, or empty for one process."""
        model = self._context.lm.model
        weights = amount(sum(weight.numel() for weight in trainable_weights(model).values()))
        processes = f"{process_group().world_size} processes ({model.device.type}), under {strategy}"
        resuming = "" if resumed_step is None else f" Resuming from step {resumed_step:,}."
        log.info(
            f"{settings['stage']}: {plural(settings['steps'], 'step')} of {weights} weights at a learning rate of "
            f"{settings['learning_rate']:g}, in {settings['precision']} on {processes if strategy else model.device}."
            + resuming
        )

    def log_step(self, step: Step) -> None:
        """Take note of a step. Each reason that a step has nothing to learn from is logged the first time only."""
        self._steps_since_line.append(step)
        self._step_seconds.append(self._seconds_since_event())
        if (note := step.get("note")) and note not in self._notes_logged:
            self._notes_logged.add(note)
            outcome = "The update is skipped." if step.get("skipped") else "Only the KL term is left."
            log.info("Step %s has nothing to learn from: %s %s", f"{step['step']:,}", note, outcome)
        is_due = time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES
        if is_due and step["step"] not in self._context.measured_steps:
            self._log_progress(step["step"], [])

    def log_measurements(self, step: int, rows: Sequence[Row]) -> None:
        """Log the main figures among the rows measured after `step`. At the start of RL, say if it is bound to fail."""
        self._measuring_seconds = self._seconds_since_event()
        self._log_progress(step, rows)
        if step == 0 and isinstance(self._objective.data, Task) and (reason := nothing_to_amplify(rows)):
            log.info("At the start, %s", reason)

    def _seconds_since_event(self) -> float:
        before, self._last_event_time = self._last_event_time, time.monotonic()
        return self._last_event_time - before

    def _time_left(self, step: int) -> str:
        if not self._step_seconds or step == self._context.steps:
            return ""
        measuring = self._measuring_seconds * sum(later > step for later in self._context.measured_steps)
        return f" (about {duration(fmean(self._step_seconds) * (self._context.steps - step) + measuring)} left)"

    def _log_progress(self, step: int, rows: Sequence[Row]) -> None:
        means, shown = means_of(self._steps_since_line), self._objective.progress_stats
        parts = [f"{name.replace('_', ' ')} {number(means[name][0])}" for name in shown if name in means]
        parts += [
            f"{figure.title} {number(row['value'])}" for figure in headlines_in(rows) if (row := figure.row(rows))
        ]
        if idle := sum("note" in logged for logged in self._steps_since_line):
            parts.append(f"nothing to learn in {idle} of {len(self._steps_since_line)} steps")
        if parts:
            log.info("[%s/%s] %s%s", f"{step:,}", f"{self._context.steps:,}", ", ".join(parts), self._time_left(step))
        self._steps_since_line, self._last_line_time = [], time.monotonic()
