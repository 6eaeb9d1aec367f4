"""Which checkpoint a worker measures next, when any number of others may share its sweep.

They agree through locks that the system frees when a process dies, so a dead worker's checkpoint is taken up again.
"""

import os
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from filelock import BaseFileLock, Timeout

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.hub import may_pass
from phasetrace.console import counted, log
from phasetrace.errors import warn
from phasetrace.machine import in_background, locks_stay_local
from phasetrace.runs.records import Series, Weights, digest
from phasetrace.runs.run import Run, finished_keys, lock, read_entries
from phasetrace.sweep.plan import Planned

_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass(frozen=True)
class _Fetch:
    at: int
    weights: Future[Weights]
    held: BaseFileLock


class WorkQueue:
    """A worker reserves the checkpoint that it fetches ahead. One with nothing else to do may still take that."""

    def __init__(self, run: Run, jobs: Sequence[Planned], series: Sequence[Series], downloads: Downloads) -> None:
        self._run, self._jobs, self._series, self._downloads = run, jobs, series, downloads
        self._waiting = list(range(len(jobs)))
        self._failed_before = run.failures()
        if "SLURM_JOB_ID" in os.environ and (option := locks_stay_local(run.path)):
            warn(f"{run.path} is mounted with {option}, so workers on other machines cannot share it safely.")

    @property
    def left(self) -> int:
        return len(self._waiting)

    def missing(self, at: int, weights: Weights) -> list[int]:
        """The places of the series that a job lacks."""
        checkpoint, finished = self._jobs[at].checkpoint, finished_keys(self._run)
        return [place for place, one in enumerate(self._series) if one.key(checkpoint, weights) not in finished]

    def __iter__(self) -> Generator[tuple[int, Future[Weights]], None, None]:
        """Each job with its fetch, which has ended. It is this worker's alone until the next is asked for."""
        ahead, announced = None, False
        try:
            while self._waiting:
                current, ahead = self._started(ahead or self._fetch_first(reserving=True)), None
                if current := current or self._fetch_first(reserving=False):
                    try:
                        # The next fetch starts when this one has ended, and the one before is off the disk by now.
                        current.weights.exception()
                        self._waiting.remove(current.at)
                        ahead = self._fetch_first(reserving=True)
                        yield current.at, current.weights
                    finally:
                        self._drop(current)
                elif self._waiting:
                    if not announced:
                        log.info("Waiting for other workers, which have %s.", counted(self.left, "checkpoint"))
                    announced = True
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            if ahead:
                ahead.held.release()

    def _started(self, reserved: _Fetch | None) -> _Fetch | None:
        if reserved is None:
            return None
        if held := self._claim(reserved.at, "measuring"):
            reserved.held.release()
            return _Fetch(reserved.at, reserved.weights, held)
        reserved.weights.exception()
        self._drop(reserved)
        return self._started(self._fetch_first(reserving=True))

    def _fetch_first(self, *, reserving: bool) -> _Fetch | None:
        for at in list(self._waiting):
            reservation = self._claim(at, "fetching") if reserving else None
            if reserving and not reservation:
                continue
            if held := self._claim(at, "measuring"):
                if reservation:
                    held.release()
                return _Fetch(at, self._fetch_behind(at), reservation or held)
            if reservation:
                reservation.release()
        return None

    def _claim(self, at: int, purpose: str) -> BaseFileLock | None:
        """None if another worker holds the lock, or has dealt with the checkpoint."""
        address = self._jobs[at].checkpoint.address
        held = lock(self._run, f"{purpose}-{digest([address, [one.id for one in self._series]])}")
        try:
            held.acquire(timeout=0)
        except Timeout:
            return None
        entry = next(one for one in read_entries(self._run) if one.checkpoint.address == address)
        weights = self._jobs[at].weights or entry.weights
        has_failed = entry.error and address not in self._failed_before and not may_pass(entry.error)
        if has_failed or (weights and not self.missing(at, weights)):
            self._waiting.remove(at)
            held.release()
            return None
        return held

    def _fetch_behind(self, at: int) -> Future[Weights]:
        job = self._jobs[at]

        def fetch() -> Weights:
            weights = job.read_weights()
            self._downloads.fetch(job.needed)
            return weights

        self._downloads.reserve(job.needed)
        return in_background(fetch)

    def _drop(self, fetch: _Fetch) -> None:
        self._downloads.release(self._jobs[fetch.at].needed)
        fetch.held.release()
