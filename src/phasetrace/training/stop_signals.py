"""Ctrl-C, and a scheduler's SIGTERM, held back until the step is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from phasetrace.console import log
from phasetrace.machine import launch_rank


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first signal sets the event. A second Ctrl-C stops at once, and costs the steps since the last save.

    A scheduler and a launcher each pass on the same SIGTERM, and a launcher the same Ctrl-C.
    """
    asked = threading.Event()

    def handle(kind: int, _: Any) -> None:
        if asked.is_set():
            if kind == signal.SIGINT and launch_rank() is None:
                raise KeyboardInterrupt
            return
        asked.set()
        log.info(
            "Stopping after this step, and saving.%s",
            " Press Ctrl-C again to stop without saving." * (launch_rank() is None),
        )

    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {kind: signal.signal(kind, handle) for kind in kinds}
    try:
        yield asked
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
