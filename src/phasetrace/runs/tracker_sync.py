"""Keeping a tracker's curves the same as a run's."""

import os
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from phasetrace.console import counted, log
from phasetrace.errors import InputError, PhasetraceError, first_line, warn
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run, is_run, lock, read_entries, training_of
from phasetrace.runs.storage.step_log import AXES
from phasetrace.runs.trackers import Tracker, TrackerPoint, tracker_named

_SECONDS_BETWEEN_COPIES = 30.0


class Mirror:
    """Copies a run's rows and steps to `tensorboard`, `tensorboard:DIR`, `wandb` or `wandb:PROJECT`.

    `copy` does so once. In a `with` block it goes on as the run grows, and a tracker that fails costs only a warning.
    """

    def __init__(self, run: str | os.PathLike[str], *trackers: str) -> None:
        if not trackers:
            raise InputError("Name a tracker: tensorboard or wandb.")
        self._path = Path(run).expanduser()
        self._copies = [_Copy(tracker_named(name, self._path), name) for name in dict.fromkeys(trackers)]
        self._ended = threading.Event()

    def copy(self) -> None:
        points = points_of(run := Run.open(self._path))
        for one in self._copies:
            try:
                if not one.update(run, points):
                    log.info("Another process is already copying this run to %s.", one.tracker)
            except Exception as error:
                raise PhasetraceError(f"The run cannot be copied to {one.tracker}: {first_line(error)}") from error
            finally:
                one.close()

    def __enter__(self) -> "Mirror":
        self._ended.clear()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _follow(self) -> None:
        live, ending = list(self._copies), False
        while live and not ending:
            ending = self._ended.wait(_SECONDS_BETWEEN_COPIES)
            for one in list(live) if is_run(self._path) else []:
                try:
                    one.update(run := Run.open(self._path), points_of(run))
                except Exception as error:
                    live.remove(one)
                    warn(f"Copying to {one.tracker} has stopped: {first_line(error)} Use `export --mirror` later.")
        for one in self._copies:
            with suppress(Exception):
                one.close()


class _Copy:
    def __init__(self, tracker: Tracker, name: str) -> None:
        self.tracker, self._name = tracker, name
        self._sent: set[TrackerPoint] = set()
        self._held: BaseFileLock | None = None

    def update(self, run: Run, points: set[TrackerPoint]) -> bool:
        """False if another of a sweep's workers is doing it."""
        self._held = self._held or FileLock(lock(run, f"mirror-{digest(self._name)}").lock_file, thread_local=False)
        try:
            if not self._held.is_locked:
                self._held.acquire(timeout=0)
        except Timeout:
            return False
        reached = {(one.stage, one.tag): one.step for one in sorted(self._sent)}
        late = any(one.step <= reached.get((one.stage, one.tag), -1) for one in points - self._sent)
        if points and (not self._sent or self._sent - points or (late and self.tracker.in_order)):
            self.tracker.close()
            self.tracker.start()
            self._sent = set()
        self.tracker.write(sorted(points - self._sent))
        self._sent |= points
        return True

    def close(self) -> None:
        try:
            self.tracker.close()
            if self._sent:
                log.info("Copied %s to %s.", counted(len(self._sent), "value"), self.tracker)
        finally:
            self._sent = set()
            if self._held:
                self._held.release()


def points_of(run: Run) -> set[TrackerPoint]:
    """Checkpoints with no step, or with another's, form the stage `checkpoints`, by their place in the run."""
    held = [entry.checkpoint for entry in read_entries(run)]
    uses = Counter((one.stage, one.step) for one in held)
    places = {
        one.address: ("checkpoints", at)
        if one.step is None or uses[one.stage, one.step] > 1
        else (one.stage or "run", one.step)
        for at, one in enumerate(held)
    }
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
