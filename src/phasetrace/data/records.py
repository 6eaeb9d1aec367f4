"""Read any supported file, folder or hub data set as a stream of records, each of which knows its file and line."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from phasetrace.console import join_and
from phasetrace.data.dataset_splits import Use
from phasetrace.data.folder_files import data_files
from phasetrace.data.formats.csv_files import find_table, read_rows
from phasetrace.data.formats.file_kinds import BY_EXTENSION, DELIMITED, JSON, TEXT, kind_of, output_table_kind
from phasetrace.data.formats.json_values import is_json_lines, json_value, read_json_values
from phasetrace.data.formats.number_parsing import is_missing, looks_numeric
from phasetrace.data.formats.parquet_arrow import read_batches, rows_of, without_nulls
from phasetrace.data.formats.text_files import file_format, read_lines
from phasetrace.errors import InputError, first_line, warn
from phasetrace.spreadsheets import unescape_cell

# What `cell_at` returns for a column that a row lacks, since None is a value.
ABSENT = object()
TEXT_COLUMNS = ("text", "texts", "content", "document", "sentence", "body")

_MAX_SUMMARY_ROWS = 8
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]*){0,2}")
_SUMMARY = re.compile(
    r"\W*(grand |sub-?)?(totals?|totale|totaal|sum|summe|suma|gesamt(summe|ergebnis)?|итого|всего|合计|合計|总计"
    r"|average|avg|mean|count|overall)( \(.*| (of )?(all|answers|scores?|points|rows|questions))?\W*",
    re.IGNORECASE,
)
# Spreadsheets put these above and between the rows too, as in `Algebra Total`.
_SUBTOTAL = re.compile(r"(?i:(grand |sub-?)?total):?|[\w -]+ Total")
_COUNT = re.compile(r"\d+ [a-z]+")


@dataclass(frozen=True)
class DataFile:
    """One file of the source that the user named. In a folder, `prefix` is its name there, for its records' places."""

    path: Path
    source: str
    prefix: str = ""

    @cached_property
    def kind(self) -> str:
        """One of the kinds in `file_kinds`. A file of any other kind raises `InputError`."""
        if (kind := kind_of(self.path)) is None:
            raise InputError(f"{self.path} is not text or a table. Use text, JSONL, JSON, CSV, TSV, Parquet or Arrow.")
        return kind

    def record(self, place: str, value: Any) -> "Record":
        """Return the record of a row of this file."""
        return Record(self.source, self.prefix + place, with_column_keys(value), self)


@dataclass(frozen=True)
class Record:
    """One row of a source. `place` says where in the source it is, such as `line 3`.

    `value` is a dict whose keys have been through `column_key`, or a bare value such as a line of text.
    """

    source: str
    place: str
    value: Any
    file: DataFile | None = None

    @property
    def where(self) -> str:
        """The source and the place, to start a message with."""
        return f"{self.source}, {self.place}"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalise a column's name, so that `Text`, ` text ` and `TEXT:` match, as do `Global Step` and `global_step`."""
    return re.sub(r"[\s-]+", "_", name.strip().rstrip(":*").strip().casefold())


def quoted_columns(names: Iterable[str]) -> str:
    """Return column names as a short list for a message."""
    return join_and([repr(name[:40]) for name in names], 12)


def cell_at(row: Any, name: str) -> Any:
    """Return a row's cell, or a field within one by a dotted name such as `meta.turns.0.text`, or else `ABSENT`."""
    if isinstance(row, dict) and name in row:
        return row[name]
    for part in name.split("."):
        if isinstance(row, list) and part.isdecimal() and int(part) < len(row):
            row = row[int(part)]
        elif isinstance(row, dict) and part in (fields := with_column_keys(row)):
            row = fields[part]
        else:
            return ABSENT
    return row


def is_hub_dataset(source: str) -> bool:
    """Return whether a source is spelt like `owner/name:config:split`, and is not a path on this disk."""
    path = Path(source)
    local = path.exists() or path.parent.is_dir() or file_format(path) in BY_EXTENSION
    return not local and bool(_HUB_NAME.fullmatch(source))


def records_in(files: Sequence[DataFile], columns: Collection[str]) -> Iterator[Record]:
    """Yield the records of the files. `columns` are those that the caller wants, and tell a header from a title."""
    return (file.record(place, value) for file in files for place, value in file_values(file, columns))


def files_of(source: str, use: Use, *, needs_columns: bool = False) -> list[DataFile]:
    """Return the file at `source`, or the data files of that folder as `data_files` chooses them."""
    path = Path(source).expanduser()
    if path.is_dir():
        found = data_files(path, use, needs_columns=needs_columns)
        return [DataFile(file, source, f"{file.relative_to(path).as_posix()}, ") for file in found]
    if not path.exists():
        raise InputError(f"There is no file or folder {source}.")
    return [DataFile(path, str(path))]


def file_values(file: DataFile, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the place and the raw value of each row of a file."""
    if file.kind == TEXT:
        lines = enumerate(read_lines(file.path), 1)
        return ((f"line {number}", line.rstrip()) for number, line in lines if line.strip())
    if file.kind == JSON:
        return _json_values(file.path, columns)
    if file.kind == DELIMITED:
        return ((f"line {number}", row) for number, row in delimited_values(file.path, columns))
    rows = (row for batch in read_batches(file.path) for row in rows_of(batch))
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def is_line_based(file: DataFile, columns: Collection[str]) -> bool:
    """Return whether each line of a file is one record, as in plain text and JSON Lines."""
    if file.kind != JSON or not is_json_lines(file.path):
        return file.kind == TEXT
    return next(_json_values(file.path, columns), ("line", None))[0].startswith("line")


def line_record(file: DataFile, place: str, line: str) -> Record:
    """Return the record for one line of a file that `is_line_based`."""
    return file.record(place, json_value(file.path, place, line) if file.kind == JSON else line.rstrip())


def with_column_keys(value: Any) -> Any:
    """Return a dict with `column_key` applied to its keys. Any other value is returned as it is."""
    if not isinstance(value, dict):
        return value
    # Of `Text` and `text`, the exact spelling wins.
    return {(name := column_key(str(key))): value.get(name, cell) for key, cell in value.items()}


def _json_values(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    values = read_json_values(path)
    for place, value in islice(values, 1):
        items = _items(value, columns) if file_format(path) == ".json" and place.startswith("line") else None
        if items is None:
            yield place, value
        else:
            yield from ((f"item {index}", item) for index, item in enumerate(items, 1))
    yield from values


def _items(document: Any, columns: Collection[str]) -> list[Any] | None:
    """Return the rows of a JSON object that holds columns as lists, or that wraps one list of rows. Else None."""
    if not isinstance(document, dict):
        return None
    lists = {key: value for key, value in with_column_keys(document).items() if isinstance(value, list)}
    if named := [len(lists[key]) for key in columns if key in lists]:
        lists = {key: value for key, value in lists.items() if len(value) == named[0]}
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    wraps = len(lists) == 1 and not any(key in columns for key in with_column_keys(document))
    return next(iter(lists.values())) if wraps else None


def delimited_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of a CSV's header, which names one of `columns`, and then of each row."""
    return read_rows(path, partial(_is_header, columns))


def delimiter_in(path: Path, columns: Collection[str]) -> str:
    """Return the delimiter of a CSV whose header names one of `columns`."""
    return find_table(path, partial(_is_header, columns))[1]


def _is_header(columns: Collection[str], cells: list[str]) -> bool:
    return any(len(cell) < 1000 and column_key(cell) in columns for cell in cells)


def delimited_values(path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row of a CSV as a dict, after the line that it starts on. Rows of totals are left out."""
    rows = delimited_rows(path, columns)
    _, names = next(rows, (0, []))
    header, is_our_output = [column_key(name) for name in names], output_table_kind(names)
    if twice := [key for key in columns if header.count(key) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    maybe_totals: list[tuple[int, dict[str, str]]] = []
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                "Quote the cells that hold the delimiter."
            )
        if len(header) > 1 and _is_summary(cells, _SUBTOTAL):
            warn(f"{path}, line {number}: left out as a row of totals.")
        elif cells != names or len(cells) == 1:
            padded = [*(map(unescape_cell, cells) if is_our_output else cells), *[""] * (len(header) - len(cells))]
            maybe_totals.append((number, {key: cell for key, cell in zip(header, padded, strict=False) if key}))
            if len(header) == 1 or len(maybe_totals) > _MAX_SUMMARY_ROWS or not _is_summary(cells, _SUMMARY):
                yield from maybe_totals
                maybe_totals = []
    for number, _ in maybe_totals:
        warn(f"{path}, line {number}: left out as a row of totals.")


def _is_summary(cells: list[str], labels: re.Pattern[str]) -> bool:
    """Return whether a row is a label such as `Total`, with only numbers beside it."""
    label, *others = (cell for cell in cells if cell.strip())
    is_label = len(label) < 30 and labels.fullmatch(label)
    return bool(is_label) and all(
        is_missing(cell) or looks_numeric(cell.rstrip("% ")) or _COUNT.fullmatch(cell) for cell in others
    )


def hub_records(source: str) -> Iterator[Record]:
    """Stream the records of a hub data set that is named as `owner/name:config:split`."""
    import datasets

    name, config, split = [*source.split(":"), "", ""][:3]
    try:
        stream = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(stream, 1):
            yield Record(source, f"row {number}", with_column_keys(without_nulls(row)))
    except Exception as error:
        raise InputError(
            f"{source} is not a local file, and could not be streamed from the hub: {first_line(error).rstrip('.')}. "
            "Name a data set as owner/name:config:split, or give a file or `builtin` for the texts."
        ) from error
