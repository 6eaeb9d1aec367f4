"""The documents to index: streamed, counted, and digested as they pass."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from phasetrace.data.decoding import ReadingMeter
from phasetrace.data.examples import Source, name_of, source_records
from phasetrace.data.probes import BUILTIN, texts_in, wanted_columns
from phasetrace.data.records import Record, data_files, is_hub_dataset
from phasetrace.errors import InputError


class Corpus:
    """An iterator of records whose values are texts. Blank ones are passed over and counted in `empty`."""

    def __init__(self, source: Source, column: str | None) -> None:
        self._sources = _sources(source)
        self.names = [name_of(one) for one in self._sources]
        named = [os.fspath(one) for one in self._sources if isinstance(one, str | os.PathLike)]
        self.paths = [Path(one).expanduser() for one in named if Path(one).expanduser().exists()]
        for name in named:
            if not (Path(name).expanduser().exists() or name == BUILTIN or is_hub_dataset(name)):
                raise InputError(f"There is no file or folder {name}.")
        files = [file for path in self.paths for file in (data_files(path) if path.is_dir() else [path])]
        seen: set[Path] = set()
        for file in files:
            if file.resolve() in seen:
                raise InputError(f"{file} is in the corpus twice, which would double its counts. Name it once.")
            seen.add(file.resolve())
        self.meter = ReadingMeter(files if len(self.paths) == len(self._sources) else [])
        self.empty = 0
        self._digest = hashlib.sha256()
        self._documents = self._read(column)
        self._next: Record | None = None

    def peek(self) -> Record | None:
        if self._next is None:
            self._next = next(self._documents, None)
        return self._next

    def __iter__(self) -> "Corpus":
        return self

    def __next__(self) -> Record:
        if (document := self.peek()) is None:
            raise StopIteration
        self._next = None
        self._digest.update(document.value.encode() + b"\xff")
        return document

    def digest(self) -> str:
        """Of the documents that have been taken."""
        return self._digest.hexdigest()[:16]

    def _read(self, column: str | None) -> Iterator[Record]:
        for source in self._sources:
            for record, _ in texts_in(source_records(source, wanted_columns(column)), column):
                if not record.value or record.value.isspace():
                    self.empty += 1
                else:
                    yield record


def _sources(source: Source) -> list[Source]:
    """A list names sources if all of it looks like them. Otherwise it holds the texts, or the rows, themselves."""
    items = source if isinstance(source, list | tuple) else []
    return list(items) if items and all(map(_is_source, items)) else [source]


def _is_source(item: object) -> bool:
    if not isinstance(item, str) or len(item) > 1024:
        return isinstance(item, os.PathLike)
    # By its extension too, so that a misspelt file is missed and not indexed as a text.
    is_file_name = re.fullmatch(r"\S+\.(txt|jsonl?|[ct]sv|parquet|arrow|gz|zst)", item)
    return bool(is_file_name or item == BUILTIN or os.path.exists(item) or ("/" in item[:99] and is_hub_dataset(item)))  # noqa: PTH110
