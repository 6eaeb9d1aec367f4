"""The probe: the texts that every checkpoint sees."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from phasetrace.console import counted, listed
from phasetrace.data.builtin_texts import standard_library_prose
from phasetrace.data.formats.detection import DELIMITED, JSON
from phasetrace.data.large_sources import LargeSource
from phasetrace.data.records import (
    ABSENT,
    Record,
    cell_at,
    column_key,
    files_of,
    hub_records,
    is_hub_dataset,
    records_in,
)
from phasetrace.data.sampling import in_random_order, is_long, rows_in_random_order
from phasetrace.errors import InputError

FINEWEB = "HuggingFaceFW/fineweb:sample-10BT"
BUILTIN = "builtin"
PAPER_TEXTS = 15_000
TEXT_COLUMNS = ("text", "texts", "content", "document", "sentence", "body")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Probe:
    """`places` says where in `source` each text was; `dropped` counts the empty ones that were passed over.

    The texts are in a seeded random order, so that the first of them are the sample that a smaller limit gives. Only
    those of a stream are in the order found.
    """

    source: str
    texts: tuple[str, ...]
    places: tuple[str, ...]
    dropped: int = 0
    column: str | None = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:16]

    def first(self, count: int | None) -> "Probe":
        return replace(self, texts=self.texts[:count], places=self.places[:count])

    def notes(self) -> list[str]:
        return [f"{counted(self.dropped, 'empty text')} in {self.source} left out of the probe."] * bool(self.dropped)

    def to_jsonl(self) -> bytes:
        rows = ({"text": text, "place": place} for text, place in zip(self.texts, self.places, strict=True))
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    @classmethod
    def from_jsonl(cls, content: bytes, source: str, dropped: int, column: str | None) -> "Probe":
        rows = [json.loads(line) for line in content.splitlines()]
        return cls(source, tuple(row["text"] for row in rows), tuple(row["place"] for row in rows), dropped, column)


def read_probe(source: str, *, limit: int | None = PAPER_TEXTS, column: str | None = None) -> Probe:
    """A seeded sample of `limit` non-empty texts of a file, a folder or `builtin`, or a hub data set's first."""
    if source == BUILTIN and not Path(source).exists():
        return _collect(source, (Record(source, *item) for item in standard_library_prose()), limit, None)
    wanted = wanted_columns(column)
    if is_hub_dataset(source):
        return _collect(source, hub_records(source), limit, column)
    files = files_of(source, "corpus")
    if limit is not None and (large := LargeSource.of(files, wanted)):
        if files[0].kind == JSON:
            # A list without texts fails here, and not after a pass through all of it.
            next(texts_in(records_in(files[:1], wanted), column), None)
        return _collect(source, large.in_random_order(), limit, column)
    return _sampled(source, records_in(files, wanted), limit, column)


def probe_of(texts: Iterable[str], *, limit: int | None = None, column: str | None = None) -> Probe:
    """A seeded sample of `limit` non-empty texts. An iterable of no known length may never end, and gives its first."""
    source = "the given texts"
    if limit is not None and is_long(texts):
        records = (Record(source, f"text {at}", text) for at, text in rows_in_random_order(texts))
        return _collect(source, records, limit, column)
    records = (Record(source, f"text {at}", text) for at, text in enumerate(texts, 1))
    return (_sampled if limit is None or isinstance(texts, Sized) else _collect)(source, records, limit, column)


def whole_characters(text: str) -> str:
    """Tokenizers reject the half of a character that a careless cut leaves in JSON."""
    return text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text)


def wanted_columns(column: str | None) -> list[str]:
    return [column_key(column)] if column else list(TEXT_COLUMNS)


def texts_in(records: Iterable[Record], column: str | None) -> Iterator[tuple[Record, str | None]]:
    """Each record with its text as its value, and the column that texts are taken from."""
    key = column_key(column) if column else None
    for record in records:
        text = record.value
        if isinstance(text, dict):
            key = key or _text_column(record)
            if (text := cell_at(row := text, key)) is ABSENT:
                raise InputError(f"{record.where}: no column {key!r}. It has {listed(list(row), 12) or 'none'}.")
        if not isinstance(text, str):
            shown = "null" if text is None else f"of type {type(text).__name__}"
            raise InputError(f"{record.where}: the text is {shown}, not a string. Mend or remove it.")
        yield Record(record.source, record.place, whole_characters(text), record.file), key


def _sampled(source: str, records: Iterable[Record], limit: int | None, column: str | None) -> Probe:
    _check_limit(limit)
    whole = _collect(source, records, None, column)
    texts, places = zip(*in_random_order(list(zip(whole.texts, whole.places, strict=True))), strict=True)
    return replace(whole, texts=texts, places=places).first(limit)


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 2:
        raise InputError(f"A spectrum needs at least two texts, so the limit cannot be {limit}.")


def _collect(source: str, records: Iterable[Record], limit: int | None, column: str | None) -> Probe:
    """The first `limit` non-empty texts."""
    _check_limit(limit)
    texts, places, dropped, key = [], [], 0, None
    for record, used in texts_in(records, column):
        key = used
        if record.value.strip():
            texts.append(record.value)
            places.append(record.place)
        else:
            dropped += 1
        if len(texts) == limit:
            break
    if len(texts) < 2:
        found = counted(len(texts), "text") + (f" and {dropped} empty" if dropped else "")
        raise InputError(f"A spectrum needs at least two texts, but {source} gave {found}.")
    return Probe(source, tuple(texts), tuple(places), dropped, key)


def _text_column(record: Record) -> str:
    if known := [key for key in TEXT_COLUMNS if key in record.value]:
        return known[0]
    # A CSV's only "header" may be its first text, so only formats that really name their columns go by type.
    strings = [key for key, value in record.value.items() if isinstance(value, str)]
    nested = any(isinstance(value, list | dict) for value in record.value.values())
    is_delimited = record.file and record.file.kind == DELIMITED
    if len(strings) == 1 and not (nested or is_delimited or re.search(r"(^|_)(id|url|name)$", strings[0])):
        return str(strings[0])
    columns = listed([repr(key[:40]) for key in record.value], 12) or "none"
    raise InputError(f"{record.where}: no column is named `text`. Choose one with --column; it has {columns}.")
