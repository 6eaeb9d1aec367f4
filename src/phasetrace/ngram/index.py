"""`NgramIndex`, which answers queries for counts, probabilities and next tokens from an index on disk."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import join_and
from phasetrace.errors import InputError
from phasetrace.machine import cores, machine_memory
from phasetrace.ngram import file_format
from phasetrace.ngram.index_tokenizer import IndexTokenizer
from phasetrace.ngram.loading import open_folders
from phasetrace.ngram.manifest import IndexManifest
from phasetrace.ngram.queries import Matches, NextTokens, Sequences, id_arrays, id_pairs, joined_ids, split_matches
from phasetrace.ngram.shards import Shard
from phasetrace.ngram.text.phrases import FoundPhrase, find_phrase
from phasetrace.ngram.text.token_bytes import TokenBytes
from phasetrace.runs.records import digest

T = TypeVar("T")
Ints = NDArray[np.int64]
PathLike = str | os.PathLike[str]

_UNBOUNDED = 2**62
_TOKENS_PER_JOB = 2048
# An index that does not fit in memory waits for the disk, so more threads than cores help.
_THREADS_FOR_A_DISK = 32
_TALLIED_AT_ONCE = 2**14


class NgramIndex:
    """A suffix-array index that counts any n-gram of a corpus exactly. Get one from `open` or `build_index`.

    Every query takes a batch of sequences of token ids, and counts over all shards together. With `n`, it uses exactly
    the last n - 1 tokens of a context, or all of a shorter one. Without, it uses the longest suffix of the context that
    occurs in the corpus: the ∞-gram of Liu et al. (arXiv:2401.17377).

    Args:
        folders: The folders that it was opened from.
        shards: Their shards, mapped into memory.
        encoder: Its tokenizer, or None if that is not known.
        threads: How many threads share a batch of queries. None chooses as `open` does.
    """

    def __init__(
        self, folders: list[Path], shards: list[Shard], encoder: IndexTokenizer | None, threads: int | None
    ) -> None:
        self._folders, self.shards, self._encoder = folders, shards, encoder
        self._width = shards[0].width
        self._addresses = np.array([shard.addresses() for shard in shards], np.int64)
        size = sum(len(shard.tokens) * (shard.width + shard.pointer_bytes) for shard in shards)
        on_disk = size > machine_memory() / 2
        for shard in shards if on_disk else []:
            shard.expect_random_reads()
        self._threads = threads or max(cores(), _THREADS_FOR_A_DISK if on_disk else 1)

    @classmethod
    def open(
        cls,
        folders: PathLike | Sequence[PathLike],
        *,
        tokenizer: PathLike | None = None,
        threads: int | None = None,
        verify: bool | None = None,
    ) -> "NgramIndex":
        """Open an index that phasetrace or infini-gram built.

        Args:
            folders: Its folder, or several to be searched as one corpus.
            tokenizer: The name or path of its tokenizer. Only infini-gram's indexes need it, as they record none.
            threads: How many threads share a batch: by default one a core, or 32 for an index too large for memory.
            verify: Whether to read every file against its checksum. By default an index of up to 2 GB is.

        Returns:
            The index, with its files mapped into memory.
        """
        if threads is not None and threads < 1:
            raise InputError(f"A search needs at least 1 thread, not {threads}.")
        folders = [folders] if isinstance(folders, str | os.PathLike) else folders
        paths = [Path(folder).expanduser() for folder in folders]
        return cls(paths, *open_folders(paths, tokenizer, verify), threads)

    def __repr__(self) -> str:
        return f"NgramIndex({join_and([str(folder) for folder in self._folders])})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The addresses mean nothing in another process, so a copy maps the files anew.
        return _reopen, ([folder.resolve() for folder in self._folders], self._encoder, self._threads)

    @property
    def documents(self) -> int:
        """The number of documents in the corpus."""
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        """The number of tokens in the corpus, without the separator that stands before each document."""
        return sum(len(shard.tokens) for shard in self.shards) - self.documents

    @property
    def tokenizer(self) -> str | None:
        """The name of the index's tokenizer, or None if it is not known."""
        return self._encoder.name if self._encoder else None

    @cached_property
    def digest(self) -> str:
        """A digest of the corpus: of all its texts, or if infini-gram built it, of its sizes and a sample."""
        manifests = [IndexManifest.read(folder) for folder in self._folders]
        if all(manifests):
            return digest([[item.shards[-1].corpus, item.tokenizer_digest] for item in manifests if item])
        return digest([[len(shard.tokens), shard.documents, shard.sample().tolist()] for shard in self.shards])

    @cached_property
    def token_bytes(self) -> TokenBytes:
        """The bytes that each token stands for."""
        return TokenBytes(self._require_tokenizer())

    def document_text(self, ids: NDArray[Any]) -> str:
        """Return the text of a document.

        Args:
            ids: Its tokens.
        """
        return self.token_bytes.text(ids.tolist()).removeprefix(self.token_bytes.added_space)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts as the corpus was tokenized, with no BOS or EOS.

        Args:
            texts: A list of strings.

        Returns:
            The token ids of each text.
        """
        return self._require_tokenizer().encode_queries(texts)

    def counts(self, ngrams: Sequences) -> Ints:
        """Count how often n-grams occur in the corpus.

        Args:
            ngrams: Sequences of token ids, of any lengths.

        Returns:
            An array with the count of each.
        """
        return np.asarray(np.diff(self.spans(ngrams)).sum(axis=(1, 2)))

    def find(self, phrase: str, *, limit: int = 20) -> FoundPhrase:
        """Count a phrase, and find the documents that hold it.

        It is matched as text, however the corpus's tokens divide it, and so inside longer words too. Case matters, and
        any white space matches any other.

        Args:
            phrase: The text to look for.
            limit: The most documents to return.

        Returns:
            Its `count`, its `document_count`, and the first `documents`, each with its `text` and where it came from.
        """
        return find_phrase(self, phrase, limit)

    def spans(self, ngrams: Sequences) -> Ints:
        """Return where n-grams start and end in each shard's suffix array, with the shape (n-grams, shards, 2).

        Args:
            ngrams: Sequences of token ids.
        """
        ids, edges = joined_ids(ngrams, "n-grams")
        return self.spans_within(ids, np.column_stack([edges[:-1], edges[1:]]))

    def spans_within(self, ids: Ints, bounds: Ints) -> Ints:
        """Return what `spans` does, for n-grams that are parts of one array.

        Args:
            ids: Token ids.
            bounds: Each n-gram's start and end among them, as a row.
        """
        from phasetrace.ngram import search

        spans = np.empty((len(bounds), len(self.shards), 2), np.int64)
        run = partial(search.span_each, self._addresses, self._width, self._as_keys(ids))
        self._run_in_threads(lambda batch: run(bounds[batch], spans[batch]), np.ones(len(bounds), np.int64))
        return spans

    def probabilities(
        self, contexts: Sequences, continuations: Sequences, *, n: int | None = None
    ) -> list[NDArray[np.float64]]:
        """Compute how likely the corpus makes each token of a continuation, after all the tokens before it.

        Args:
            contexts: Sequences of token ids.
            continuations: For each context, the token ids that follow it.
            n: The order of the n-gram model, or None for the ∞-gram.

        Returns:
            For each continuation, an array with each token's probability. With `n`, that is NaN after a context that
                never occurs.
        """
        return [match.probabilities for match in self.matches(contexts, continuations, n=n)]

    def matches(self, contexts: Sequences, continuations: Sequences, *, n: int | None = None) -> list[Matches]:
        """Compute what `probabilities` does, together with the suffix lengths and counts behind it.

        Args:
            contexts: Sequences of token ids.
            continuations: For each context, the token ids that follow it.
            n: The order of the n-gram model, or None for the ∞-gram.

        Returns:
            For each continuation, its `probabilities`, `suffix_lengths`, `suffix_counts` and `counts`: arrays with a
                value for each token.
        """
        from phasetrace.ngram import search

        max_suffix, pairs = _longest_context(n), id_pairs(contexts, continuations)
        keys, edges = self._search_keys([part for pair in pairs for part in pair])
        starts, firsts, ends = edges[:-1:2], edges[1::2], edges[2::2]
        sizes = ends - firsts
        first_rows = np.cumsum(sizes) - sizes
        bounds, rows = np.column_stack([starts, firsts, ends, first_rows]), np.empty((sizes.sum(), 3), np.int64)
        run = partial(search.match_each, self._addresses, self._width, keys)
        self._run_in_threads(lambda batch: run(bounds[batch], max_suffix, self._new_spans(), rows), sizes)
        if n is not None:
            wanted = np.minimum(max_suffix, np.arange(len(rows)) + np.repeat(firsts - starts - first_rows, sizes))
            rows[rows[:, 0] < wanted] = 0
            rows[:, 0] = wanted
        return split_matches(rows, sizes.tolist())

    def next_tokens(self, contexts: Sequences, *, n: int | None = None) -> list[NextTokens]:
        """Compute the exact distribution of the token that follows a context in the corpus.

        Args:
            contexts: Sequences of token ids.
            n: The order of the n-gram model, or None for the ∞-gram.

        Returns:
            For each context, the next tokens' `ids`, `probabilities` and `counts`, likeliest first, with the
                `suffix_length` and `suffix_count` that they rest on. With `n`, there are none after a context that
                never occurs.
        """
        max_suffix, (keys, edges) = _longest_context(n), self._search_keys(id_arrays(contexts, "contexts"))
        starts, ends = np.maximum(edges[:-1], edges[1:] - max_suffix), edges[1:]

        def job(batch: slice) -> list[NextTokens]:
            spans = zip(starts[batch], ends[batch], strict=True)
            return [self._next_tokens_after(keys[start:end], n is None) for start, end in spans]

        return list(chain.from_iterable(self._run_in_threads(job, np.full(len(ends), 16))))

    def describe(self) -> dict[str, Any]:
        """Return the index's name, size and tokenizer, and as `opening` its first words.

        Those show at a glance whether the tokenizer is the right one.
        """
        start = self.shards[0].tokens[1:25]
        return {
            "index": join_and([folder.resolve().name for folder in self._folders]),
            "tokens": self.tokens,
            "documents": self.documents,
            "shards": len(self.shards),
            "tokenizer": self.tokenizer,
            "opening": self._require_tokenizer().decode(start[start != file_format.separator(self._width)].tolist()),
        }

    def _require_tokenizer(self) -> IndexTokenizer:
        if self._encoder is None:
            raise InputError(
                f"{self._folders[0]} does not record its tokenizer, as infini-gram's own indexes do not. Name it: with "
                "--index-tokenizer, or in Python with NgramIndex.open(folder, tokenizer=...)."
            )
        return self._encoder

    def _next_tokens_after(self, keys: Ints, backs_off: bool) -> NextTokens:
        """Return the tokens that follow a context, or with `backs_off` its longest suffix that occurs."""
        from phasetrace.ngram import search

        spans = self._new_spans()
        length, total = search.match_context(self._addresses, self._width, keys, spans)
        if length < len(keys) and not backs_off:
            length, total, spans[:] = len(keys), 0, 0
        parts = [np.empty((0, 2), np.int64)]
        while (spans[:, 0] < spans[:, 1]).any():
            buffer = np.empty((min(total, _TALLIED_AT_ONCE), 2), np.int64)
            parts.append(buffer[: search.tally_next(self._addresses, self._width, length, spans, buffer)])
        following, tallies = np.concatenate(parts).T
        is_token = (following != search.END) & (following != file_format.separator(self._width))
        ids, which = np.unique(self._swap_bytes(following[is_token]), return_inverse=True)
        counts = np.bincount(which, tallies[is_token]).astype(np.int64)
        order = np.argsort(-counts, kind="stable")
        return NextTokens(ids[order], counts[order] / max(1, total), counts[order], length, total)

    def _search_keys(self, sequences: list[NDArray[Any]]) -> tuple[Ints, Ints]:
        """Return the sequences joined into one array of search keys, and the offsets at which they start and end."""
        ids, edges = joined_ids(sequences, "sequences")
        return self._as_keys(ids), edges

    def _as_keys(self, ids: Ints) -> Ints:
        if len(wrong := ids[(ids < 0) | (ids >= (limit := file_format.separator(self._width)))]):
            raise InputError(f"{wrong[0]} is no token of {self!r}, whose ids run from 0 to {limit - 1:,} at most.")
        return self._swap_bytes(ids)

    def _swap_bytes(self, values: Ints) -> Ints:
        """Swap each token's bytes, which turns ids into the search's keys and keys back into ids."""
        return values.astype(file_format.token_type(self._width)).byteswap().astype(np.int64)

    def _new_spans(self) -> Ints:
        """Allocate the search's scratch space: a start and an end in each shard's suffix array."""
        return np.empty((len(self.shards), 2), np.int64)

    def _run_in_threads(self, job: Callable[[slice], T], costs: NDArray[Any]) -> list[T]:
        """Call `job` on consecutive slices of a batch whose queries have these costs, and return the results in order.

        Jobs are short, so that the threads end together and Ctrl-C is heard.
        """
        job_cost = _TOKENS_PER_JOB if self._threads < _THREADS_FOR_A_DISK else _TOKENS_PER_JOB // 16
        cuts = np.flatnonzero(np.diff((np.cumsum(costs) - costs) // job_cost, prepend=-1)).tolist()
        parts = list(map(slice, cuts, [*cuts[1:], len(costs)]))
        if len(parts) < 2 or self._threads == 1:
            return list(map(job, parts))
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(job, parts))


def _reopen(folders: list[Path], encoder: IndexTokenizer | None, threads: int) -> NgramIndex:
    return NgramIndex(folders, open_folders(folders, None, False)[0], encoder, threads)


def _longest_context(n: int | None) -> int:
    """Return how many tokens of a context an n-gram of this order may use."""
    if n is not None and not (isinstance(n, Integral) and n >= 1):
        raise InputError(f"n is a whole number of at least 1, or None for the ∞-gram; not {n!r:.40}.")
    return _UNBOUNDED if n is None else min(int(n) - 1, _UNBOUNDED)
