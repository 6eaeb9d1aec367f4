"""Copy a run's curves to experiment trackers, once or for as long as the run grows."""

import os
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from phasetrace.console import log, plural
from phasetrace.errors import InputError, PhasetraceError, first_line, warn
from phasetrace.runs.duplicate_weights import copies_in
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run, latest_series, read_measurements
from phasetrace.runs.storage.manifest import is_run, lock, read_entries, training_of
from phasetrace.runs.storage.step_log import AXES, log_identity, read_new_steps
from phasetrace.runs.trackers import Tracker, TrackerPoint, make_tracker

_SECONDS_BETWEEN_COPIES = 30.0


class Mirror:
    """Copies a run's rows and logged steps to TensorBoard or Weights & Biases.

    Call `copy` to do so once. In a `with` block it copies every 30 seconds and at the end, and a tracker that fails
    costs only a warning.

    Args:
        run: A `Run`, or its folder. For a `with` block, it need not exist yet.
        *trackers: Each is `tensorboard`, `tensorboard:DIR`, `wandb` or `wandb:PROJECT`.
    """

    def __init__(self, run: str | os.PathLike[str], *trackers: str) -> None:
        if not trackers:
            raise InputError("Name a tracker: tensorboard or wandb.")
        self._path = Path(run).expanduser()
        self._sessions = [_TrackerSession(make_tracker(name, self._path), name) for name in dict.fromkeys(trackers)]
        self._ended = threading.Event()

    def copy(self) -> None:
        """Copy the run as it is now to each tracker, or raise a `PhasetraceError` if one fails."""
        run = Run.open(self._path)
        for session in self._sessions:
            try:
                if not session.update(run):
                    log.info("Another process is already copying this run to %s.", session.tracker)
            except Exception as error:
                raise PhasetraceError(f"The run cannot be copied to {session.tracker}: {first_line(error)}") from error
            finally:
                session.close()

    def __enter__(self) -> "Mirror":
        self._ended.clear()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _follow(self) -> None:
        """Copy the run at intervals until the `with` block ends, and then once more."""
        live, ending, run = list(self._sessions), False, None
        while live and not ending:
            ending = self._ended.wait(_SECONDS_BETWEEN_COPIES)
            for session in list(live) if is_run(self._path) else []:
                try:
                    # One `Run` throughout, since it reads only the rows that are new to it.
                    session.update(run := run or Run.open(self._path))
                except Exception as error:
                    live.remove(session)
                    warn(f"Copying to {session.tracker} has stopped: {first_line(error)} Use `export --mirror` later.")
        for session in self._sessions:
            with suppress(Exception):
                session.close()


class _TrackerSession:
    """One tracker, with the points that have been sent to it and the lock that keeps other processes out."""

    def __init__(self, tracker: Tracker, name: str) -> None:
        self.tracker, self._name = tracker, name
        # The measurements that have been sent, and how much of which log.
        self._sent: set[TrackerPoint] = set()
        self._log: tuple[int, int] | None = None
        self._offset = self._count = 0
        self._lock: BaseFileLock | None = None

    def update(self, run: Run) -> bool:
        """Send the new points, or start afresh if sent ones have changed or new ones would be out of order.

        Return False, and send nothing, if another of a sweep's workers is copying to this tracker.
        """
        self._lock = self._lock or FileLock(lock(run, f"mirror-{digest(self._name)}").lock_file, thread_local=False)
        try:
            if not self._lock.is_locked:
                self._lock.acquire(timeout=0)
        except Timeout:
            return False
        points, identity = _measured_points(run), log_identity(run.path)
        reached = {(point.stage, point.tag): point.step for point in sorted(self._sent)}
        late = any(point.step <= reached.get((point.stage, point.tag), -1) for point in points - self._sent)
        is_outdated = (
            self._sent - points or (late and self.tracker.in_order) or (self._offset and identity != self._log)
        )
        if is_outdated or not self._count:
            self._sent, self._offset, self._count = set(), 0, 0
        (steps, self._offset), self._log = read_new_steps(run.path, self._offset), identity
        stage = training_of(run).get("stage", "training")
        logged = {
            TrackerPoint(stage, step["step"], f"training/{name}", value)
            for step in steps
            for name, value in step.items()
            if name not in AXES and isinstance(value, int | float)
        }
        if new := sorted((points - self._sent) | logged):
            if not self._count:
                self.tracker.close()
                self.tracker.start()
            self.tracker.write(new)
        self._sent, self._count = points, self._count + len(new)
        return True

    def close(self) -> None:
        """Close the tracker, log how much was copied, and release the lock."""
        try:
            self.tracker.close()
            if self._count:
                log.info("Copied %s to %s.", plural(self._count, "value"), self.tracker)
        finally:
            self._count = 0
            if self._lock:
                self._lock.release()


def _measured_points(run: Run) -> set[TrackerPoint]:
    """Return every measured value, except those of stale copies.

    Checkpoints with no step, or with another's step, form the stage `checkpoints`, numbered by their place in the run.
    """
    checkpoints = [entry.checkpoint for entry in read_entries(run)]
    uses = Counter((checkpoint.stage, checkpoint.step) for checkpoint in checkpoints)
    places: dict[str, tuple[str, int]] = {}
    for index, checkpoint in enumerate(checkpoints):
        if checkpoint.step is None or uses[checkpoint.stage, checkpoint.step] > 1:
            places[checkpoint.address] = "checkpoints", index
        else:
            places[checkpoint.address] = checkpoint.stage or "run", checkpoint.step
    copies, points = copies_in(run), set()
    for series in latest_series(run):
        by_address = {entry.checkpoint.address: rows for entry, _, rows in read_measurements(run, series)}
        for address in (by_address.keys() & places.keys()) - copies.within(by_address).stale.keys():
            points |= {
                TrackerPoint(*places[address], f"{row['measure']}/{row['variant']}/{row['metric']}", row["value"])
                for row in by_address[address]
                if row["value"] is not None
            }
    return points
