"""Run two batches at a time on a CPU, each on half of the threads.

Threads that share one batch wait for each other after every small operation. Threads with a batch each never do.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def batches_at_once(model: Any) -> int:
    """Return 2 if two forward passes of this model can safely run at the same time on the CPU, and otherwise 1."""
    # Offloaded weights are moved during the forward pass, and some rotary tables are rebuilt in it.
    on_cpu = all(weight.device.type == "cpu" for weight in model.parameters())
    rope_types = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    is_stateless = on_cpu and "dynamic" not in rope_types and "longrope" not in rope_types
    is_from_transformers = type(model).__module__.startswith("transformers.")
    return 2 if is_stateless and is_from_transformers and torch.get_num_threads() % 2 == 0 else 1


def run_in_order(jobs: Iterable[Callable[[], T]], workers: int) -> Generator[T]:
    """Yield the jobs' results in order. The workers divide torch's threads between them and run a few jobs ahead."""
    if workers == 1:
        yield from (job() for job in jobs)
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, initializer=_set_threads, initargs=(threads // workers,))
    running: deque[Future[T]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 3 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        # A worker's setting is also the default for threads that start later.
        torch.set_num_threads(threads)


def _set_threads(count: int) -> None:
    # Asking first makes torch set this thread up now; otherwise it would do so later, from the default.
    torch.get_num_threads()
    torch.set_num_threads(count)
