"""Choose when to measure a training so that measuring takes under 2% of its time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A little under the promise, since one measurement may take longer than the last.
_SHARE = 0.018
# Phases span decades of steps, so a long training gains nothing from points that are closer than this.
_LEAST_GROWTH = 1.01


class Pacer:
    """Keeps account of the time that a monitor takes from a training.

    Attributes:
        spent: The seconds that it has taken so far.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._started = clock, clock()
        self.spent = self._cost = 0.0
        self._last_step = 0

    @property
    def share(self) -> float:
        """The share of the time so far that the monitor has taken."""
        return self.spent / max(self._clock() - self._started, 1e-9)

    def is_due(self, step: int) -> bool:
        """Return whether there is time for a measurement now, and for one more should the training then end."""
        planned = 2 * self._cost
        has_time = self.spent + planned <= _SHARE * (self._clock() - self._started + planned)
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
        began = self._clock()
        try:
            yield
        finally:
            self._cost, self._last_step = self._clock() - began, step
