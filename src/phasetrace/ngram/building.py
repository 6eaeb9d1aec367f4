"""Building an index of a corpus, one shard at a time, in a way that can be resumed."""

import os
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from phasetrace.console import StatusLine, amount, byte_size, join_and, log, plural, time_left
from phasetrace.data.sources import Source
from phasetrace.errors import InputError, warn
from phasetrace.folder_kinds import check_output_folder
from phasetrace.machine import return_freed_pages
from phasetrace.ngram import file_format
from phasetrace.ngram.batch_tokenization import TokenizedDocument, tokenize_batches
from phasetrace.ngram.corpus import Corpus, Document
from phasetrace.ngram.index import NgramIndex
from phasetrace.ngram.index_tokenizer import IndexTokenizer
from phasetrace.ngram.manifest import TOKENIZER_FOLDER, IndexManifest, ShardRecord
from phasetrace.ngram.memory_budget import MemoryBudget, plan_memory
from phasetrace.ngram.sources_file import SourcesWriter, sources_name
from phasetrace.ngram.word_cache import WordCache
from phasetrace.runs.storage.atomic_files import atomic_write, explain_write_errors, remove_temporary_files, write_file
from phasetrace.settings import parse_size

# At a bad row, the shard in progress is saved if it has this many tokens.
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
    """Build an n-gram index of a corpus. Called again with the same arguments, it resumes.

    Args:
        corpus: A file, a folder, a hub data set, a list of those, or the texts themselves. Each row is a document.
        tokenizer: A hub name with an optional `@revision`, a model's folder, a training's run, or a tokenizer.json.
        out: The folder to build the index in.
        memory: The most memory that the process may use, in bytes or as in "16GB". Shards are as large as it allows.
        shard_tokens: The most tokens in a shard, if shards should be smaller than that.
        column: The column that holds the text, if it has none of the usual names.

    Returns:
        The finished index, open for queries.
    """
    if shard_tokens is not None and shard_tokens < 1:
        raise InputError(f"A shard holds at least 1 token, not {shard_tokens}.")
    folder, total, documents = Path(out).expanduser(), parse_size(memory), Corpus(corpus, column)
    _check_output_folder(folder, documents)
    encoder = IndexTokenizer.load(tokenizer)
    with documents.meter.running():
        if documents.peek() is None:
            raise InputError(f"{join_and(documents.names)} has no text to index.")
        budget = plan_memory(total, file_format.width_for(encoder.vocab_size), shard_tokens)
        with _lock_folder(folder):
            remove_temporary_files(folder, folder / TOKENIZER_FOLDER)
            _IndexBuilder(folder, documents, encoder, budget).run()
    if documents.empty:
        warn(f"{plural(documents.empty, 'empty text')} left out of the index.")
    return NgramIndex.open(folder, verify=False)


def _check_output_folder(folder: Path, corpus: Corpus) -> None:
    """Refuse a folder that holds something else, or that lies inside the corpus."""
    check_output_folder(folder, "index")
    # Before anything is written, since the file may be someone else's.
    IndexManifest.read(folder)
    if inside := [path for path in corpus.paths if folder.resolve().is_relative_to(path.resolve())]:
        raise InputError(f"{folder} is inside the corpus {inside[0]}, and would be read as a part of it. Name another.")
    if words := [word for word in file_format.RESERVED_WORDS if word in str(folder.resolve())]:
        warn(f"infini-gram's own engine cannot open an index with {words[0]!r} in its path. phasetrace can.")


def _lock_folder(folder: Path) -> AbstractContextManager[object]:
    """Create the folder and take its lock, so that no other process builds in it. Leaving the context releases it."""
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another process is building {folder}. Wait for it, or stop it.") from None


def _noting_sources(documents: Iterable[Document], sources: SourcesWriter) -> Iterator[Document]:
    for document in documents:
        sources.add(document.origin)
        yield document


class _IndexBuilder:
    """Writes the shards and the manifest of one index. A shard's `content` is the bytes of its file of tokens."""

    def __init__(self, folder: Path, corpus: Corpus, encoder: IndexTokenizer, budget: MemoryBudget) -> None:
        self._folder, self._corpus, self._encoder, self._budget = folder, corpus, encoder, budget
        self._manifest = IndexManifest.read(folder) or IndexManifest(encoder.name, encoder.digest, corpus.names)
        self._width = file_format.width_for(encoder.vocab_size)
        self._word_cache, self._separator = WordCache(encoder, self._width), b"\xff" * self._width
        self._status = StatusLine()

    def run(self) -> None:
        """Check the shards that are already there against the corpus, and add shards for the rest of it."""
        manifest = self._manifest
        if not manifest.shards:
            manifest.tokenizer, manifest.tokenizer_digest = self._encoder.name, self._encoder.digest
            manifest.write(self._folder)
        if manifest.tokenizer_digest != self._encoder.digest:
            raise InputError(
                f"{self._folder} is an index for the tokenizer {manifest.tokenizer}, and {self._encoder.name} encodes "
                "differently. Name a new folder."
            )
        for number, shard in enumerate(manifest.shards):
            self._check_shard(number, shard)
        self._encoder.save(self._folder / TOKENIZER_FOLDER)
        if self._corpus.peek():
            self._add_shards()
        manifest.finished = True
        manifest.write(self._folder)

    def _check_shard(self, number: int, shard: ShardRecord) -> None:
        """Read past a finished shard's documents in the corpus, and build its files again if they are damaged.

        Its sources are written anew, since its texts may have moved, and a shard of format 1 has none.
        """
        fault, sources = shard.find_damage(self._folder, checksums=True, without=sources_name(number)), SourcesWriter()
        documents = _noting_sources(islice(self._corpus, shard.documents), sources)
        if fault and shard.documents > 1 and shard.tokens > 1.1 * self._budget.max_shard_tokens:
            raise InputError(f"Shard {number} is damaged ({fault}), and was built with more memory. Raise --memory.")
        self._status.keep(f"Shard {number}: {fault}, so it is built again." if fault else f"Shard {number} is done.")
        content, size = bytearray(), (shard.tokens + shard.documents) * self._width if fault else 0
        for batch in self._tokenize(documents) if fault else []:
            # Other text than the shard was built from might not fit in memory.
            if len(content) <= size:
                content += b"".join(self._separator + tokens for tokens, *_ in batch)
        # The documents of an undamaged shard are only read, for their digest.
        deque(documents, maxlen=0)
        if self._corpus.digest() != shard.corpus or len(content) != size:
            raise InputError(
                f"{self._folder} holds an index of other text ({join_and(self._manifest.corpus)}, as it then was): "
                f"shard {number} differs. Name a new folder."
            )
        if fault:
            self._write_files(number, content)
        shard.files.update(self._write_sources(number, sources))
        self._manifest.write(self._folder)

    def _add_shards(self) -> None:
        max_tokens = self._budget.shard_tokens
        memory = byte_size(self._budget.total)
        log.info("Indexing within %s of memory, in shards of up to %s tokens.", memory, amount(max_tokens))
        content, documents, digest, sources = bytearray(), 0, "", SourcesWriter()
        for batch in self._remaining_batches():
            if isinstance(batch, InputError):
                if len(content) >= TOKENS_WORTH_KEEPING * self._width:
                    self._save_shard(content, documents, digest, sources)
                raise batch
            for tokens, next_digest, source in batch:
                if content and len(content) + len(self._separator) + len(tokens) > max_tokens * self._width:
                    self._save_shard(content, documents, digest, sources)
                    content, documents, sources = bytearray(), 0, SourcesWriter()
                content += self._separator + tokens
                sources.add(source)
                documents, digest = documents + 1, next_digest
        self._save_shard(content, documents, digest, sources)

    def _remaining_batches(self) -> Iterator[list[TokenizedDocument] | InputError]:
        """Yield the rest of the corpus as tokens, and show progress. A bad row's error is yielded as the last item."""
        meter, started, count = self._corpus.meter, time.monotonic(), 0
        done_before = (meter.share() or 0) if self._manifest.shards else 0
        try:
            for batch in self._tokenize(self._corpus):
                yield batch
                count += sum(len(tokens) for tokens, *_ in batch) // self._width
                line = f"  {amount(count)} tokens read"
                if (share := meter.share()) is not None and done_before < 1:
                    progress = (share - done_before) / (1 - done_before)
                    line += f", {share:.0%} of the corpus{time_left(started, progress)}"
                self._status.show(line)
        except InputError as error:
            yield error

    def _tokenize(self, records: Iterable[Document]) -> Iterator[list[TokenizedDocument]]:
        return tokenize_batches(records, self._corpus, self._word_cache, self._budget)

    def _save_shard(self, content: bytearray, documents: int, digest: str, sources: SourcesWriter) -> None:
        """Write a new shard, and record it in the manifest."""
        number, count = len(self._manifest.shards), len(content) // self._width - documents
        self._status.show(f"  Shard {number}: sorting {amount(count)} tokens")
        files = self._write_sources(number, sources) | self._write_files(number, content)
        self._manifest.shards.append(ShardRecord(documents, count, digest, files))
        self._manifest.finished, self._manifest.corpus = False, self._corpus.names
        self._manifest.write(self._folder)
        self._status.keep(f"Shard {number}: {amount(count)} tokens in {plural(documents, 'document')}.")

    def _write_sources(self, number: int, sources: SourcesWriter) -> dict[str, list[int]]:
        """Write a shard's file of sources, unless it is there already. Return its size and CRC-32 by its name."""
        path, content = self._folder / sources_name(number), sources.finish()
        if not (path.is_file() and path.read_bytes() == content):
            write_file(path, content)
        return {path.name: [len(content), zlib.crc32(content)]}

    def _write_files(self, number: int, content: bytearray) -> dict[str, list[int]]:
        """Write a shard's three files, and return each one's size and CRC-32 by its name."""
        files, tokens = {}, np.frombuffer(content, file_format.token_type(self._width))
        return_freed_pages()
        for name, chunks in zip(file_format.file_names(number), file_format.file_contents(tokens), strict=True):
            size = checksum = 0
            with atomic_write(self._folder / name) as stream:
                for chunk in chunks:
                    data = chunk.reshape(-1).view(np.uint8).data
                    size, checksum = size + stream.write(data), zlib.crc32(data, checksum)
            files[name] = [size, checksum]
        return files
