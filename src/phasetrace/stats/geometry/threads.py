"""The host's threads for linear algebra."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# On matrices smaller than this, starting a thread costs more than it saves.
_WORTH_A_THREAD = 128


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def side_by_side(jobs: Sequence[Callable[[], T]], size: int) -> list[T]:
    """Work on small matrices of this size, a thread each: one alone cannot keep a second thread busy."""
    if size < _WORTH_A_THREAD or (threads := max((one["num_threads"] for one in blas().info()), default=1)) == 1:
        return [job() for job in jobs]
    with blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda job: job(), jobs))
