"""Counts, probabilities and next tokens from an index on disk."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import listed
from phasetrace.errors import InputError
from phasetrace.machine import cores, machine_memory
from phasetrace.ngram import layout
from phasetrace.ngram.encoder import Encoder
from phasetrace.ngram.opening import open_folders
from phasetrace.ngram.queries import Matches, NextTokens, Sequences, id_arrays, id_pairs, split_matches
from phasetrace.ngram.shards import Shard

T = TypeVar("T")
Ints = NDArray[np.int64]
PathLike = str | os.PathLike[str]

_UNBOUNDED = 2**62
_WORK_A_JOB = 2048
_THREADS_FOR_A_DISK = 32
_TALLIED_AT_ONCE = 2**14


class NgramIndex:
    """Open one with `NgramIndex.open`. Every query takes a batch of token ids, and counts over all shards together.

    With `n`, a query uses exactly the last n - 1 tokens of a context, or all of a shorter one. Without, it uses the
    longest suffix that occurs in the corpus: the ∞-gram.
    """

    def __init__(self, folders: list[Path], shards: list[Shard], encoder: Encoder | None, threads: int | None) -> None:
        self._folders, self._shards, self._encoder = folders, shards, encoder
        self._width = shards[0].width
        self._addresses = np.array([shard.addresses() for shard in shards], np.int64)
        size = sum(len(shard.tokens) * (shard.width + shard.pointer_bytes) for shard in shards)
        on_disk = size > machine_memory() / 2
        for shard in shards if on_disk else []:
            shard.expect_random_reads()
        self._threads = threads or max(cores(), _THREADS_FOR_A_DISK * on_disk)

    @classmethod
    def open(
        cls,
        folders: PathLike | Sequence[PathLike],
        *,
        tokenizer: PathLike | None = None,
        threads: int | None = None,
        verify: bool | None = None,
    ) -> "NgramIndex":
        """One folder, or several as one corpus. `tokenizer` names that of an index which infini-gram built.

        `verify` reads every file against its checksum, which by default is done for an index of up to 2 GB.
        """
        if threads is not None and threads < 1:
            raise InputError(f"A search needs at least 1 thread, not {threads}.")
        paths = [Path(one).expanduser() for one in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
        return cls(paths, *open_folders(paths, tokenizer, verify), threads)

    def __repr__(self) -> str:
        return f"NgramIndex({listed([str(folder) for folder in self._folders])})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The addresses mean nothing in another process, so a copy maps the files anew.
        return _reopened, ([folder.resolve() for folder in self._folders], self._encoder, self._threads)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self._shards)

    @property
    def tokens(self) -> int:
        """Without the separators, of which there is one a document."""
        return sum(len(shard.tokens) for shard in self._shards) - self.documents

    @property
    def tokenizer(self) -> str | None:
        return self._encoder.name if self._encoder else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """As the corpus was encoded: with no BOS or EOS."""
        return encoder_of(self).checked(texts)

    def counts(self, ngrams: Sequences) -> Ints:
        from phasetrace.ngram import search

        keys, edges = self._keys(id_arrays(ngrams, "n-grams"))
        bounds, counts = np.column_stack([edges[:-1], edges[1:]]), np.empty(len(edges) - 1, np.int64)
        run = partial(search.count_each, self._addresses, self._width, keys)
        self._in_threads(lambda own: run(bounds[own], self._spans(), counts[own]), np.ones(len(counts), int))
        return counts

    def probabilities(
        self, contexts: Sequences, continuations: Sequences, *, n: int | None = None
    ) -> list[NDArray[np.float64]]:
        """For each pair, that of each token of the continuation. With `n`, NaN after a context that never occurs."""
        return [one.probabilities for one in self.matches(contexts, continuations, n=n)]

    def matches(self, contexts: Sequences, continuations: Sequences, *, n: int | None = None) -> list[Matches]:
        """The probabilities, with the suffix lengths and counts behind them."""
        from phasetrace.ngram import search

        most, pairs = _longest_context(n), id_pairs(contexts, continuations)
        keys, edges = self._keys([part for pair in pairs for part in pair])
        starts, firsts, ends = edges[:-1:2], edges[1::2], edges[2::2]
        sizes = ends - firsts
        places = np.cumsum(sizes) - sizes
        bounds, found = np.column_stack([starts, firsts, ends, places]), np.empty((sizes.sum(), 3), np.int64)
        run = partial(search.match_each, self._addresses, self._width, keys)
        self._in_threads(lambda own: run(bounds[own], most, self._spans(), found), sizes)
        if n is not None:
            wanted = np.minimum(most, np.arange(len(found)) + np.repeat(firsts - starts - places, sizes))
            found[found[:, 0] < wanted] = 0
            found[:, 0] = wanted
        return split_matches(found, sizes.tolist())

    def next_tokens(self, contexts: Sequences, *, n: int | None = None) -> list[NextTokens]:
        """The exact distribution after each context. With `n`, it is empty after one that never occurs."""
        most, (keys, edges) = _longest_context(n), self._keys(id_arrays(contexts, "contexts"))
        starts, ends = np.maximum(edges[:-1], edges[1:] - most), edges[1:]

        def job(own: slice) -> list[NextTokens]:
            return [self._next(keys[start:end], n is None) for start, end in zip(starts[own], ends[own], strict=True)]

        return [one for found in self._in_threads(job, np.full(len(ends), 16)) for one in found]

    def _next(self, keys: Ints, backs_off: bool) -> NextTokens:
        from phasetrace.ngram import search

        spans = self._spans()
        length, total = search.match_context(self._addresses, self._width, keys, spans)
        if length < len(keys) and not backs_off:
            length, total, spans[:] = len(keys), 0, 0
        parts = [np.empty((0, 2), np.int64)]
        while (spans[:, 0] < spans[:, 1]).any():
            room = np.empty((min(total, _TALLIED_AT_ONCE), 2), np.int64)
            parts.append(room[: search.tally_next(self._addresses, self._width, length, spans, room)])
        following, tallies = np.concatenate(parts).T
        inside = (following != search.END) & (following != layout.separator(self._width))
        ids, which = np.unique(self._swapped(following[inside]), return_inverse=True)
        counts = np.bincount(which, tallies[inside]).astype(np.int64)
        order = np.argsort(-counts, kind="stable")
        return NextTokens(ids[order], counts[order] / max(1, total), counts[order], length, total)

    def _keys(self, sequences: list[NDArray[Any]]) -> tuple[Ints, Ints]:
        """All of them in a row, and where each starts."""
        ids = np.concatenate([np.empty(0, np.int64), *sequences], dtype=np.int64, casting="unsafe")
        if len(wrong := ids[(ids < 0) | (ids >= (limit := layout.separator(self._width)))]):
            raise InputError(f"{wrong[0]} is no token of {self!r}, whose ids run from 0 to {limit - 1:,} at most.")
        return self._swapped(ids), np.cumsum([0, *map(len, sequences)], dtype=np.int64)

    def _swapped(self, values: Ints) -> Ints:
        """Ids to the search's keys, and back."""
        return values.astype(layout.token_type(self._width)).byteswap().astype(np.int64)

    def _spans(self) -> Ints:
        return np.empty((len(self._shards), 2), np.int64)

    def _in_threads(self, job: Callable[[slice], T], costs: NDArray[Any]) -> list[T]:
        """Short jobs, so that threads end together and Ctrl-C is heard."""
        each = _WORK_A_JOB if self._threads < _THREADS_FOR_A_DISK else _WORK_A_JOB // 16
        cuts = np.flatnonzero(np.diff((np.cumsum(costs) - costs) // each, prepend=-1)).tolist()
        parts = list(map(slice, cuts, [*cuts[1:], len(costs)]))
        if len(parts) < 2 or self._threads == 1:
            return list(map(job, parts))
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(job, parts))


def encoder_of(index: NgramIndex) -> Encoder:
    if index._encoder is None:
        raise InputError(
            f"{index._folders[0]} does not record its tokenizer, as infini-gram's own indexes do not. Name it: with "
            "--index-tokenizer, or in Python with NgramIndex.open(folder, tokenizer=...)."
        )
    return index._encoder


def description_of(index: NgramIndex) -> dict[str, Any]:
    """`opening` shows at a glance whether the tokenizer is the right one."""
    start = index._shards[0].tokens[1:25]
    return {
        "index": listed([folder.resolve().name for folder in index._folders]),
        "tokens": index.tokens,
        "documents": index.documents,
        "shards": len(index._shards),
        "tokenizer": index.tokenizer,
        "opening": encoder_of(index).decode(start[start != layout.separator(index._width)].tolist()),
    }


def _reopened(folders: list[Path], encoder: Encoder | None, threads: int) -> NgramIndex:
    return NgramIndex(folders, open_folders(folders, None, False)[0], encoder, threads)


def _longest_context(n: int | None) -> int:
    if n is not None and not (isinstance(n, Integral) and n >= 1):
        raise InputError(f"n is a whole number of at least 1, or None for the ∞-gram; not {n!r:.40}.")
    return _UNBOUNDED if n is None else min(int(n) - 1, _UNBOUNDED)
