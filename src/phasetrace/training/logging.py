"""What a training says as it goes."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from phasetrace.analysis.headlines import headlines_in, nothing_to_amplify
from phasetrace.console import duration, log, number
from phasetrace.runs.records import Row
from phasetrace.runs.storage.step_log import Step, means_of

_SECONDS_BETWEEN_LINES = 30
_OF_STEPS = ("reward", "reward_margin", "kl")


class TrainingLogger:
    def __init__(self, steps: int, measured: frozenset[int], *, on_own_samples: bool) -> None:
        self._total, self._measured, self._on_own_samples = steps, measured, on_own_samples
        self._last_line = self._last_event = time.monotonic()
        self._seconds_a_step: deque[float] = deque(maxlen=1000)
        self._seconds_a_measuring = 0.0
        self._steps: list[Step] = []
        self._said: set[str] = set()

    def stepped(self, step: Step) -> None:
        self._steps.append(step)
        self._seconds_a_step.append(self._lap())
        if (note := step.get("note")) and note not in self._said:
            self._said.add(note)
            outcome = "The update is skipped." if step.get("skipped") else "Only the KL term is left."
            log.info("Step %s has nothing to learn from: %s %s", f"{step['step']:,}", note, outcome)
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES and step["step"] not in self._measured:
            self._say(step["step"], [])

    def measured(self, done: int, rows: Sequence[Row]) -> None:
        self._seconds_a_measuring = self._lap()
        self._say(done, rows)
        if done == 0 and self._on_own_samples and (why := nothing_to_amplify(rows)):
            log.info("At the start, %s", why)

    def _lap(self) -> float:
        before, self._last_event = self._last_event, time.monotonic()
        return self._last_event - before

    def _remaining(self, done: int) -> str:
        if not self._seconds_a_step or done == self._total:
            return ""
        measuring = self._seconds_a_measuring * sum(step > done for step in self._measured)
        return f" (about {duration(fmean(self._seconds_a_step) * (self._total - done) + measuring)} left)"

    def _say(self, done: int, rows: Sequence[Row]) -> None:
        means = {name: value for name, (value, _) in means_of(self._steps).items()}
        # A policy gradient's loss says nothing about progress.
        shown = [name for name in (*(("loss",) * (not self._on_own_samples)), *_OF_STEPS) if name in means]
        parts = [f"{name.replace('_', ' ')} {number(means[name])}" for name in shown]
        parts += [f"{one.title} {number(row['value'])}" for one in headlines_in(rows) if (row := one.row(rows))]
        if idle := sum("note" in step for step in self._steps):
            parts.append(f"nothing to learn in {idle} of {len(self._steps)} steps")
        if parts:
            log.info("[%s/%s] %s%s", f"{done:,}", f"{self._total:,}", ", ".join(parts), self._remaining(done))
        self._steps, self._last_line = [], time.monotonic()
