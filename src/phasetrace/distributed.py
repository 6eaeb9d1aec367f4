"""Collective operations for torchrun and accelerate. With one process they simply call the work."""

import pickle
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any, TypeVar, cast

from phasetrace.errors import InputError, PhasetraceError, first_line

T = TypeVar("T")

_ITEMS_PER_GATHER = 64


class ProcessGroupError(PhasetraceError):
    """The processes can no longer communicate, so this one must exit without waiting for the others."""


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that were launched together, as one of them sees them. The default is a single process.

    Every process must make the same calls in the same order. Each call names its `purpose`, and the processes compare
    those, so that a mismatch raises an error instead of hanging.

    Attributes:
        rank: This process's number, from 0. Rank 0 is the main process.
        world_size: The number of processes.
        exchange: The transport. It takes this process's value, and returns every process's, by rank.
    """

    rank: int = 0
    world_size: int = 1
    exchange: Callable[[Any], list[Any]] = lambda value: [value]

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone writes files and logs."""
        return self.rank == 0

    def all_gather(self, purpose: str, value: T) -> list[T]:
        """Send a value to all processes, and return every process's value, by rank."""
        if self.world_size == 1:
            return [value]
        try:
            purposes, values = zip(*self.exchange((purpose, value)), strict=True)
        except RuntimeError as error:
            raise ProcessGroupError(f"Another process has ended or cannot be reached: {first_line(error)}") from error
        if len(set(purposes)) > 1:
            steps = "; ".join(f"{rank} at {reached}" for rank, reached in enumerate(purposes))
            raise ProcessGroupError(f"The processes have fallen out of step ({steps}). Run again to resume.")
        return list(values)

    def require_same(self, what: str, value: object) -> None:
        """Raise an `InputError` that names `what`, unless all processes have an equal value."""
        if any(other != value for other in self.all_gather(what, value)):
            raise InputError(f"The processes differ in their {what}. Give them all the same command, files and seed.")

    def collectively(self, purpose: str, work: Callable[[], T]) -> T:
        """Run work that may itself use collective operations, and return this process's result.

        If it fails in one process, it fails in all.
        """
        results: list[T] = []
        self._gather_results(purpose, lambda: results.append(work()))
        return results[0]

    def on_every_process(self, purpose: str, work: Callable[[], T]) -> list[T]:
        """Run the work in each process as if that were alone, and return all results, by rank.

        If it fails in one process, it fails in all.
        """

        def alone() -> T:
            with use_process_group(SINGLE_PROCESS):
                return work()

        return self._gather_results(purpose, alone)

    def on_main_process(self, purpose: str, work: Callable[[], T]) -> T:
        """Run the work in the main process alone. Every process gets its result or its error."""
        return self.on_every_process(purpose, work if self.is_main else lambda: cast(T, None))[0]

    def gather_stream(self, purpose: str, items: Iterator[T]) -> Iterator[T]:
        """Yield the items of all processes, which are gathered a few at a time to bound the memory."""
        if self.world_size == 1:
            yield from items
            return
        while any(parts := self.on_every_process(purpose, lambda: list(islice(items, _ITEMS_PER_GATHER)))):
            yield from chain.from_iterable(parts)

    def local_slice(self, costs: Sequence[int]) -> range:
        """Return the indices of the items that this process takes, so that all have about equal cost.

        The indices are consecutive, because neighbouring items share prompts.
        """
        middles = [2 * end - cost for end, cost in zip(accumulate(costs), costs, strict=True)]
        edges = (bisect_left(middles, 2 * sum(costs) * rank / self.world_size) for rank in (self.rank, self.rank + 1))
        return range(*edges)

    def _gather_results(self, purpose: str, work: Callable[[], T]) -> list[T]:
        """Run the work and gather its results. If any process failed, raise the lowest rank's error."""
        if self.world_size == 1:
            return [work()]
        try:
            outcomes: list[tuple[Any, Any]] = self.all_gather(purpose, (work(), None))
        except ProcessGroupError:
            raise
        except Exception as error:
            try:
                outcomes = self.all_gather(purpose, (None, _picklable(error)))
            except ProcessGroupError:
                raise ProcessGroupError(f"Process {self.rank} failed alone: {first_line(error)}") from error
            if not any(earlier for _, earlier in outcomes[: self.rank]):
                raise
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]


def _picklable(error: Exception) -> Exception:
    """Return a copy of the error that can be sent to other processes, or else a `RuntimeError` with its text."""
    with suppress(Exception):
        return cast(Exception, pickle.loads(pickle.dumps(error)))
    return RuntimeError(f"{type(error).__name__}: {first_line(error)}")


SINGLE_PROCESS = ProcessGroup()
_current: ContextVar[ProcessGroup] = ContextVar("process_group", default=SINGLE_PROCESS)


def process_group() -> ProcessGroup:
    """Return the current process group, which is a single process outside `use_process_group`."""
    return _current.get()


@contextmanager
def use_process_group(group: ProcessGroup) -> Iterator[ProcessGroup]:
    """Make a process group the current one inside the block."""
    token = _current.set(group)
    try:
        yield group
    finally:
        _current.reset(token)
