"""Choosing the checkpoint that a worker measures next, when any number of other workers may share its sweep.

They agree through locks that the system frees when a process dies, so a dead worker's checkpoint is taken up again.
"""

import os
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from filelock import BaseFileLock, Timeout

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.hub import is_hub_outage
from phasetrace.console import log, plural
from phasetrace.errors import warn
from phasetrace.machine import local_lock_option, run_in_background
from phasetrace.runs.records import Weights, digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import lock, read_entries
from phasetrace.sweep.planned_checkpoint import PlannedCheckpoint

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class _LockedJob:
    """A job that this worker holds a lock on. `weights` is ready once its files have been fetched."""

    index: int
    weights: Future[Weights]
    lock: BaseFileLock


class WorkQueue:
    """Deals out the checkpoints of a sweep, and downloads the next one while the current one is measured.

    Each checkpoint has two locks. The "measuring" lock makes it one worker's alone. The "fetching" lock only reserves
    it for the worker that prefetches it: another with nothing else to do may still take it.
    """

    def __init__(self, run: Run, jobs: Sequence[PlannedCheckpoint], downloads: Downloads) -> None:
        self._run, self._jobs, self._downloads = run, jobs, downloads
        self._waiting = list(range(len(jobs)))
        self._failed_before = run.failures()
        if "SLURM_JOB_ID" in os.environ and (option := local_lock_option(run.path)):
            warn(f"{run.path} is mounted with {option}, so workers on other machines cannot share it safely.")

    @property
    def remaining(self) -> int:
        """The number of jobs that this worker has neither begun nor seen finished."""
        return len(self._waiting)

    def __iter__(self) -> Generator[tuple[int, Future[Weights]], None, None]:
        """Yield each job's index with its finished fetch. It is this worker's alone until the next is asked for."""
        prefetched, announced = None, False
        try:
            while self._waiting:
                current, prefetched = self._start(prefetched or self._lock_next(reserve=True)), None
                if current := current or self._lock_next(reserve=False):
                    try:
                        # The next fetch starts when this one has ended, and the one before is off the disk by now.
                        current.weights.exception()
                        self._waiting.remove(current.index)
                        prefetched = self._lock_next(reserve=True)
                        yield current.index, current.weights
                    finally:
                        self._release(current)
                elif self._waiting:
                    if not announced:
                        log.info("Waiting for other workers, which have %s.", plural(self.remaining, "checkpoint"))
                    announced = True
                    time.sleep(_POLL_SECONDS)
        finally:
            if prefetched:
                prefetched.lock.release()

    def _start(self, reserved: _LockedJob | None) -> _LockedJob | None:
        """Swap a reservation for the lock to measure. If another worker has taken the job, try the next one."""
        while reserved:
            if measuring := self._try_lock(reserved.index, "measuring"):
                reserved.lock.release()
                return _LockedJob(reserved.index, reserved.weights, measuring)
            reserved.weights.exception()
            self._release(reserved)
            reserved = self._lock_next(reserve=True)
        return None

    def _lock_next(self, *, reserve: bool) -> _LockedJob | None:
        """Lock the first free job and start to fetch it. With `reserve`, only its "fetching" lock is held."""
        for index in list(self._waiting):
            reservation = self._try_lock(index, "fetching") if reserve else None
            if reserve and not reservation:
                continue
            if measuring := self._try_lock(index, "measuring"):
                if reservation:
                    measuring.release()
                self._downloads.reserve(self._jobs[index].needed_files)
                return _LockedJob(
                    index, run_in_background(partial(self._fetch, self._jobs[index])), reservation or measuring
                )
            if reservation:
                reservation.release()
        return None

    def _try_lock(self, index: int, purpose: str) -> BaseFileLock | None:
        """Return the acquired lock, or None if another worker holds it or has dealt with the checkpoint."""
        job = self._jobs[index]
        address = job.checkpoint.address
        file_lock = lock(self._run, f"{purpose}-{digest([address, [series.id for series in job.series]])}")
        try:
            file_lock.acquire(timeout=0)
        except Timeout:
            return None
        entry = next(entry for entry in read_entries(self._run) if entry.checkpoint.address == address)
        has_failed = entry.error and address not in self._failed_before and not is_hub_outage(entry.error)
        if has_failed or not job.missing_series(self._run, job.weights or entry.weights):
            self._waiting.remove(index)
            file_lock.release()
            return None
        return file_lock

    def _fetch(self, job: PlannedCheckpoint) -> Weights:
        weights = job.read_weights()
        self._downloads.fetch(job.needed_files)
        return weights

    def _release(self, job: _LockedJob) -> None:
        self._downloads.release(self._jobs[job.index].needed_files)
        job.lock.release()
