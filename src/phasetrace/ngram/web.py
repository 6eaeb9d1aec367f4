"""∞-gram probabilities from infini-gram's web API, for corpora too large to hold."""

import threading
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import StatusLine, counted, duration, log, time_left
from phasetrace.credentials import public_address
from phasetrace.data.http import Refused, as_they_arrive, error_in, post_json, split_url
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.ngram.encoder import Encoder
from phasetrace.ngram.queries import Matches, Sequences, id_pairs, split_matches
from phasetrace.runs.records import digest
from phasetrace.runs.storage.cache import Cache
from phasetrace.settings import Positive, ValidatedSettings

PUBLIC_URL = "https://api.infini-gram.io/"
# The server refuses longer queries.
MOST_QUERY_TOKENS = 500
_TOKENIZERS = {"llama": "meta-llama/Llama-2-7b-hf", "olmo": "allenai/OLMo-7B-hf", "gpt2": "openai-community/gpt2"}
_FIELDS = ("suffix_len", "prompt_cnt", "cont_cnt")
_REQUESTS_AT_ONCE = 4
# A gateway's way of saying that requests come too fast may be 403.
_BUSY = (403, 408, 429)

Query = tuple[int, ...]


@dataclass(eq=False)
class InfiniGramAPI(ValidatedSettings):
    """One of the API's indexes, such as `v4_piletrain_llama`, whose name says its tokenizer unless one is given.

    Each token is one request, which sends its context to `url`.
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
        self._cache = Cache()
        self._turn, self._next_time = threading.Lock(), 0.0

    @cached_property
    def _encoder(self) -> Encoder:
        try:
            return Encoder.load(self.tokenizer)
        except InputError as error:
            if self.tokenizer != _TOKENIZERS["llama"]:
                raise
            raise InputError(
                f"{error} Llama-2's needs `hf auth login`, or a copy named by --index-tokenizer."
            ) from error

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encoder.checked(texts)

    def probabilities(self, contexts: Sequences, continuations: Sequences) -> list[NDArray[np.float64]]:
        return [one.probabilities for one in self.matches(contexts, continuations)]

    def matches(self, contexts: Sequences, continuations: Sequences) -> list[Matches]:
        """As `NgramIndex.matches`, but that a suffix is at most 499 tokens long."""
        return matches_through(self, contexts, continuations, self._cache)

    def _ask(self, query: Query) -> list[int]:
        body = {"index": self.index, "query_type": "infgram_prob", "query_ids": query}
        who = f"The API at {public_address(self.url)}"
        try:
            reply = post_json(
                self.url, body, who, timeout=30, busy=_BUSY, fault_in=_fault_in, before_each=self._wait_for_turn
            )
        except Refused as refusal:
            raise InputError(
                f"{who} refuses a query of {self.index} with status {refusal.status}: {refusal.reason}. "
                "Check the name and tokenizer."
            ) from None
        found: list[Any] = [reply.get(name) if isinstance(reply, dict) else None for name in _FIELDS]
        if not (all(isinstance(one, int) and one >= 0 for one in found) and found[1] >= max(1, found[2])):
            raise InputError(f"{who} does not reply as infini-gram's does. Check its address.")
        return found

    def _wait_for_turn(self) -> None:
        with self._turn:
            time.sleep(max(0.0, self._next_time - time.monotonic()))
            self._next_time = time.monotonic() + 1 / self.requests_per_second


def _fault_in(reply: Any) -> str | None:
    """This API reports a wrong query under status 200, so that is no passing fault."""
    if isinstance(reply, dict) and "error" in reply:
        raise Refused(200, str(reply["error"]))
    return error_in(reply)


def settings_of(api: InfiniGramAPI) -> dict[str, str]:
    """All that decides its answers to texts."""
    return {"api": public_address(api.url).rstrip("/"), "index": api.index, "tokenizer": api._encoder.digest}


def matches_through(api: InfiniGramAPI, contexts: Sequences, continuations: Sequences, cache: Cache) -> list[Matches]:
    pairs, keys, queries = id_pairs(contexts, continuations), [], {}
    address = public_address(api.url).rstrip("/")
    for context, continuation in pairs:
        ids = [*context.tolist(), *continuation.tolist()]
        for end in range(len(context) + 1, len(ids) + 1):
            query = tuple(ids[max(0, end - MOST_QUERY_TOKENS) : end])
            keys.append(digest([address, api.index, query]))
            if cache.get(keys[-1]) is None:
                queries[keys[-1]] = query
    if queries:
        _fetch(api, queries, cache)
    found = np.array([cache.get(key) for key in keys], np.int64).reshape(-1, len(_FIELDS))
    return split_matches(found, [len(continuation) for _, continuation in pairs])


def _fetch(api: InfiniGramAPI, queries: dict[str, Query], cache: Cache) -> None:
    least = duration(len(queries) / api.requests_per_second)
    log.info(
        "Sending %s to %s, which takes at least %s.", counted(len(queries), "request"), public_address(api.url), least
    )
    status, started, done = StatusLine(), time.monotonic(), 0
    try:
        # One alone first, so that a wrong name is sent once.
        for keys in (list(queries)[:1], list(queries)[1:]):
            for replies in as_they_arrive(api._ask, [queries[key] for key in keys], _REQUESTS_AT_ONCE):
                cache.put_all({keys[at]: reply for at, reply in replies.items()})
                done += len(replies)
                status.show(f"  {done:,} of {len(queries):,} requests{time_left(started, done / len(queries))}")
    except PhasetraceError as error:
        if type(error) is PhasetraceError:
            raise PhasetraceError(f"{error} Its answers so far are kept: run the same command again.") from None
        raise
    finally:
        status.show("")
