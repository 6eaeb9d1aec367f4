"""Any supported file, folder or hub data set, as a stream of records that know where they came from."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

from phasetrace.data.folders import data_files
from phasetrace.data.formats.delimited import find_table, read_rows
from phasetrace.data.formats.detection import (
    ARROW_MAGIC,
    BY_EXTENSION,
    DELIMITED,
    JSON,
    PARQUET_MAGIC,
    TEXT,
    kind_of,
    own_columns,
)
from phasetrace.data.formats.json_values import is_json_lines, json_value, read_json_values
from phasetrace.data.formats.numbers import is_missing, looks_numeric
from phasetrace.data.formats.text_files import file_format, open_bytes, read_lines
from phasetrace.data.split_names import Use
from phasetrace.errors import InputError, first_line, warn
from phasetrace.spreadsheets import unescaped

ABSENT = object()

_BYTES_AT_ONCE = 2**22
_MOST_SUMMARIES = 8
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
    """A file of a source. `prefix` is what its records' places begin with: its name within a folder."""

    path: Path
    source: str
    prefix: str = ""

    @cached_property
    def kind(self) -> str:
        if (kind := kind_of(self.path)) is None:
            raise InputError(f"{self.path} is not text or a table. Use text, JSONL, JSON, CSV, TSV, Parquet or Arrow.")
        return kind

    def record(self, place: str, value: Any) -> "Record":
        return Record(self.source, self.prefix + place, keyed(value), self)


@dataclass(frozen=True)
class Record:
    """`value` is a dict with keys as `column_key` spells them, or a bare value such as a line of text."""

    source: str
    place: str
    value: Any
    file: DataFile | None = None

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place}"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Text`, ` text ` and `TEXT:` are one column, as are `Global Step` and `global_step`."""
    return re.sub(r"[\s-]+", "_", name.strip().rstrip(":*").strip().casefold())


def cell_at(row: Any, name: str) -> Any:
    """A column, or by a dotted name such as `meta.turns.0.text` a field within one. `ABSENT` if there is none."""
    if isinstance(row, dict) and name in row:
        return row[name]
    for part in name.split("."):
        if isinstance(row, list) and part.isdecimal() and int(part) < len(row):
            row = row[int(part)]
        elif isinstance(row, dict) and part in (fields := keyed(row)):
            row = fields[part]
        else:
            return ABSENT
    return row


def without_nulls(row: Any, *, is_field: bool = False) -> Any:
    """Arrow gives each object within a column every field that any has, so a null there is a field that it lacks."""
    if isinstance(row, list) and row and isinstance(row[0], dict | list):
        return [without_nulls(one, is_field=True) for one in row]
    if not isinstance(row, dict):
        return row
    return {name: without_nulls(one, is_field=True) for name, one in row.items() if one is not None or not is_field}


def is_hub_dataset(source: str) -> bool:
    path = Path(source)
    local = path.exists() or path.parent.is_dir() or file_format(path) in BY_EXTENSION
    return not local and bool(_HUB_NAME.fullmatch(source))


def records_in(files: Sequence[DataFile], columns: Collection[str]) -> Iterator[Record]:
    """`columns` are the keys that the caller looks for; they tell a header from a title above it."""
    return (file.record(place, value) for file in files for place, value in file_values(file, columns))


def files_of(source: str, use: Use, *, needs_columns: bool = False) -> list[DataFile]:
    path = Path(source).expanduser()
    if path.is_dir():
        found = data_files(path, use, needs_columns=needs_columns)
        return [DataFile(file, source, f"{file.relative_to(path).as_posix()}, ") for file in found]
    if not path.exists():
        raise InputError(f"There is no file or folder {source}.")
    return [DataFile(path, str(path))]


def file_values(file: DataFile, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row as the file has it, with its place."""
    if file.kind == TEXT:
        return ((f"line {at}", line.rstrip()) for at, line in enumerate(read_lines(file.path), 1) if line.strip())
    if file.kind == JSON:
        return _json_values(file.path, columns)
    if file.kind == DELIMITED:
        return ((f"line {at}", row) for at, row in delimited_values(file.path, columns))
    rows = (row for batch in read_batches(file.path) for row in _rows_of(batch))
    return ((f"row {at}", row) for at, row in enumerate(rows, 1))


def has_a_record_a_line(file: DataFile, columns: Collection[str]) -> bool:
    """True of text and of JSON Lines, under either extension."""
    if file.kind != JSON or not is_json_lines(file.path):
        return file.kind == TEXT
    return next(_json_values(file.path, columns), ("line", None))[0].startswith("line")


def line_record(file: DataFile, place: str, line: str) -> Record:
    """Of a file that has a record a line."""
    return file.record(place, json_value(file.path, place, line) if file.kind == JSON else line.rstrip())


def keyed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    # Of `Text` and `text`, the exact spelling wins.
    return {(name := column_key(str(key))): value.get(name, cell) for key, cell in value.items()}


def _json_values(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    may_wrap = file_format(path) == ".json"
    for place, value in read_json_values(path):
        items = _items(value, columns) if may_wrap and place.startswith("line") else None
        may_wrap = False
        if items is None:
            yield place, value
        else:
            yield from ((f"item {index}", item) for index, item in enumerate(items, 1))


def _items(document: Any, columns: Collection[str]) -> list[Any] | None:
    """The records of an object of columns, or of an object that wraps one list."""
    if not isinstance(document, dict):
        return None
    lists = {key: value for key, value in keyed(document).items() if isinstance(value, list)}
    if named := [len(lists[key]) for key in columns if key in lists]:
        lists = {key: value for key, value in lists.items() if len(value) == named[0]}
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    wraps = len(lists) == 1 and not any(key in columns for key in keyed(document))
    return next(iter(lists.values())) if wraps else None


def delimited_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """The cells of a CSV's header, and then those of each row."""
    return read_rows(path, lambda cells: _names_any(cells, columns))


def delimiter_in(path: Path, columns: Collection[str]) -> str:
    return find_table(path, lambda cells: _names_any(cells, columns))[1]


def _names_any(cells: list[str], columns: Collection[str]) -> bool:
    return any(len(cell) < 1000 and column_key(cell) in columns for cell in cells)


def delimited_values(path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of a CSV, with the line that it starts on. Rows of totals are left out."""
    rows = delimited_rows(path, columns)
    _, names = next(rows, (0, []))
    header, is_own = [column_key(name) for name in names], own_columns(names)
    if twice := [key for key in columns if header.count(key) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    held: list[tuple[int, dict[str, str]]] = []
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                "Quote the cells that hold the delimiter."
            )
        if len(header) > 1 and _is_summary(cells, _SUBTOTAL):
            warn(f"{path}, line {number}: left out as a row of totals.")
        elif cells != names or len(cells) == 1:
            padded = [*(map(unescaped, cells) if is_own else cells), *[""] * (len(header) - len(cells))]
            held.append((number, {key: cell for key, cell in zip(header, padded, strict=False) if key}))
            if len(header) == 1 or len(held) > _MOST_SUMMARIES or not _is_summary(cells, _SUMMARY):
                yield from held
                held = []
    for number, _ in held:
        warn(f"{path}, line {number}: left out as a row of totals.")


def _is_summary(cells: list[str], labels: re.Pattern[str]) -> bool:
    """A word such as `Total`, with nothing but numbers beside it."""
    label, *others = (cell for cell in cells if cell.strip())
    is_label = len(label) < 30 and labels.fullmatch(label)
    return bool(is_label) and all(
        is_missing(cell) or looks_numeric(cell.rstrip("% ")) or _COUNT.fullmatch(cell) for cell in others
    )


def _rows_at_once(row_bytes: int) -> int:
    return max(1, min(1024, _BYTES_AT_ONCE // max(1, row_bytes)))


def _rows_of(batch: Any) -> Iterator[Any]:
    size = _rows_at_once(batch.nbytes // max(1, batch.num_rows))
    rows = (row for start in range(0, batch.num_rows, size) for row in batch.slice(start, size).to_pylist())
    return map(without_nulls, rows) if "struct" in str(batch.schema.types) else rows


def read_batches(path: Path) -> Iterator[Any]:
    """The record batches of a Parquet file, an Arrow file or an Arrow stream."""
    import pyarrow

    with open_bytes(path) as stream, reading_columns(path):
        magic = stream.read(6)
        stream.seek(0)
        if magic.startswith(PARQUET_MAGIC):
            yield from parquet_batches(stream)
        elif magic == ARROW_MAGIC:
            reader = pyarrow.ipc.open_file(stream)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(stream)


def parquet_batches(stream: IO[bytes], row_group: int | None = None, metadata: Any = None) -> Iterator[Any]:
    """Of one row group, or of all. `metadata` saves reading the file's footer again."""
    import pyarrow.parquet

    # Buffering ahead would keep all that has been read.
    file = pyarrow.parquet.ParquetFile(stream, metadata=metadata, pre_buffer=False, buffer_size=2**20)
    chosen = range(file.num_row_groups) if row_group is None else [row_group]
    groups = map(file.metadata.row_group, chosen)
    widest = max((one.total_byte_size // max(1, one.num_rows) for one in groups), default=1)
    yield from file.iter_batches(_rows_at_once(widest), row_groups=chosen, use_threads=False)


@contextmanager
def reading_columns(path: Path) -> Iterator[None]:
    """A failure of Arrow's becomes an error that names the file."""
    import pyarrow

    try:
        yield
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet or Arrow file: {first_line(error)}") from None


def hub_records(source: str) -> Iterator[Record]:
    import datasets

    name, config, split = [*source.split(":"), "", ""][:3]
    try:
        stream = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        for at, row in enumerate(stream, 1):
            yield Record(source, f"row {at}", keyed(without_nulls(row)))
    except Exception as error:
        raise InputError(
            f"{source} is not a local file, and could not be streamed from the hub: {first_line(error).rstrip('.')}. "
            "Name a data set as owner/name:config:split, or give a file or `builtin` for the texts."
        ) from error
