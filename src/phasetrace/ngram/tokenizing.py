"""Documents to tokens, a batch at a time, while the next batch is read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import byte_size
from phasetrace.data.records import Record
from phasetrace.errors import InputError
from phasetrace.ngram import layout
from phasetrace.ngram.budget import BATCH_BYTES, Budget
from phasetrace.ngram.corpus import Corpus
from phasetrace.ngram.word_cache import WordCache

# What a tokenizer holds for any text, however short, in bytes of text that would cost as much.
_DOCUMENT_OVERHEAD = 16


class Document(NamedTuple):
    """`tokens` begin with the separator. `corpus_digest` is of all texts up to this one."""

    tokens: NDArray[Any]
    corpus_digest: str
    ends_batch: bool


def tokenized(records: Iterable[Record], corpus: Corpus, encode: WordCache, budget: Budget) -> Iterator[Document]:
    """`records` are taken from `corpus`. No batch is at work while a document is out: sorting needs its memory."""
    kind, separator = layout.token_type(encode.width), b"\xff" * encode.width
    batches = _batches(records, corpus, budget)
    with ThreadPoolExecutor(1) as worker:
        batch = next(batches, None)
        while batch:
            (texts, digests), work = batch, worker.submit(encode, batch[0])
            batch = next(batches, None)
            for at, (tokens, digest) in enumerate(zip(work.result(), digests, strict=True), 1):
                yield Document(np.frombuffer(separator + tokens, kind), digest, at == len(texts))


def _batches(records: Iterable[Record], corpus: Corpus, budget: Budget) -> Iterator[tuple[list[str], list[str]]]:
    texts: list[str] = []
    digests: list[str] = []
    size = 0
    for record in records:
        own = len(record.value) if record.value.isascii() else len(record.value.encode())
        if own > budget.document_bytes:
            raise InputError(
                f"{record.where}: a text of {byte_size(own)} is too long to tokenize within a memory of "
                f"{byte_size(budget.total)}, which allows {byte_size(budget.document_bytes)}. "
                "Raise --memory, or split it."
            )
        if texts and size + own > min(BATCH_BYTES, budget.document_bytes):
            yield texts, digests
            texts, digests, size = [], [], 0
        texts.append(record.value)
        digests.append(corpus.digest())
        size += own + _DOCUMENT_OVERHEAD
    if texts:
        yield texts, digests
