"""What a recipe is given to run with: a folder, seeds, data and a device, and a way to run jobs in parallel."""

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

Case = TypeVar("Case")
T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    """Where and with what a recipe runs.

    Attributes:
        folder: The folder that holds the recipe's trainings and sweeps, each as a run.
        seeds: The random seeds to train with.
        data: Each data set's source, by its name.
        device: The device for every training and sweep.
        workers: How many jobs may run at a time.
    """

    folder: Path
    seeds: tuple[int, ...]
    data: Mapping[str, str]
    device: str = "auto"
    workers: int = 1

    def out(self, *parts: object) -> Path:
        """Return the path of one of the recipe's runs or files, whose name is `parts` joined by hyphens."""
        return self.folder / "-".join(map(str, parts))

    def train_options(self, *parts: object, seed: int) -> dict[str, Any]:
        """Return the `out`, `device` and `seed` of `train`. The run is named `parts` and then such as "seed-0"."""
        return {"out": self.out(*parts, "seed", seed), "device": self.device, "seed": seed}

    def trace_options(self, *parts: object) -> dict[str, Any]:
        """Return the `out` and `device` keywords for the run that `parts` names."""
        return {"out": self.out(*parts), "device": self.device}

    def map_seeds(self, job: Callable[..., T], settings: Any, cases: Iterable[Case]) -> dict[Case, list[T]]:
        """Call `job(workspace, settings, case, seed)` for each case and seed. Return each case's results, by seed."""
        distinct = list(dict.fromkeys(cases))
        results = iter(self.map_jobs(job, [(settings, case, seed) for case in distinct for seed in self.seeds]))
        return {case: [next(results) for _ in self.seeds] for case in distinct}

    def map_jobs(self, job: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
        """Call `job(workspace, *case)` for each tuple in `arguments`, and return the results in that order.

        Tiny models gain little from threads, so each call gets a worker process. In a distributed launch the calls
        are dealt out to the ranks instead, or all ranks work on each call together if there are too few to go round.
        """
        cases, group = list(arguments), process_group()
        ranks = group.world_size
        if len(cases) >= ranks > 1:
            by_rank = group.on_every_process("jobs", lambda: [job(self, *case) for case in cases[group.rank :: ranks]])
            return [by_rank[index % ranks][index // ranks] for index in range(len(cases))]
        if ranks > 1 or (workers := min(self.workers, len(cases))) < 2:
            return [job(self, *case) for case in cases]
        return _map_in_processes(job, [(self, *case) for case in cases], workers)


def _map_in_processes(job: Callable[..., T], cases: list[tuple[Any, ...]], workers: int) -> list[T]:
    """Call `job(*case)` for each case in a pool of processes, and log the progress."""
    futures: list[Future[T]] = []
    running: set[Future[T]] = set()
    started, threads = time.monotonic(), max(1, cores() // workers)
    log.info("Running %d jobs, %d at a time.", len(cases), workers)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _set_up_worker, (threads,)) as pool:
        while running or len(futures) < len(cases):
            # No job is queued ahead, so that none starts after a failure or Ctrl-C.
            for case in cases[len(futures) :][: workers - len(running)]:
                futures.append(pool.submit(job, *case))
                running.add(futures[-1])
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for error in filter(None, (future.exception() for future in done)):
                if isinstance(error, BrokenProcessPool):
                    raise PhasetraceError("A job was killed, perhaps for memory. Run again, with fewer --workers.")
                raise error
            count = len(futures) - len(running)
            log.info("[%d/%d] done%s", count, len(cases), time_left(started, count / len(cases)) if running else "")
    return [future.result() for future in futures]


def _set_up_worker(threads: int) -> None:
    """Limit a new worker process to its share of the cores, silence it, and make it exit when its parent does."""
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
    keep_freed_pages()
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    # Each run's own report has its warnings.
    warnings.simplefilter("ignore", PhasetraceWarning)
    log.setLevel(logging.WARNING)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
