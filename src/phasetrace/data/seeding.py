"""The order of training data, as a function of position alone, so that resuming needs no generator's state."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def shuffled(size: int, start: int, count: int, seed: int) -> list[int]:
    """Places `start` onwards in an endless run of epochs, each a fresh permutation of `size` indices."""
    return [int(_permutation(size, seed, at // size)[at % size]) for at in range(start, start + count)]


def uniforms(keys: NDArray[np.uint64], position: int | NDArray[np.int64]) -> NDArray[np.float64]:
    """One number in [0, 1) for each key: that position of the key's SplitMix64 stream."""
    state = keys + (np.atleast_1d(position) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(((state ^ (state >> np.uint64(31))) >> np.uint64(11)) / 2**53)


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int, epoch: int) -> NDArray[np.intp]:
    # A hash, because NumPy's streams may change between a run's start and its resumption.
    keys = hashlib.shake_128(b"%d %d" % (seed, epoch)).digest(8 * size)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")
