"""Token ids as a user gives them, and the answers about them, from an index or from the web."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError

Sequences = Iterable[Iterable[int]]


@dataclass(frozen=True)
class Matches:
    """For each token of a continuation: the length and count of the suffix used, and its count with the token."""

    probabilities: NDArray[np.float64]
    suffix_lengths: NDArray[np.int64]
    suffix_counts: NDArray[np.int64]
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class NextTokens:
    """The likeliest first. The probabilities fall short of 1 by the share of occurrences that end a document."""

    ids: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    counts: NDArray[np.int64]
    suffix_length: int
    suffix_count: int


def id_arrays(sequences: Sequences, name: str) -> list[NDArray[Any]]:
    wrong = f"The {name} must be a list with a list of token ids for each. To get ids from texts, use `encode`."
    try:
        arrays = [np.asarray(one if hasattr(one, "__len__") else list(one)) for one in sequences]
    except (TypeError, ValueError):
        raise InputError(wrong) from None
    if any(one.ndim != 1 or (one.dtype.kind not in "iu" and one.size) for one in arrays):
        raise InputError(wrong)
    return arrays


def id_pairs(contexts: Sequences, continuations: Sequences) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    before, after = id_arrays(contexts, "contexts"), id_arrays(continuations, "continuations")
    if len(before) != len(after):
        raise InputError(f"Give one continuation for each context; not {len(after):,} for {len(before):,}.")
    return list(zip(before, after, strict=True))


def split_matches(found: NDArray[np.int64], sizes: Iterable[int]) -> list[Matches]:
    """`found` has a row for each token: a suffix's length, its count, and its count with the token."""
    lengths, totals, counts = np.ascontiguousarray(found.T)
    with np.errstate(invalid="ignore"):
        shares = counts / totals
    split, start = [], 0
    for size in sizes:
        own = slice(start, start := start + size)
        split.append(Matches(shares[own], lengths[own], totals[own], counts[own]))
    return split
