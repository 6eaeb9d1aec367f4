"""Refusing a source that is too large to hold, before any of it is held."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from phasetrace.data.formats.detection import COLUMNAR, DELIMITED, JSON
from phasetrace.data.formats.json_values import is_json_lines
from phasetrace.data.formats.text_files import ReadingMeter, is_compressed, open_bytes, read_lines
from phasetrace.data.records import DataFile, delimited_rows, file_values, read_batches
from phasetrace.errors import InputError

MAX_BYTES = 2_000_000_000


def check_size(files: Sequence[DataFile], columns: Collection[str], most_rows: int, mend: str) -> None:
    """Counting takes a small part of the time and none of the memory that reading up to a limit would."""
    source, size, rows = files[0].source, 0, 0
    if sum(file.path.stat().st_size for file in files) < most_rows and not any(map(_is_packed, files)):
        return
    with ReadingMeter([]).running():
        for more_bytes, more_rows in (part for file in files for part in _upper_bounds(file)):
            size, rows = size + more_bytes, rows + more_rows
            if size > MAX_BYTES:
                raise InputError(f"{source} holds over {MAX_BYTES:,} bytes of data, the most that is held. {mend}")
            if rows > most_rows >= rows - more_rows and _has_more_rows(files, columns, most_rows):
                raise InputError(f"{source} has more rows than the limit of {most_rows:,}. {mend}")


def _is_packed(file: DataFile) -> bool:
    return file.kind == COLUMNAR or is_compressed(file.path)


def _upper_bounds(file: DataFile) -> Iterator[tuple[int, int]]:
    """For each part of the file, its bytes once decompressed, and the most rows that it can have."""
    if file.kind == COLUMNAR:
        yield from ((batch.nbytes, batch.num_rows) for batch in read_batches(file.path))
        return
    ends = [b","] if file.kind == JSON and not is_json_lines(file.path) else [b"\n", b"\r"]
    with open_bytes(file.path) as stream:
        while block := stream.read(2**20):
            yield len(block), max(block.count(end) if end in block else 0 for end in ends)
    yield 0, 1


def _has_more_rows(files: Sequence[DataFile], columns: Collection[str], most: int) -> bool:
    return any(True for _ in islice((row for file in files for row in _bare_rows(file, columns)), most, None))


def _bare_rows(file: DataFile, columns: Collection[str]) -> Iterator[object]:
    """Something for each row, as cheaply as its format allows."""
    if file.kind == COLUMNAR:
        return (row for batch in read_batches(file.path) for row in range(batch.num_rows))
    if file.kind == DELIMITED:
        return islice(delimited_rows(file.path, columns), 1, None)
    if file.kind == JSON and is_json_lines(file.path):
        return (line for line in read_lines(file.path) if not line.isspace())
    return file_values(file, columns)
