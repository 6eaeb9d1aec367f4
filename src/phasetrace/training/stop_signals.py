"""Hold back Ctrl-C and a scheduler's SIGTERM until the training step is complete and can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from phasetrace.console import log
from phasetrace.machine import launch_rank


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second Ctrl-C stops at once, losing the steps since the last save.

    Other repeats are ignored: a scheduler and a launcher each pass on the same SIGTERM, and a launcher the same Ctrl-C.
    """
    stop, is_launched = threading.Event(), launch_rank() is not None

    def handle(number: int, _: Any) -> None:
        if not stop.is_set():
            stop.set()
            hint = "" if is_launched else " Press Ctrl-C again to stop without saving."
            log.info("Stopping after this step, and saving.%s", hint)
        elif number == signal.SIGINT and not is_launched:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
