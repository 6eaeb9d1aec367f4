"""Comparing expressions in another process, which can be killed from any thread."""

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

# The worker stops itself after its share of processor time. Killing it is the last resort, since it is slow to start.
_SECONDS = 1.0
_GRACE = 0.8
_SECONDS_TO_START = 120
_MOST_REMEMBERED = 100_000


class TooCostly(Exception):
    """An answer would take too long to evaluate."""


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("algebra_worker.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a session of its own, so that a Ctrl-C which a training holds back does not end it.
        self._process = subprocess.Popen([sys.executable, "-P", script], text=True, start_new_session=True, **pipes)  # type: ignore[call-overload]
        self._owner = os.getpid()
        self._lines: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        if self._reply(_SECONDS_TO_START) != "ready":
            self.stop()
            raise PhasetraceError(f"The process that compares expressions did not start. To see why, run {script}.")

    def ask(self, first: str, second: str, seconds: float) -> str:
        with suppress(OSError):
            print(json.dumps([first, second, seconds]), file=self._process.stdin, flush=True)
        return self._reply(seconds + _GRACE)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def stop(self) -> None:
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            with suppress(OSError):
                self._process.stdin.close()

    def _listen(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line.strip())
        self._lines.put("")

    def _reply(self, seconds: float) -> str:
        try:
            return self._lines.get(timeout=seconds)
        except queue.Empty:
            return ""


_lock = threading.Lock()
_workers: list[_Worker] = []
_known: dict[tuple[str, str], bool] = {}
atexit.register(lambda: [worker.stop() for worker in _workers])  # type: ignore[func-returns-value]


def same_expression(first: str, second: str, spent: list[float]) -> bool:
    """`spent` holds the seconds that this answer has had so far, and is added to."""
    with _lock:
        if (first, second) in _known:
            return _known[first, second]
        if spent[0] >= _SECONDS:
            raise TooCostly
        if not _workers or not _workers[0].is_usable():
            _workers[:] = [_Worker()]
        start, reply = time.monotonic(), ""
        try:
            reply = _workers[0].ask(first, second, _SECONDS - spent[0])
        finally:
            # Also after an interrupt: a late reply would be taken for the next question's.
            if not reply:
                _workers.pop().stop()
        spent[0] += time.monotonic() - start
        if reply not in ("same", "different"):
            raise TooCostly
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        _known[first, second] = reply == "same"
        return reply == "same"
