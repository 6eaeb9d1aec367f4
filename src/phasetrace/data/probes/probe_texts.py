"""Read the probe: the sample of texts from which every checkpoint's features are taken."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

from phasetrace.console import join_and, plural
from phasetrace.data.formats.file_kinds import DELIMITED, JSON
from phasetrace.data.formats.text_files import replace_surrogates
from phasetrace.data.large_file_sampling import LargeSource
from phasetrace.data.probes.builtin_texts import BUILTIN
from phasetrace.data.records import ABSENT, TEXT_COLUMNS, Record, cell_at, column_key, quoted_columns, records_in
from phasetrace.data.seeded_random import in_random_order, is_long, rows_in_random_order
from phasetrace.data.sources import source_files, source_records
from phasetrace.errors import InputError

FINEWEB = "HuggingFaceFW/fineweb:sample-10BT"
PAPER_TEXTS = 15_000
_IDS_COLUMN = "input_ids"


@dataclass(frozen=True)
class Probe:
    """A sample of texts from `source`, in a seeded random order, so that its start is what a smaller limit gives.

    Each text is a string, or in a probe of token ids a tuple of them.
    Only the texts of a stream are in the order found. `places` says where each text was, `column` which column they
    came from, and `dropped` how many empty texts were skipped.
    """

    source: str
    texts: tuple[Any, ...]
    places: tuple[str, ...]
    dropped: int = 0
    column: str | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of the texts, which identifies the probe in a run."""
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:16]

    @property
    def has_token_ids(self) -> bool:
        """Whether its texts are token ids already, and so need no tokenizer."""
        return not isinstance(self.texts[0], str)

    def first(self, count: int | None) -> "Probe":
        """Return the probe of the first `count` texts."""
        return replace(self, texts=self.texts[:count], places=self.places[:count])

    def notes(self) -> list[str]:
        """Return a note for the user if empty texts were skipped."""
        note = f"{plural(self.dropped, 'empty text')} in {self.source} left out of the probe."
        return [note] if self.dropped else []

    def to_jsonl(self) -> bytes:
        """Return the texts and their places as JSON Lines, as a run stores them."""
        rows = ({"text": text, "place": place} for text, place in zip(self.texts, self.places, strict=True))
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    @classmethod
    def from_jsonl(cls, content: bytes, source: str, dropped: int, column: str | None) -> "Probe":
        """Rebuild a probe from what `to_jsonl` returned, and its other fields."""
        rows = [json.loads(line) for line in content.splitlines()]
        texts = tuple(row["text"] if isinstance(row["text"], str) else tuple(row["text"]) for row in rows)
        return cls(source, texts, tuple(row["place"] for row in rows), dropped, column)


def read_probe(source: str, *, limit: int | None = PAPER_TEXTS, column: str | None = None) -> Probe:
    """Sample `limit` non-empty texts from a file, a folder or `builtin`. A hub data set gives its first texts."""
    wanted = wanted_columns(column) + ([] if column else [_IDS_COLUMN])
    if not (files := source_files(source, wanted, "corpus")):
        return _collect(source, source_records(source, files, wanted), limit, None if source == BUILTIN else column)
    if limit is not None and (large := LargeSource.of(files, wanted)):
        if files[0].kind == JSON:
            # A list without texts fails here, and not after a pass through all of it.
            next(texts_in(records_in(files[:1], wanted), column, allow_ids=True), None)
        return _collect(source, large.in_random_order(), limit, column)
    return _sampled(source, records_in(files, wanted), limit, column)


def probe_of(texts: Iterable[Any], *, limit: int | None = None, column: str | None = None) -> Probe:
    """Sample `limit` non-empty texts from those given. An iterable with no length gives its first."""
    source = "the given texts"
    if limit is not None and is_long(texts):
        records = (Record(source, f"text {number}", text) for number, text in rows_in_random_order(texts))
        return _collect(source, records, limit, column)
    records = (Record(source, f"text {number}", text) for number, text in enumerate(texts, 1))
    return (_sampled if limit is None or isinstance(texts, Sized) else _collect)(source, records, limit, column)


def wanted_columns(column: str | None) -> list[str]:
    """Return the columns that texts may come from: the user's `column`, or else the usual names."""
    return [column_key(column)] if column else list(TEXT_COLUMNS)


def texts_in(
    records: Iterable[Record], column: str | None, *, allow_ids: bool = False
) -> Iterator[tuple[Record, str | None]]:
    """Yield each record with its text as its value, and the column that the texts come from.

    With `allow_ids`, a text may be a tuple of token ids. Padding that an `attention_mask` marks is left out of it.
    """
    key = column_key(column) if column else None
    for record in records:
        text, mask = record.value, None
        if isinstance(text, dict):
            if allow_ids and not key and _IDS_COLUMN in text and text.keys().isdisjoint(TEXT_COLUMNS):
                key = _IDS_COLUMN
            mask = text.get("attention_mask")
            key = key or _text_column(record)
            if (text := cell_at(row := text, key)) is ABSENT:
                raise InputError(f"{record.where}: no column {key!r}. It has {join_and(list(row), 12) or 'none'}.")
        if allow_ids and (isinstance(text, list | tuple) or getattr(text, "ndim", None) or key == _IDS_COLUMN):
            yield Record(record.source, record.place, as_token_ids(text, record.where, mask), record.file), key
            continue
        if not isinstance(text, str):
            shown = "null" if text is None else f"of type {type(text).__name__}"
            raise InputError(f"{record.where}: the text is {shown}, not a string. Mend or remove it.")
        yield Record(record.source, record.place, replace_surrogates(text), record.file), key


def as_token_ids(row: Any, where: str, mask: Any = None) -> tuple[int, ...]:
    """Return a list, an array or a table's cell as token ids, without those that are 0 in `mask`."""
    ids, mask = (_as_list(value) for value in (row, mask))
    if not isinstance(ids, list) or not all(type(token) is int for token in ids):
        raise InputError(f"{where}: the text is neither a string nor a list of token ids, but {row!r:.40}.")
    if mask is not None:
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise InputError(f"{where}: its attention_mask is not a list as long as its ids.")
        ids = list(compress(ids, mask))
    if min(ids, default=0) < 0:
        raise InputError(f"{where}: {min(ids)} is no token id. Give the inputs, without padding or masked labels.")
    return tuple(ids)


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        # As pandas and spreadsheets write a list into one cell.
        words = re.split(r"[\s,;]+", value.strip(" []()\n")) if value.strip(" []()\n") else []
        return list(map(int, words)) if all(re.fullmatch(r"-?\d{1,12}", word) for word in words) else value
    if isinstance(value, list | tuple):
        return [item.item() if hasattr(item, "ndim") and not item.ndim else item for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _sampled(source: str, records: Iterable[Record], limit: int | None, column: str | None) -> Probe:
    _check_limit(limit)
    whole = _collect(source, records, None, column)
    texts, places = zip(*in_random_order(list(zip(whole.texts, whole.places, strict=True))), strict=True)
    return replace(whole, texts=texts, places=places).first(limit)


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 2:
        raise InputError(f"A spectrum needs at least two texts, so the limit cannot be {limit}.")


def _collect(source: str, records: Iterable[Record], limit: int | None, column: str | None) -> Probe:
    """Return a probe of the first `limit` non-empty texts."""
    _check_limit(limit)
    texts, places, dropped, key = list[Any](), [], 0, None
    for record, used in texts_in(records, column, allow_ids=True):
        key = used
        if texts and type(record.value) is not type(texts[0]):
            raise InputError(f"{record.where}: a probe holds texts or token ids, and this one has both.")
        if record.value.strip() if isinstance(record.value, str) else record.value:
            texts.append(record.value)
            places.append(record.place)
        else:
            dropped += 1
        if len(texts) == limit:
            break
    if len(texts) < 2:
        found = plural(len(texts), "text") + (f" and {dropped} empty" if dropped else "")
        raise InputError(f"A spectrum needs at least two texts, but {source} gave {found}.")
    return Probe(source, tuple(texts), tuple(places), dropped, key)


def _text_column(record: Record) -> str:
    """Return the column that has a usual name for text, or else the only column of strings."""
    if known := [key for key in TEXT_COLUMNS if key in record.value]:
        return known[0]
    # A CSV's only "header" may be its first text, so only formats that really name their columns go by type.
    strings = [key for key, value in record.value.items() if isinstance(value, str)]
    nested = any(isinstance(value, list | dict) for value in record.value.values())
    is_delimited = record.file and record.file.kind == DELIMITED
    if len(strings) == 1 and not (nested or is_delimited or re.search(r"(^|_)(id|url|name)$", strings[0])):
        return str(strings[0])
    columns = quoted_columns(record.value) or "none"
    raise InputError(f"{record.where}: no column is named `text`. Choose one with --column; it has {columns}.")
