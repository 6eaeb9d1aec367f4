"""Comparing two mathematical expressions in a subprocess, which any thread can kill if it takes too long."""

import atexit
import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from phasetrace.errors import PhasetraceError

# The worker stops itself when its CPU time is up. Killing it is the last resort, since it is slow to start.
_SECONDS_PER_ANSWER = 1.0
_GRACE_SECONDS = 0.8
_SECONDS_TO_START = 120
_MAX_CACHED = 100_000


class TooCostly(Exception):
    """Raised when an answer would take too long to evaluate."""


class _AlgebraProcess:
    """A running `algebra_worker.py`, which answers one line of JSON with one word."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("algebra_worker.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a session of its own, so that it survives a Ctrl-C that a training defers until it has saved.
        self._process = subprocess.Popen([sys.executable, "-P", script], text=True, start_new_session=True, **pipes)  # type: ignore[call-overload]
        self._parent_pid = os.getpid()
        self._lines: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._read_lines, daemon=True).start()
        if self._next_line(_SECONDS_TO_START) != "ready":
            self.stop()
            raise PhasetraceError(f"The process that compares expressions did not start. To see why, run {script}.")

    def ask(self, first: str, second: str, seconds: float) -> str:
        """Return `same`, `different` or `costly`; or an empty string if the process died or did not reply in time."""
        with suppress(OSError):
            print(json.dumps([first, second, seconds]), file=self._process.stdin, flush=True)
        return self._next_line(seconds + _GRACE_SECONDS)

    def is_usable(self) -> bool:
        """Whether the process is alive and was started by this one. A forked child must not share its parent's."""
        return self._parent_pid == os.getpid() and self._process.poll() is None

    def stop(self) -> None:
        """Kill the process, unless this is a forked child and it belongs to the parent."""
        if self._parent_pid == os.getpid():
            self._process.kill()
            self._process.wait()
            with suppress(OSError):
                self._process.stdin.close()

    def _read_lines(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line.strip())
        self._lines.put("")

    def _next_line(self, seconds: float) -> str:
        try:
            return self._lines.get(timeout=seconds)
        except queue.Empty:
            return ""


_lock = threading.Lock()
_workers: list[_AlgebraProcess] = []
_cache: dict[tuple[str, str], bool] = {}
atexit.register(lambda: [worker.stop() for worker in _workers])  # type: ignore[func-returns-value]


def same_expression(first: str, second: str, seconds_spent: list[float]) -> bool:
    """Whether two LaTeX expressions have the same value. Raises `TooCostly` if there is no time to find out.

    `seconds_spent` is a list of one number: the time that all parts of this answer have used so far. The call adds to
    it.
    """
    with _lock:
        if (first, second) in _cache:
            return _cache[first, second]
        if seconds_spent[0] >= _SECONDS_PER_ANSWER:
            raise TooCostly
        if not _workers or not _workers[0].is_usable():
            _workers[:] = [_AlgebraProcess()]
        start, reply = time.monotonic(), ""
        try:
            reply = _workers[0].ask(first, second, _SECONDS_PER_ANSWER - seconds_spent[0])
        finally:
            # Also after an interrupt: a late reply would be taken for the next question's.
            if not reply:
                _workers.pop().stop()
        seconds_spent[0] += time.monotonic() - start
        if reply not in ("same", "different"):
            raise TooCostly
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        _cache[first, second] = reply == "same"
        return reply == "same"
