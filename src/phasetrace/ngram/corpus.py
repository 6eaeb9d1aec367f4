"""Streaming the documents of a corpus, while keeping a digest of those that have been read."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path

from phasetrace.data.formats.text_files import ReadingMeter
from phasetrace.data.probes.builtin_texts import BUILTIN
from phasetrace.data.probes.probe_texts import texts_in, wanted_columns
from phasetrace.data.records import Record, is_hub_dataset
from phasetrace.data.sources import Source, name_of, source_files, source_records
from phasetrace.errors import InputError
from phasetrace.ngram.sources_file import DocumentSource

_FILE_NAME = re.compile(r"\S+\.(txt|jsonl?|[ct]sv|parquet|arrow|gz|bz2|xz|zst)")
_ID_COLUMNS, _MAX_ID_CHARACTERS = ("id", "_id", "doc_id", "document_id", "uid"), 1000


@dataclass(frozen=True)
class Document(Record):
    """A record whose value is a text, with its row's `id` if it has one."""

    id: str | int | None = None

    @property
    def origin(self) -> DocumentSource:
        """Its file or data set, its place in that, and its id."""
        if self.file is None:
            return self.source, self.place, self.id
        return str(self.file.path), self.place.removeprefix(self.file.prefix), self.id


class Corpus:
    """A corpus's documents, as records whose values are texts. Each is given once, and blank ones are skipped.

    Attributes:
        names: What to call each of its sources in messages.
        paths: Those of its sources that are local files or folders.
        meter: Tells what share of the files has been read.
        empty: The number of blank documents so far.
    """

    def __init__(self, source: Source, column: str | None) -> None:
        self._sources = _sources(source)
        self.names = [name_of(part) for part in self._sources]
        named = [os.fspath(part) for part in self._sources if isinstance(part, str | os.PathLike)]
        self.paths = [Path(name).expanduser() for name in named if _exists(name)]
        for name in named:
            if not _is_source(name):
                raise InputError(f"There is no file or folder {name}.")
        self._files = [source_files(part, wanted_columns(column), "corpus") for part in self._sources]
        files = [file.path for part_files in self._files for file in part_files]
        if repeated := [file for file, count in Counter(map(Path.resolve, files)).items() if count > 1]:
            raise InputError(f"{repeated[0]} is in the corpus twice, which would double its counts. Name it once.")
        self.meter = ReadingMeter(files if len(self.paths) == len(self._sources) else [])
        self.empty = 0
        self._digest = hashlib.sha256()
        self._documents = self._read(column)
        self._next: Document | None = None

    def peek(self) -> Document | None:
        """Return the next document without taking it, or None at the end."""
        if self._next is None:
            self._next = next(self._documents, None)
        return self._next

    def __iter__(self) -> Iterator[Document]:
        while (document := self.peek()) is not None:
            self._next = None
            self._digest.update(document.value.encode() + b"\xff")
            yield document

    def digest(self) -> str:
        """Return a digest of all the documents that have been taken so far."""
        return self._digest.hexdigest()[:16]

    def _read(self, column: str | None) -> Iterator[Document]:
        for source, files in zip(self._sources, self._files, strict=True):
            rows, with_texts = tee(source_records(source, files, wanted_columns(column)))
            for row, (record, _) in zip(rows, texts_in(with_texts, column), strict=True):
                if not record.value or record.value.isspace():
                    self.empty += 1
                else:
                    yield Document(record.source, record.place, record.value, record.file, _id_of(row.value))


def _id_of(row: object) -> str | int | None:
    if isinstance(row, dict):
        for name in _ID_COLUMNS:
            if (value := row.get(name)) not in (None, ""):
                return value if type(value) is int else str(value)[:_MAX_ID_CHARACTERS]
    return None


def _sources(source: Source) -> list[Source]:
    """Tell a list of files or data sets from a list of texts, and return the sources either way.

    A list names sources if any item clearly does, so that a misspelt name is an error and is not indexed as a text.
    """
    items = source if isinstance(source, list | tuple) else []
    if not items or not all(isinstance(item, os.PathLike) or _is_short_line(item) for item in items):
        return [source]
    names = [item for item in items if isinstance(item, str)]
    names_a_file = any(_FILE_NAME.fullmatch(name) or (os.sep in name and _exists(name)) for name in names)
    is_clear = len(names) < len(items) or names_a_file
    return list(items) if is_clear or all(map(_is_source, names)) else [source]


def _is_short_line(item: object) -> bool:
    return isinstance(item, str) and len(item) < 256 and "\n" not in item


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - these take any text without raising


def _is_source(name: str) -> bool:
    """Whether a text names something to read: a path that exists, `builtin`, or a hub data set."""
    return _exists(name) or name == BUILTIN or is_hub_dataset(name)
