"""Where a recipe runs: its folder, seeds, data and device, and processes for the jobs that can go side by side."""

import logging
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from phasetrace.console import log, time_left
from phasetrace.distributed import process_group
from phasetrace.errors import PhasetraceError, PhasetraceWarning
from phasetrace.machine import cores, keep_freed_pages

T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    """`data` gives each data set's source by its name."""

    folder: Path
    seeds: tuple[int, ...]
    data: Mapping[str, str]
    device: str = "auto"
    workers: int = 1

    def out(self, *parts: object) -> Path:
        """The folder of one of the recipe's runs."""
        return self.folder / "-".join(map(str, parts))

    def each(self, job: Callable[..., T], cases: Iterable[tuple[Any, ...]]) -> list[T]:
        """`job(lab, *case)` for each case. Tiny models gain little from threads, so cases get a process each.

        A launch's processes are dealt the cases, or work on each together if there are too few to go round.
        """
        waiting, started = list(cases), time.monotonic()
        if len(waiting) >= (processes := process_group()).world_size > 1:
            parts = processes.on_every_process(
                "jobs", lambda: [job(self, *case) for case in waiting[processes.rank :: processes.world_size]]
            )
            return [parts[at % processes.world_size][at // processes.world_size] for at in range(len(waiting))]
        if processes.world_size > 1 or (workers := min(self.workers, len(waiting))) < 2:
            return [job(self, *case) for case in waiting]
        futures: list[Future[T]] = []
        spawning, threads = multiprocessing.get_context("spawn"), max(1, cores() // workers)
        log.info("Running %d jobs, %d at a time.", len(waiting), workers)
        with ProcessPoolExecutor(workers, spawning, _begin_worker, (threads,)) as pool:
            running: set[Future[T]] = set()
            while running or len(futures) < len(waiting):
                # No job is queued ahead, so that none starts after a failure or Ctrl-C.
                for case in waiting[len(futures) :][: workers - len(running)]:
                    futures.append(pool.submit(job, self, *case))
                    running.add(futures[-1])
                done, running = wait(running, return_when=FIRST_COMPLETED)
                if error := next(filter(None, (one.exception() for one in done)), None):
                    if isinstance(error, BrokenProcessPool):
                        raise PhasetraceError("A job was killed, perhaps for memory. Run again, with fewer --workers.")
                    raise error
                count = len(futures) - len(running)
                log.info(
                    "[%d/%d] done%s", count, len(waiting), time_left(started, count / len(waiting)) * bool(running)
                )
        return [future.result() for future in futures]


def _begin_worker(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
    keep_freed_pages()
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    # Each run's own report has its warnings.
    warnings.simplefilter("ignore", PhasetraceWarning)
    log.setLevel(logging.WARNING)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
