"""Read Parquet and Arrow files, whole or one row group at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from phasetrace.data.formats.file_kinds import ARROW_MAGIC, PARQUET_MAGIC
from phasetrace.data.formats.text_files import open_bytes, reading
from phasetrace.errors import InputError, first_line

_BATCH_BYTES = 2**22


def read_batches(path: Path) -> Iterator[Any]:
    """Yield the record batches of a Parquet file, an Arrow file or an Arrow stream."""
    import pyarrow

    with open_bytes(path) as stream, _reading_arrow(path):
        magic = stream.read(6)
        stream.seek(0)
        if magic.startswith(PARQUET_MAGIC):
            yield from _parquet_batches(stream)
        elif magic == ARROW_MAGIC:
            reader = pyarrow.ipc.open_file(stream)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(stream)


def _parquet_batches(stream: IO[bytes], row_group: int | None = None, metadata: Any = None) -> Iterator[Any]:
    """Yield the batches of one row group, or of all. Giving `metadata` saves reading the file's footer again."""
    import pyarrow.parquet

    # Buffering ahead would keep all that has been read.
    file = pyarrow.parquet.ParquetFile(stream, metadata=metadata, pre_buffer=False, buffer_size=2**20)
    chosen = range(file.num_row_groups) if row_group is None else [row_group]
    groups = map(file.metadata.row_group, chosen)
    widest = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=1)
    yield from file.iter_batches(_batch_rows(widest), row_groups=chosen, use_threads=False)


@contextmanager
def _reading_arrow(path: Path) -> Iterator[None]:
    """Turn an error of pyarrow's inside the block into an `InputError` that names the file."""
    import pyarrow

    try:
        yield
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet or Arrow file: {first_line(error)}") from None


def _batch_rows(row_bytes: int) -> int:
    return max(1, min(1024, _BATCH_BYTES // max(1, row_bytes)))


def rows_of(batch: Any) -> Iterator[Any]:
    """Yield the rows of a record batch as dicts, converting a few megabytes at a time."""
    size = _batch_rows(batch.nbytes // max(1, batch.num_rows))
    rows = (row for start in range(0, batch.num_rows, size) for row in batch.slice(start, size).to_pylist())
    return map(without_nulls, rows) if "struct" in str(batch.schema.types) else rows


def without_nulls(row: Any, *, is_field: bool = False) -> Any:
    """Remove null fields from the objects within a row. Arrow gives each object every field that any other has."""
    if isinstance(row, list) and row and isinstance(row[0], dict | list):
        return [without_nulls(value, is_field=True) for value in row]
    if not isinstance(row, dict):
        return row
    return {key: without_nulls(value, is_field=True) for key, value in row.items() if value is not None or not is_field}


@dataclass(frozen=True)
class RowGroup:
    """A Parquet row group or an Arrow batch, of `size` bytes after decompression. `batches` reads it.

    In messages, a row is named by `label` and its number, counted on from `rows_before`. `is_streamed` is whether its
    first rows can be read without the rest.
    """

    rows: int
    size: int
    batches: Callable[[], Iterator[Any]]
    label: str
    rows_before: int = 0
    is_streamed: bool = False


def row_groups(path: Path) -> list[RowGroup]:
    """Return the row groups of a Parquet file or the batches of an Arrow file, which has no outer compression."""
    import pyarrow.parquet

    with reading(path), _reading_arrow(path), path.open("rb") as raw:
        magic = raw.read(6)
        if magic.startswith(PARQUET_MAGIC):
            metadata = pyarrow.parquet.read_metadata(raw)
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            before = list(accumulate((group.num_rows for group in groups), initial=0))
            read = partial(_parquet_group, path, metadata)
            return [
                RowGroup(group.num_rows, group.total_byte_size, partial(read, index), "row", before[index], True)
                for index, group in enumerate(groups)
            ]
        # A mapped batch is not read until its values are. A compressed one is, so the first stands for all.
        with pyarrow.memory_map(str(path)) as mapped:
            if magic == ARROW_MAGIC:
                reader = pyarrow.ipc.open_file(mapped)
                first: Any = reader.get_batch(0) if reader.num_record_batches else None
                read = partial(_arrow_batch, path)
                return [
                    RowGroup(first.num_rows, first.nbytes, partial(read, index), f"batch {index + 1}, row")
                    for index in range(reader.num_record_batches)
                ]
            batches = list(pyarrow.ipc.open_stream(mapped))
    before = list(accumulate((batch.num_rows for batch in batches), initial=0))
    return [
        RowGroup(batch.num_rows, batch.get_total_buffer_size(), [batch].__iter__, "row", before[index])
        for index, batch in enumerate(batches)
    ]


def _parquet_group(path: Path, metadata: Any, index: int) -> Iterator[Any]:
    with reading(path), _reading_arrow(path), path.open("rb") as raw:
        yield from _parquet_batches(raw, index, metadata)


def _arrow_batch(path: Path, index: int) -> Iterator[Any]:
    import pyarrow

    with reading(path), _reading_arrow(path), pyarrow.memory_map(str(path)) as mapped:
        yield pyarrow.ipc.open_file(mapped).get_batch(index)
