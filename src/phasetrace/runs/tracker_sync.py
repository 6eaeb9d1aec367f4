"""Copy a run's curves to experiment trackers, once or for as long as the run grows."""

import os
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from phasetrace.console import log, plural
from phasetrace.errors import InputError, PhasetraceError, first_line, warn
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run, lock, read_entries, training_of
from phasetrace.runs.storage.step_log import AXES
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
        points = _points_of(run := Run.open(self._path))
        for session in self._sessions:
            try:
                if not session.update(run, points):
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
        live, ending = list(self._sessions), False
        while live and not ending:
            ending = self._ended.wait(_SECONDS_BETWEEN_COPIES)
            for session in list(live) if is_run(self._path) else []:
                try:
                    session.update(run := Run.open(self._path), _points_of(run))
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
        self._sent: set[TrackerPoint] = set()
        self._lock: BaseFileLock | None = None

    def update(self, run: Run, points: set[TrackerPoint]) -> bool:
        """Send the new points, or start afresh if sent ones have changed or new ones would be out of order.

        Return False, and send nothing, if another of a sweep's workers is copying to this tracker.
        """
        self._lock = self._lock or FileLock(lock(run, f"mirror-{digest(self._name)}").lock_file, thread_local=False)
        try:
            if not self._lock.is_locked:
                self._lock.acquire(timeout=0)
        except Timeout:
            return False
        reached = {(point.stage, point.tag): point.step for point in sorted(self._sent)}
        late = any(point.step <= reached.get((point.stage, point.tag), -1) for point in points - self._sent)
        if points and (not self._sent or self._sent - points or (late and self.tracker.in_order)):
            self.tracker.close()
            self.tracker.start()
            self._sent = set()
        self.tracker.write(sorted(points - self._sent))
        self._sent |= points
        return True

    def close(self) -> None:
        """Close the tracker, log how much was copied, and release the lock."""
        try:
            self.tracker.close()
            if self._sent:
                log.info("Copied %s to %s.", plural(len(self._sent), "value"), self.tracker)
        finally:
            self._sent = set()
            if self._lock:
                self._lock.release()


def _points_of(run: Run) -> set[TrackerPoint]:
    """Return every value to send, except those of stale copies.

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
    points = {
        TrackerPoint(*places[row["checkpoint"]], f"{row['measure']}/{row['variant']}/{row['metric']}", row["value"])
        for row in run.rows()
        if row["measure"] != "training" and row["checkpoint"] in places and row["value"] is not None
        if not row.get("stale")
    }
    stage = training_of(run).get("stage", "training")
    return points | {
        TrackerPoint(stage, step["step"], f"training/{name}", value)
        for step in run.steps()
        for name, value in step.items()
        if name not in AXES and isinstance(value, int | float)
    }
