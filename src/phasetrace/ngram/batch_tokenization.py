"""Tokenizing a corpus's documents a batch at a time, while the next batch is read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import byte_size
from phasetrace.data.records import Record
from phasetrace.errors import InputError
from phasetrace.ngram import file_format
from phasetrace.ngram.corpus import Corpus
from phasetrace.ngram.memory_budget import BATCH_BYTES, MemoryBudget
from phasetrace.ngram.word_cache import WordCache

# What a tokenizer holds for any text, however short, in bytes of text that would cost as much.
_DOCUMENT_OVERHEAD = 16


class TokenizedDocument(NamedTuple):
    """One document's tokens, on their way into a shard.

    Attributes:
        tokens: Its ids, after a separator.
        corpus_digest: A digest of all texts of the corpus up to this one.
        ends_batch: Whether it is the last of the documents that were tokenized together.
    """

    tokens: NDArray[Any]
    corpus_digest: str
    ends_batch: bool


def tokenize_documents(
    records: Iterable[Record], corpus: Corpus, encode: WordCache, budget: MemoryBudget
) -> Iterator[TokenizedDocument]:
    """Yield the tokens of `records`, which are being taken from `corpus`.

    No batch is being tokenized while the caller holds a document, since sorting a shard needs that memory.
    """
    dtype, separator = file_format.token_type(encode.width), b"\xff" * encode.width
    batches = _batches(records, corpus, budget)
    with ThreadPoolExecutor(1) as worker:
        batch = next(batches, None)
        while batch:
            (texts, digests), work = batch, worker.submit(encode, batch[0])
            batch = next(batches, None)
            for count, (tokens, digest) in enumerate(zip(work.result(), digests, strict=True), 1):
                yield TokenizedDocument(np.frombuffer(separator + tokens, dtype), digest, count == len(texts))


def _batches(records: Iterable[Record], corpus: Corpus, budget: MemoryBudget) -> Iterator[tuple[list[str], list[str]]]:
    """Yield batches of texts that fit the budget, with the corpus's digest up to each text."""
    texts: list[str] = []
    digests: list[str] = []
    size = 0
    for record in records:
        text_bytes = len(record.value) if record.value.isascii() else len(record.value.encode())
        if text_bytes > budget.document_bytes:
            raise InputError(
                f"{record.where}: a text of {byte_size(text_bytes)} is too long to tokenize within a memory of "
                f"{byte_size(budget.total)}, which allows {byte_size(budget.document_bytes)}. "
                "Raise --memory, or split it."
            )
        if texts and size + text_bytes > min(BATCH_BYTES, budget.document_bytes):
            yield texts, digests
            texts, digests, size = [], [], 0
        texts.append(record.value)
        digests.append(corpus.digest())
        size += text_bytes + _DOCUMENT_OVERHEAD
    if texts:
        yield texts, digests
