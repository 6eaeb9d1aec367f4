"""Choose when to measure a training so that measuring takes under 2% of its time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A little under the promise, since one measurement may take longer than the last.
_SHARE = 0.016
# Phases span decades of steps, so a long training gains nothing from points that are closer than this.
_LEAST_GROWTH = 1.01
# The rest of a training is foreseen from at least this many steps, and is taken to be this share of what they suggest.
_STEPS_TO_TIME, _CAUTION = 8, 0.7


class Pacer:
    """Keeps account of the time that a monitor takes from a training.

    Args:
        steps: The training's length, if that is known. Its whole allowance is then spread over a log axis of steps.
        clock: Gives the time in seconds.

    Attributes:
        spent: The seconds that it has taken so far.
    """

    def __init__(self, steps: int | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._steps, self._clock, self._started = steps, clock, clock()
        self.spent = self._spent_measuring = self._cost = 0.0
        self._last_step = 0
        # The first two steps that it was asked about, each with the training's own time until then.
        self._first: list[tuple[int, float]] = []

    @property
    def share(self) -> float:
        """The share of the time so far that the monitor has taken."""
        return self.spent / max(self._clock() - self._started, 1e-9)

    def is_due(self, step: int) -> bool:
        """Return whether there is time for a measurement now, and for one more and the report at the end."""
        trained = self._clock() - self._started - self.spent
        if not self._first:
            self._spent_measuring = self.spent
        self._first = [*self._first, (step, trained)][:2]
        # Logging goes on at every step, so it has its part of the share first.
        share = _SHARE - (self.spent - self._spent_measuring) / max(trained, 1e-9)
        # The first steps are left out of the speed, since they include compiling.
        since, then = self._first[-1]
        if self._steps and since + _STEPS_TO_TIME <= step < self._steps:
            whole = trained + _CAUTION * (trained - then) / (step - since) * (self._steps - step)
            trained = max(trained, whole * math.log(step / max(since, 1)) / math.log(self._steps / max(since, 1)))
        has_time = self._spent_measuring + 3 * self._cost <= share * trained
        return has_time and not self._last_step <= step <= _LEAST_GROWTH * self._last_step

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count the time inside the block as the monitor's."""
        began = self._clock()
        try:
            yield
        finally:
            self.spent += self._clock() - began

    @contextmanager
    def measuring(self, step: int) -> Iterator[None]:
        """Take the time inside the block as the cost of a measurement. It must lie within `timing`."""
        self._cost, self._last_step = 0.0, step
        with self.finishing_measurement():
            yield

    @contextmanager
    def finishing_measurement(self) -> Iterator[None]:
        """Add the time inside the block to the cost of the last measurement. It must lie within `timing`."""
        began = self._clock()
        try:
            yield
        finally:
            taken = self._clock() - began
            self._cost += taken
            self._spent_measuring += taken
