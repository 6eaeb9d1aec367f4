"""From a corpus to an index, one shard at a time."""

import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from phasetrace.console import StatusLine, amount, byte_size, counted, listed, log, time_left
from phasetrace.data.examples import Source
from phasetrace.data.records import Record
from phasetrace.errors import InputError, warn
from phasetrace.folder_kinds import check_folder
from phasetrace.machine import return_freed_pages
from phasetrace.ngram import layout
from phasetrace.ngram.budget import Budget, budget_of
from phasetrace.ngram.corpus import Corpus
from phasetrace.ngram.encoder import Encoder
from phasetrace.ngram.index import NgramIndex
from phasetrace.ngram.manifest import TOKENIZER_FOLDER, Manifest, ShardRecord
from phasetrace.ngram.tokenizing import Document, tokenized
from phasetrace.ngram.word_cache import WordCache
from phasetrace.runs.storage.atomic_files import clear_leftovers, replacing, writing
from phasetrace.settings import parse_size

# Fewer are quickly tokenized again, and would slow every query as a shard of their own.
TOKENS_WORTH_KEEPING = 10**7


def build_index(
    corpus: Source,
    tokenizer: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    memory: int | str = "4GB",
    shard_tokens: int | None = None,
    column: str | None = None,
) -> NgramIndex:
    """Index a file, a folder, a hub data set, a list of those, or the texts themselves. Called again, it resumes.

    Shards are as large as `memory` allows, or as `shard_tokens` if that is less. docs/indexes.md has the rest.
    """
    if shard_tokens is not None and shard_tokens < 1:
        raise InputError(f"A shard holds at least 1 token, not {shard_tokens}.")
    folder, total, documents = Path(out).expanduser(), parse_size(memory), Corpus(corpus, column)
    _check_place(folder, documents)
    encoder = Encoder.load(tokenizer)
    with documents.meter.running():
        if documents.peek() is None:
            raise InputError(f"{listed(documents.names)} has no text to index.")
        budget = budget_of(total, layout.width_for(encoder.vocabulary), shard_tokens)
        with _alone(folder):
            _Builder(folder, documents, encoder, budget).run()
    if documents.empty:
        warn(f"{counted(documents.empty, 'empty text')} left out of the index.")
    return NgramIndex.open(folder, verify=False)


def _check_place(folder: Path, corpus: Corpus) -> None:
    check_folder(folder, "index")
    # Before anything is written, since the file may be someone else's.
    Manifest.read(folder)
    if inside := [path for path in corpus.paths if folder.resolve().is_relative_to(path.resolve())]:
        raise InputError(f"{folder} is inside the corpus {inside[0]}, and would be read as a part of it. Name another.")
    if words := [word for word in layout.RESERVED_WORDS if word in str(folder.resolve())]:
        warn(f"infini-gram's own engine cannot open an index with {words[0]!r} in its path. phasetrace can.")


@contextmanager
def _alone(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        with suppress(Timeout):
            lock.acquire(timeout=0)
    if not lock.is_locked:
        raise InputError(f"Another process is building {folder}. Wait for it, or stop it.")
    try:
        clear_leftovers(folder, folder / TOKENIZER_FOLDER)
        yield
    finally:
        lock.release()


class _Builder:
    def __init__(self, folder: Path, corpus: Corpus, encoder: Encoder, budget: Budget) -> None:
        self._folder, self._corpus, self._encoder, self._budget = folder, corpus, encoder, budget
        self._manifest = Manifest.read(folder) or Manifest(encoder.name, encoder.digest, corpus.names)
        self._type = layout.token_type(layout.width_for(encoder.vocabulary))
        self._words = WordCache(encoder, self._type.itemsize)
        self._status = StatusLine()

    def run(self) -> None:
        manifest = self._manifest
        if not manifest.shards:
            manifest.tokenizer, manifest.tokenizer_digest = self._encoder.name, self._encoder.digest
        if manifest.tokenizer_digest != self._encoder.digest:
            raise InputError(
                f"{self._folder} is an index for the tokenizer {manifest.tokenizer}, and {self._encoder.name} encodes "
                "differently. Name a new folder."
            )
        for number, shard in enumerate(manifest.shards):
            self._pass_over(number, shard)
        if not manifest.shards:
            manifest.write(self._folder)
        self._encoder.save(self._folder / TOKENIZER_FOLDER)
        if self._corpus.peek():
            self._add_shards()
        manifest.finished = True
        manifest.write(self._folder)

    def _pass_over(self, number: int, shard: ShardRecord) -> None:
        """Take a finished shard's documents from the corpus, and mend its files from them if need be."""
        fault, documents = shard.fault(self._folder, checksums=True), islice(self._corpus, shard.documents)
        if fault and shard.documents > 1 and shard.tokens > 1.1 * self._budget.most_tokens:
            raise InputError(f"Shard {number} is damaged ({fault}), and was built with more memory. Raise --memory.")
        tokens = np.empty(shard.tokens + shard.documents if fault else 0, self._type)
        self._status.keep(f"Shard {number}: {fault}, so it is built again." if fault else f"Shard {number} is done.")
        filled = 0
        for document in self._tokenized(documents) if fault else documents:
            if isinstance(document, Document):
                room = tokens[filled : filled + len(document.tokens)]
                room[:] = document.tokens[: len(room)]
                filled += len(document.tokens)
        if self._corpus.digest() != shard.corpus or filled != len(tokens):
            raise InputError(
                f"{self._folder} holds an index of other text ({listed(self._manifest.corpus)}, as it then was): "
                f"shard {number} differs. Name a new folder."
            )
        if fault:
            self._write(number, tokens)

    def _add_shards(self) -> None:
        most = self._budget.shard_tokens
        log.info(
            "Indexing within %s of memory, in shards of up to %s tokens.", byte_size(self._budget.total), amount(most)
        )
        tokens, filled, documents, digest = np.empty(most, self._type), 0, 0, ""
        for document in self._until_a_bad_row():
            if isinstance(document, InputError):
                if filled >= TOKENS_WORTH_KEEPING:
                    self._finish(tokens[:filled], documents, digest)
                raise document
            if filled and filled + len(document.tokens) > most:
                self._finish(tokens[:filled], documents, digest)
                filled = documents = 0
            if len(document.tokens) > len(tokens):
                tokens = np.empty(len(document.tokens), self._type)
            tokens[filled : filled + len(document.tokens)] = document.tokens
            filled, documents, digest = filled + len(document.tokens), documents + 1, document.corpus_digest
        self._finish(tokens[:filled], documents, digest)

    def _until_a_bad_row(self) -> Iterator[Document | InputError]:
        """The rest of the corpus, with progress shown."""
        meter, started, count = self._corpus.meter, time.monotonic(), 0
        done_before = (meter.share() or 0) * bool(self._manifest.shards)
        try:
            for document in self._tokenized(self._corpus):
                yield document
                count += len(document.tokens) - 1
                if document.ends_batch:
                    line = f"  {amount(count)} tokens read"
                    if (share := meter.share()) is not None and done_before < 1:
                        line += f", {share:.0%} of the corpus" + time_left(
                            started, (share - done_before) / (1 - done_before)
                        )
                    self._status.show(line)
        except InputError as error:
            yield error

    def _tokenized(self, records: Iterable[Record]) -> Iterator[Document]:
        return tokenized(records, self._corpus, self._words, self._budget)

    def _finish(self, tokens: NDArray[Any], documents: int, digest: str) -> None:
        number, count = len(self._manifest.shards), len(tokens) - documents
        self._status.show(f"  Shard {number}: sorting {amount(count)} tokens")
        self._manifest.shards.append(ShardRecord(documents, count, digest, self._write(number, tokens)))
        self._manifest.finished, self._manifest.corpus = False, self._corpus.names
        self._manifest.write(self._folder)
        self._status.keep(f"Shard {number}: {amount(count)} tokens in {counted(documents, 'document')}.")

    def _write(self, number: int, tokens: NDArray[Any]) -> dict[str, list[int]]:
        files = {}
        return_freed_pages()
        for name, chunks in zip(layout.part_names(number), layout.contents(tokens), strict=True):
            size = checksum = 0
            with replacing(self._folder / name) as stream:
                for chunk in chunks:
                    content = chunk.reshape(-1).view(np.uint8).data
                    size, checksum = size + stream.write(content), zlib.crc32(content, checksum)
            files[name] = [size, checksum]
        return files
