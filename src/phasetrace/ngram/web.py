"""A client for infini-gram's web API, which gives ∞-gram probabilities in corpora too large to hold."""

import threading
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import StatusLine, duration, log, plural, time_left
from phasetrace.credentials import public_address
from phasetrace.data.http import (
    RequestRefusedError,
    ServiceUnavailableError,
    error_in,
    map_concurrently,
    post_json,
    split_url,
)
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.ngram.index_tokenizer import IndexTokenizer
from phasetrace.ngram.queries import Matches, Sequences, id_pairs, split_matches
from phasetrace.runs.records import digest
from phasetrace.runs.storage.response_cache import ResponseCache
from phasetrace.settings import Positive, ValidatedSettings

PUBLIC_URL = "https://api.infini-gram.io/"
# The server refuses longer queries.
MAX_QUERY_TOKENS = 500
_TOKENIZERS = {"llama": "meta-llama/Llama-2-7b-hf", "olmo": "allenai/OLMo-7B-hf", "gpt2": "openai-community/gpt2"}
_FIELDS = ("suffix_len", "prompt_cnt", "cont_cnt")
_REQUESTS_AT_ONCE = 4
# A gateway's way of saying that requests come too fast may be 403.
_BUSY = (403, 408, 429)

Query = tuple[int, ...]


@dataclass(eq=False)
class InfiniGramAPI(ValidatedSettings):
    """An index on infini-gram's web API, which answers the same ∞-gram queries as an `NgramIndex`.

    Each token of a continuation is one request, which sends its context to `url`.

    Args:
        index: The name of one of the API's indexes, such as `v4_piletrain_llama`.
        tokenizer: The name or path of its tokenizer. By default it is the one that the index's name says.
        url: The address of the API.
        requests_per_second: The most requests to send in a second.
    """

    index: str
    _: KW_ONLY
    tokenizer: Any = None
    url: str = field(default=PUBLIC_URL, repr=False)
    requests_per_second: Positive = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        split_url(self.url, "The API's")
        named = [_TOKENIZERS[part] for part in self.index.split("_") if part in _TOKENIZERS]
        if not (self.tokenizer or named):
            raise InputError(f"The name {self.index!r:.60} does not say its tokenizer. Name it with --index-tokenizer.")
        self.tokenizer = self.tokenizer or named[-1]
        self._cache = ResponseCache()
        self._rate_lock, self._next_time = threading.Lock(), 0.0

    @cached_property
    def _encoder(self) -> IndexTokenizer:
        try:
            return IndexTokenizer.load(self.tokenizer)
        except InputError as error:
            if self.tokenizer != _TOKENIZERS["llama"]:
                raise
            raise InputError(
                f"{error} Llama-2's needs `hf auth login`, or a copy named by --index-tokenizer."
            ) from error

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts as the corpus was tokenized, with no BOS or EOS.

        Args:
            texts: A list of strings.

        Returns:
            The token ids of each text.
        """
        return self._encoder.encode_queries(texts)

    def probabilities(self, contexts: Sequences, continuations: Sequences) -> list[NDArray[np.float64]]:
        """Ask for the ∞-gram probability of each token of a continuation.

        Args:
            contexts: Sequences of token ids.
            continuations: For each context, the token ids that follow it.

        Returns:
            For each continuation, an array with each token's probability.
        """
        return [match.probabilities for match in self.matches(contexts, continuations)]

    def matches(
        self, contexts: Sequences, continuations: Sequences, *, cache: ResponseCache | None = None
    ) -> list[Matches]:
        """Ask for the probabilities together with the suffix lengths and counts behind them.

        Args:
            contexts: Sequences of token ids.
            continuations: For each context, the token ids that follow it.
            cache: Where answers are kept, so that none is asked for twice. By default they are kept in memory.

        Returns:
            What `NgramIndex.matches` does, except that a suffix is at most 499 tokens long.
        """
        cache = self._cache if cache is None else cache
        pairs, keys, queries = id_pairs(contexts, continuations), [], {}
        for context, continuation in pairs:
            ids = [*context.tolist(), *continuation.tolist()]
            for end in range(len(context) + 1, len(ids) + 1):
                query = tuple(ids[max(0, end - MAX_QUERY_TOKENS) : end])
                keys.append(digest([self._address, self.index, query]))
                if cache.get(keys[-1]) is None:
                    queries[keys[-1]] = query
        if queries:
            self._fetch(queries, cache)
        rows = np.array([cache.get(key) for key in keys], np.int64).reshape(-1, len(_FIELDS))
        return split_matches(rows, [len(continuation) for _, continuation in pairs])

    def describe(self) -> dict[str, str]:
        """Return all that decides the API's answers, for a series' settings: its address, index and tokenizer."""
        return {"api": self._address, "index": self.index, "tokenizer": self._encoder.digest}

    @property
    def _address(self) -> str:
        """The API's address as runs store it, without credentials."""
        return public_address(self.url).rstrip("/")

    def _fetch(self, queries: dict[str, Query], cache: ResponseCache) -> None:
        """Send the queries, and put each answer into the cache under its key as it arrives."""
        address, least = public_address(self.url), duration(len(queries) / self.requests_per_second)
        log.info("Sending %s to %s, which takes at least %s.", plural(len(queries), "request"), address, least)
        status, started, done = StatusLine(), time.monotonic(), 0
        try:
            # One alone first, so that a wrong name is sent once.
            for keys in (list(queries)[:1], list(queries)[1:]):
                for replies in map_concurrently(self._request, [queries[key] for key in keys], _REQUESTS_AT_ONCE):
                    cache.put_all({keys[index]: reply for index, reply in replies.items()})
                    done += len(replies)
                    status.show(f"  {done:,} of {len(queries):,} requests{time_left(started, done / len(queries))}")
        except ServiceUnavailableError as error:
            raise PhasetraceError(f"{error} Its answers so far are kept: run the same command again.") from None
        finally:
            status.show("")

    def _request(self, query: Query) -> list[int]:
        """Return the longest known suffix before the last token: its length, its count, and that token's after it."""
        body = {"index": self.index, "query_type": "infgram_prob", "query_ids": query}
        who = f"The API at {public_address(self.url)}"
        try:
            reply = post_json(
                self.url, body, who, timeout=30, busy=_BUSY, fault_in=_fault_in, before_each=self._wait_for_turn
            )
        except RequestRefusedError as refusal:
            raise InputError(
                f"{who} refuses a query of {self.index} with status {refusal.status}: {refusal.reason}. "
                "Check the name and tokenizer."
            ) from None
        values: list[Any] = [reply.get(name) if isinstance(reply, dict) else None for name in _FIELDS]
        if not (all(isinstance(value, int) and value >= 0 for value in values) and values[1] >= max(1, values[2])):
            raise InputError(f"{who} does not reply as infini-gram's does. Check its address.")
        return values

    def _wait_for_turn(self) -> None:
        """Sleep until the rate limit allows another request."""
        with self._rate_lock:
            time.sleep(max(0.0, self._next_time - time.monotonic()))
            self._next_time = time.monotonic() + 1 / self.requests_per_second


def _fault_in(reply: Any) -> str | None:
    """Return the error in a reply that is worth a retry. A wrong query, which comes with status 200, is not."""
    if isinstance(reply, dict) and "error" in reply:
        raise RequestRefusedError(200, str(reply["error"]))
    return error_in(reply)
