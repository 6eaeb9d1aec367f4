"""Reading a part of one file: the lines that start in a block of bytes, or one row group."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, cast

from phasetrace.data.formats import text_files
from phasetrace.data.formats.detection import ARROW_MAGIC, PARQUET_MAGIC
from phasetrace.data.formats.text_files import decompressed, reading
from phasetrace.data.records import parquet_batches, reading_columns

_LINE = re.compile(rb"(?<=[\r\n])[^\r\n]+")
_CHUNK, _MOST_COUNTED = 2**10, 2**30
_LINE_END = re.compile(rb"[\r\n]")


def lines_starting_in(raw: IO[bytes], start: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Each whole line that starts in the block, with the number of its first byte, counted from 1.

    A line belongs to one block only, however long it is. Taking the line that a byte falls in would favour long ones.
    """
    raw.seek(max(0, start - 1))
    block = raw.read(size + 1) if start else b"\n" + raw.read(size)
    for line in _LINE.finditer(block):
        yield start + line.start(), line[0] + (_rest_of_line(raw) if line.end() == len(block) else b"")


def _rest_of_line(raw: IO[bytes]) -> bytes:
    rest = bytearray()
    # A character has up to four bytes.
    while len(rest) <= 4 * text_files.MAX_LINE and (more := raw.read(max(512, len(rest)))):
        if end := _LINE_END.search(more):
            return bytes(rest + more[: end.start()])
        rest += more
    return bytes(rest)


def content_of_start(path: Path, size: int) -> tuple[int, int]:
    """How many bytes and lines the first `size` bytes on disk hold, once they are decompressed."""
    total = feeds = returns = 0
    for chunk in _chunks_of_start(path, size):
        total, feeds, returns = total + len(chunk), feeds + chunk.count(b"\n"), returns + chunk.count(b"\r")
        if total >= _MOST_COUNTED:
            break
    return total, max(feeds, returns)


def _chunks_of_start(path: Path, size: int) -> Iterator[bytes]:
    """Decompressors differ in how far they read ahead and in what they give of a stream that is cut short.

    So that a sample is the same on every machine, the stream is cut for them, and only its whole chunks count.
    """
    with reading(path), path.open("rb") as raw, suppress(EOFError, OSError):
        stream, chunk = cast(io.BufferedIOBase, decompressed(io.BufferedReader(_Start(raw, size)))), b""
        while more := stream.read1(_CHUNK - len(chunk)):
            if len(chunk := chunk + more) == _CHUNK:
                yield chunk
                chunk = b""
        yield chunk


class _Start(io.RawIOBase):
    def __init__(self, raw: IO[bytes], size: int) -> None:
        self._raw, self._left = raw, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._raw.read(min(len(buffer), self._left))
        buffer[: len(chunk)] = chunk
        self._left -= len(chunk)
        return len(chunk)


@dataclass(frozen=True)
class RowGroup:
    """A Parquet row group or an Arrow batch. `size` is in bytes once decompressed.

    A row's place is `label` and then its number, which counts on from `rows_before`. `is_streamed` says that its first
    rows can be read without the rest.
    """

    rows: int
    size: int
    batches: Callable[[], Iterator[Any]]
    label: str
    rows_before: int = 0
    is_streamed: bool = False


def row_groups(path: Path) -> list[RowGroup]:
    """Those of a Parquet or Arrow file that is not wrapped in another compression."""
    import pyarrow
    import pyarrow.parquet

    with reading(path), reading_columns(path), path.open("rb") as raw:
        magic = raw.read(6)
        if magic.startswith(PARQUET_MAGIC):
            metadata = pyarrow.parquet.read_metadata(raw)
            groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
            before = list(accumulate((group.num_rows for group in groups), initial=0))
            read = partial(_parquet_group, path, metadata)
            return [
                RowGroup(group.num_rows, group.total_byte_size, partial(read, at), "row", before[at], is_streamed=True)
                for at, group in enumerate(groups)
            ]
        # A mapped batch is not read until its values are. A compressed one is, so the first stands for all.
        with pyarrow.memory_map(str(path)) as mapped:
            if magic == ARROW_MAGIC:
                reader = pyarrow.ipc.open_file(mapped)
                count = reader.num_record_batches
                first = reader.get_batch(0) if count else None
                return [
                    RowGroup(first.num_rows, first.nbytes, partial(_arrow_batch, path, at), f"batch {at + 1}, row")
                    for at in range(count)
                    if first is not None
                ]
            batches = list(pyarrow.ipc.open_stream(mapped))
    before = list(accumulate((batch.num_rows for batch in batches), initial=0))
    return [
        RowGroup(batch.num_rows, batch.get_total_buffer_size(), [batch].__iter__, "row", before[at])
        for at, batch in enumerate(batches)
    ]


def _parquet_group(path: Path, metadata: Any, at: int) -> Iterator[Any]:
    with reading(path), reading_columns(path), path.open("rb") as raw:
        yield from parquet_batches(raw, at, metadata)


def _arrow_batch(path: Path, at: int) -> Iterator[Any]:
    import pyarrow

    with reading(path), reading_columns(path), pyarrow.memory_map(str(path)) as mapped:
        yield pyarrow.ipc.open_file(mapped).get_batch(at)
