"""Two batches at a time on a CPU, each on half of the threads.

Threads that share one batch wait for each other after every small operation; threads with a batch each never do.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def lanes_for(model: Any) -> int:
    # Offloaded weights are moved during the forward pass, and some rotary tables are rebuilt in it.
    on_cpu = all(weight.device.type == "cpu" for weight in model.parameters())
    rotary = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    stateless = on_cpu and "dynamic" not in rotary and "longrope" not in rotary
    from_transformers = type(model).__module__.startswith("transformers.")
    return 2 if stateless and from_transformers and torch.get_num_threads() % 2 == 0 else 1


def in_order(jobs: Iterable[Callable[[], T]], lanes: int) -> Generator[T, None, None]:
    """The jobs' results, worked out a few ahead."""
    if lanes == 1:
        yield from (job() for job in jobs)
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(lanes, initializer=_use_threads, initargs=(threads // lanes,))
    running: deque[Future[T]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 3 * lanes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        # A lane's setting is also the default for threads that start later.
        torch.set_num_threads(threads)


def _use_threads(count: int) -> None:
    # Asking first makes torch set this thread up now; otherwise it would do so later, from the default.
    torch.get_num_threads()
    torch.set_num_threads(count)
