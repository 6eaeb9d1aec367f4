"""Seeds, shuffles and samples that are the same on every machine and in every version of Python and NumPy.

Each is a function of a seed and a position, so resuming needs no saved generator, and a smaller sample is the start of
a larger one.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_LONG = 100_000


def seed_of(*parts: object) -> int:
    """Return a 63-bit seed that is a hash of `parts`, such as a run's seed, a label and a step."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def shuffled(size: int, start: int, count: int, seed: int) -> list[int]:
    """Return `count` indices from position `start` of an endless run of epochs, each a new permutation of `size`."""
    return [
        int(_permutation(size, seed, position // size)[position % size]) for position in range(start, start + count)
    ]


def uniforms(keys: NDArray[np.uint64], position: int | NDArray[np.int64]) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each key: the value at `position` of the SplitMix64 stream that it seeds."""
    state = keys + (np.atleast_1d(position) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(((state ^ (state >> np.uint64(31))) >> np.uint64(11)) / 2**53)


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int, epoch: int) -> NDArray[np.intp]:
    # A hash, because NumPy's streams may change between a run's start and its resumption.
    keys = hashlib.shake_128(b"%d %d" % (seed, epoch)).digest(8 * size)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


def seeded_generator(*purpose: object) -> random.Random:
    """Return a generator seeded by `purpose`. Call only its `random()`, the one stream that Python keeps stable."""
    return random.Random(seed_of("sample", *purpose))


def random_order(count: int, *purpose: object) -> Iterator[int]:
    """Yield `range(count)` in an order seeded by `purpose`. It is a lazy Fisher-Yates shuffle, so a start is cheap."""
    uniform = seeded_generator(*purpose).random
    moved: dict[int, int] = {}
    for position in range(count):
        other = position + int(uniform() * (count - position))
        yield moved.get(other, other)
        moved[other] = moved.pop(position, position)


def in_random_order(items: Sequence[T], *purpose: object) -> Iterator[T]:
    """Yield the items in an order seeded by `purpose`."""
    return (items[index] for index in random_order(len(items), *purpose))


def sample_of(items: Sequence[T], limit: int | None) -> list[T]:
    """Return all the items in their own order if they fit `limit`, and else a sample of that many in random order."""
    return list(items if limit is None or len(items) <= limit else islice(in_random_order(items), limit))


def is_long(rows: Any) -> bool:
    """Return whether there are so many rows that a sample should be read by index, and the rest left unread."""
    # A pandas Series has a length too, but goes by its labels.
    return (isinstance(rows, Sequence) or hasattr(rows, "iter")) and hasattr(rows, "__len__") and len(rows) > _LONG


def rows_in_random_order(rows: Any) -> Iterator[tuple[int, Any]]:
    """Yield each row with its number, counted from 1, in a seeded order."""
    return ((index + 1, rows[index]) for index in random_order(len(rows)))
