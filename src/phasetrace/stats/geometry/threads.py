"""Control the CPU threads that linear algebra uses."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# On matrices smaller than this, starting a thread costs more than it saves.
_MIN_SIZE_FOR_THREADS = 128


@cache
def blas() -> ThreadpoolController:
    """Return the controller for the thread counts of the BLAS libraries that are loaded."""
    return ThreadpoolController().select(user_api="blas")


def run_in_threads(jobs: Sequence[Callable[[], T]], size: int) -> list[T]:
    """Run jobs on matrices of this `size` in parallel, sharing out the BLAS threads, and return their results.

    This is faster than running them in turn, since one eigenproblem or small product makes poor use of more threads.
    """
    libraries = blas().info() if size >= _MIN_SIZE_FOR_THREADS else []
    if (threads := max((library["num_threads"] for library in libraries), default=1)) == 1:
        return [job() for job in jobs]
    with blas().limit(limits=max(1, threads // len(jobs))), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda job: job(), jobs))
