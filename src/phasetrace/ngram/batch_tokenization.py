"""Tokenizing a corpus's documents a batch at a time, while the next batch is read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from phasetrace.console import byte_size
from phasetrace.data.records import Record
from phasetrace.errors import InputError
from phasetrace.ngram.corpus import Corpus
from phasetrace.ngram.memory_budget import BATCH_BYTES, MemoryBudget
from phasetrace.ngram.word_cache import WordCache

# What a tokenizer holds for any text, however short, in bytes of text that would cost as much.
_DOCUMENT_OVERHEAD = 16


def tokenize_batches(
    records: Iterable[Record], corpus: Corpus, encode: WordCache, budget: MemoryBudget
) -> Iterator[list[tuple[bytes, str]]]:
    """Yield batches of `records`, which are being taken from `corpus`: each one's tokens, and the digest up to it.

    No batch is being tokenized while the caller holds one, since sorting a shard needs that memory.
    """
    batches = _batches(records, corpus, budget)
    with ThreadPoolExecutor(1) as worker:
        batch = next(batches, [])
        while batch:
            texts, digests = zip(*batch, strict=True)
            work = worker.submit(encode, texts)
            batch = next(batches, [])
            yield list(zip(work.result(), digests, strict=True))


def _batches(records: Iterable[Record], corpus: Corpus, budget: MemoryBudget) -> Iterator[list[tuple[str, str]]]:
    """Yield batches of texts that fit the budget, with the corpus's digest up to each text."""
    batch: list[tuple[str, str]] = []
    size = 0
    for record in records:
        text_bytes = len(record.value) if record.value.isascii() else len(record.value.encode())
        if text_bytes > budget.document_bytes:
            raise InputError(
                f"{record.where}: a text of {byte_size(text_bytes)} is too long to tokenize within a memory of "
                f"{byte_size(budget.total)}, which allows {byte_size(budget.document_bytes)}. "
                "Raise --memory, or split it."
            )
        if batch and size + text_bytes > min(BATCH_BYTES, budget.document_bytes):
            yield batch
            batch, size = [], 0
        batch.append((record.value, corpus.digest()))
        size += text_bytes + _DOCUMENT_OVERHEAD
    if batch:
        yield batch
