"""Tokenizing a corpus's documents a batch at a time, while the next batch is read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from phasetrace.console import byte_size
from phasetrace.errors import InputError
from phasetrace.ngram.corpus import Corpus, Document
from phasetrace.ngram.memory_budget import BATCH_BYTES, MemoryBudget
from phasetrace.ngram.sources_file import DocumentSource
from phasetrace.ngram.word_cache import WordCache

# A document's tokens, the corpus's digest up to it, and its source.
TokenizedDocument = tuple[bytes, str, DocumentSource]

# What a tokenizer holds for any text, however short, in bytes of text that would cost as much.
_DOCUMENT_OVERHEAD = 16


def tokenize_batches(
    records: Iterable[Document], corpus: Corpus, encode: WordCache, budget: MemoryBudget
) -> Iterator[list[TokenizedDocument]]:
    """Yield batches of `records`, which are being taken from `corpus`.

    No batch is being tokenized while the caller holds one, since sorting a shard needs that memory.
    """
    batches = _batches(records, corpus, budget)
    with ThreadPoolExecutor(1) as worker:
        batch = next(batches, [])
        while batch:
            texts, digests, sources = zip(*batch, strict=True)
            work = worker.submit(encode, texts)
            batch = next(batches, [])
            yield list(zip(work.result(), digests, sources, strict=True))


def _batches(
    records: Iterable[Document], corpus: Corpus, budget: MemoryBudget
) -> Iterator[list[tuple[str, str, DocumentSource]]]:
    """Yield batches of texts that fit the budget, with the corpus's digest up to each text, and its source."""
    batch: list[tuple[str, str, DocumentSource]] = []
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
        batch.append((record.value, corpus.digest(), record.origin))
        size += text_bytes + _DOCUMENT_OVERHEAD
    if batch:
        yield batch
