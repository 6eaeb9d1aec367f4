"""Refuse files that are too large to hold in memory, before reading them in."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from phasetrace.data.formats.file_kinds import COLUMNAR, DELIMITED, JSON
from phasetrace.data.formats.json_values import is_json_lines
from phasetrace.data.formats.parquet_arrow import read_batches
from phasetrace.data.formats.text_files import ReadingMeter, is_compressed, open_bytes, read_lines
from phasetrace.data.records import DataFile, delimited_rows, file_values
from phasetrace.errors import InputError

MAX_BYTES = 2_000_000_000


def check_size(files: Sequence[DataFile], columns: Collection[str], max_rows: int, advice: str) -> None:
    """Raise `InputError`, ending with `advice`, if the files hold over `MAX_BYTES` or `max_rows`.

    Counting takes a small part of the time, and none of the memory, that reading up to a limit would.
    """
    source, size, rows = files[0].source, 0, 0
    if sum(file.path.stat().st_size for file in files) < max_rows and not any(map(_is_packed, files)):
        return
    with ReadingMeter([]).running():
        for more_bytes, more_rows in (part for file in files for part in _upper_bounds(file)):
            size, rows = size + more_bytes, rows + more_rows
            if size > MAX_BYTES:
                raise InputError(f"{source} holds over {MAX_BYTES:,} bytes of data, the most that is held. {advice}")
            if rows > max_rows >= rows - more_rows and _has_more_rows(files, columns, max_rows):
                raise InputError(f"{source} has more rows than the limit of {max_rows:,}. {advice}")


def _is_packed(file: DataFile) -> bool:
    return file.kind == COLUMNAR or is_compressed(file.path)


def _upper_bounds(file: DataFile) -> Iterator[tuple[int, int]]:
    """Yield for each part of a file its bytes after decompression, and the most rows that it can have."""
    if file.kind == COLUMNAR:
        yield from ((batch.nbytes, batch.num_rows) for batch in read_batches(file.path))
        return
    ends = [b","] if file.kind == JSON and not is_json_lines(file.path) else [b"\n", b"\r"]
    with open_bytes(file.path) as stream:
        while block := stream.read(2**20):
            yield len(block), max(block.count(end) if end in block else 0 for end in ends)
    yield 0, 1


def _has_more_rows(files: Sequence[DataFile], columns: Collection[str], max_rows: int) -> bool:
    return any(True for _ in islice((row for file in files for row in _bare_rows(file, columns)), max_rows, None))


def _bare_rows(file: DataFile, columns: Collection[str]) -> Iterator[object]:
    """Yield some object for each row, as cheaply as the format allows."""
    if file.kind == COLUMNAR:
        return (row for batch in read_batches(file.path) for row in range(batch.num_rows))
    if file.kind == DELIMITED:
        return islice(delimited_rows(file.path, columns), 1, None)
    if file.kind == JSON and is_json_lines(file.path):
        return (line for line in read_lines(file.path) if not line.isspace())
    return file_values(file, columns)
