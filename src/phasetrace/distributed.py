"""The processes of one launch, working on one thing. Outside a launch, the team is one process and costs nothing."""

import pickle
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any, TypeVar

from phasetrace.errors import InputError, PhasetraceError, first_line

T = TypeVar("T")

_ITEMS_A_ROUND = 64


class ProcessGroupError(PhasetraceError):
    """The processes can no longer work together, so this one must end without waiting for another."""


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must make the same calls in the same order. Each call's `purpose` is compared, to make sure.

    `exchange` takes this process's value, and gives those of all.
    """

    rank: int = 0
    world_size: int = 1
    exchange: Callable[[Any], list[Any]] = lambda value: [value]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, purpose: str, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        try:
            purposes, values = zip(*self.exchange((purpose, value)), strict=True)
        except RuntimeError as error:
            raise ProcessGroupError(f"Another process has ended or cannot be reached: {first_line(error)}") from error
        if len(set(purposes)) > 1:
            steps = "; ".join(f"{rank} at {one}" for rank, one in enumerate(purposes))
            raise ProcessGroupError(f"The processes have fallen out of step ({steps}). Run again to resume.")
        return list(values)

    def require_same(self, what: str, value: object) -> None:
        if any(other != value for other in self.all_gather(what, value)):
            raise InputError(f"The processes differ in their {what}. Give them all the same command, files and seed.")

    def collectively(self, purpose: str, work: Callable[[], T]) -> T:
        """This process's result, of work that may itself use the team. If it fails in one, it fails in all."""
        results: list[T] = []
        self._outcomes(purpose, lambda: results.append(work()))
        return results[0]

    def on_every_process(self, purpose: str, work: Callable[[], T]) -> list[T]:
        """Everyone's result, of work that each does alone. If it fails in one, it fails in all."""

        def alone() -> T:
            with use_process_group(SINGLE_PROCESS):
                return work()

        return self._outcomes(purpose, alone)

    def on_main_process(self, purpose: str, work: Callable[[], T]) -> T:
        """The first process does the work alone, and all get its result or its error."""
        nothing: Any = None
        return self.on_every_process(purpose, work if self.is_main else lambda: nothing)[0]

    def gather_stream(self, purpose: str, items: Iterator[T]) -> Iterator[T]:
        """Everyone's items, a few at a time."""
        if self.world_size == 1:
            yield from items
            return
        while any(parts := self.on_every_process(purpose, lambda: list(islice(items, _ITEMS_A_ROUND)))):
            yield from chain.from_iterable(parts)

    def own_slice(self, costs: Sequence[int]) -> range:
        """This process's run of the items, at about equal cost. Neighbours stay together, since they share prompts."""
        middles = [2 * end - cost for end, cost in zip(accumulate(costs), costs, strict=True)]
        edges = (bisect_left(middles, 2 * sum(costs) * rank / self.world_size) for rank in (self.rank, self.rank + 1))
        return range(*edges)

    def _outcomes(self, purpose: str, work: Callable[[], T]) -> list[T]:
        if self.world_size == 1:
            return [work()]
        try:
            outcomes: list[tuple[Any, Any]] = self.all_gather(purpose, (work(), None))
        except ProcessGroupError:
            raise
        except Exception as error:
            try:
                outcomes = self.all_gather(purpose, (None, _sendable(error)))
            except ProcessGroupError:
                raise ProcessGroupError(f"Process {self.rank} failed alone: {first_line(error)}") from error
            if not any(earlier for _, earlier in outcomes[: self.rank]):
                raise
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]


def _sendable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {first_line(error)}")
    return copy


SINGLE_PROCESS = ProcessGroup()
_current: ContextVar[ProcessGroup] = ContextVar("team", default=SINGLE_PROCESS)


def process_group() -> ProcessGroup:
    return _current.get()


@contextmanager
def use_process_group(processes: ProcessGroup) -> Iterator[ProcessGroup]:
    token = _current.set(processes)
    try:
        yield processes
    finally:
        _current.reset(token)
