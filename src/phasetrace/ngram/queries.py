"""The inputs and results of n-gram queries, shared by a local index and the web API."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError

Sequences = Iterable[Iterable[int]]


@dataclass(frozen=True)
class Matches:
    """How the corpus continues one context. Each array has a value for each token of the continuation.

    Attributes:
        probabilities: `counts / suffix_counts`.
        suffix_lengths: How many of the tokens before this one were matched in the corpus.
        suffix_counts: How often that suffix occurs.
        counts: How often that suffix occurs with this token after it.
    """

    probabilities: NDArray[np.float64]
    suffix_lengths: NDArray[np.int64]
    suffix_counts: NDArray[np.int64]
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class NextTokens:
    """The tokens that follow one context in the corpus, likeliest first.

    Attributes:
        ids: The tokens.
        probabilities: Each one's share of `suffix_count`. They fall short of 1 by the share that ends a document.
        counts: How often each follows the suffix.
        suffix_length: How many of the context's last tokens were matched in the corpus.
        suffix_count: How often that suffix occurs.
    """

    ids: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    counts: NDArray[np.int64]
    suffix_length: int
    suffix_count: int


def id_arrays(sequences: Sequences, name: str) -> list[NDArray[Any]]:
    """Return each sequence of token ids as an array, and refuse anything else. `name` is for the message."""
    message = f"The {name} must be a list with a list of token ids for each. To get ids from texts, use `encode`."
    try:
        arrays = [np.asarray(ids if hasattr(ids, "__len__") else list(ids)) for ids in sequences]
    except (TypeError, ValueError):
        raise InputError(message) from None
    if any(ids.ndim != 1 or (ids.dtype.kind not in "iu" and ids.size) for ids in arrays):
        raise InputError(message)
    return arrays


def joined_ids(sequences: Sequences, name: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return sequences of token ids as one array, and the offsets at which they start and end."""
    if isinstance(sequences, list) and set(map(type, sequences)) <= {list, tuple}:
        # Lists are joined first, which is much quicker than making an array of each.
        rows: list[Any] = sequences
        parts = id_arrays([list(chain.from_iterable(rows))], name)
    else:
        parts = rows = id_arrays(sequences, name)
    ids = np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")
    return ids, np.cumsum([0, *map(len, rows)], dtype=np.int64)


def id_pairs(contexts: Sequences, continuations: Sequences) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Return each context with its continuation, as arrays of token ids."""
    before, after = id_arrays(contexts, "contexts"), id_arrays(continuations, "continuations")
    if len(before) != len(after):
        raise InputError(f"Give one continuation for each context; not {len(after):,} for {len(before):,}.")
    return list(zip(before, after, strict=True))


def split_matches(rows: NDArray[np.int64], sizes: Iterable[int]) -> list[Matches]:
    """Split the results for a batch into one `Matches` for each continuation, whose lengths are `sizes`.

    `rows` has the shape (tokens, 3): the length of a token's suffix, its count, and its count with the token.
    """
    lengths, totals, counts = np.ascontiguousarray(rows.T)
    with np.errstate(invalid="ignore"):
        shares = counts / totals
    spans = starmap(slice, pairwise(accumulate(sizes, initial=0)))
    return [Matches(shares[span], lengths[span], totals[span], counts[span]) for span in spans]
