"""Read a range of a text file's bytes: the lines that start in a block, or the size of its start when decompressed."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from phasetrace.data.formats import text_files
from phasetrace.data.formats.text_files import decompressed, reading

_LINE = re.compile(rb"(?<=[\r\n])[^\r\n]+")
_CHUNK, _MAX_COUNTED = 2**10, 2**30
_LINE_END = re.compile(rb"[\r\n]")


def lines_starting_in(raw: IO[bytes], start: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield each whole line that starts in a block of bytes, after the number of its first byte, counted from 1.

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
    """Return how many bytes and lines the first `size` bytes on disk hold after decompression."""
    total = feeds = returns = 0
    for chunk in _chunks_of_start(path, size):
        total, feeds, returns = total + len(chunk), feeds + chunk.count(b"\n"), returns + chunk.count(b"\r")
        if total >= _MAX_COUNTED:
            break
    return total, max(feeds, returns)


def _chunks_of_start(path: Path, size: int) -> Iterator[bytes]:
    """Yield the decompressed content of the first `size` bytes on disk, in chunks of equal size.

    Decompressors differ in how far they read ahead, and in what they give of a stream that is cut short. Only whole
    chunks count, so that a sample is the same on every machine.
    """
    with reading(path), path.open("rb") as raw, suppress(EOFError, OSError):
        stream, chunk = cast(io.BufferedIOBase, decompressed(io.BufferedReader(_FirstBytes(raw, size)))), b""
        while more := stream.read1(_CHUNK - len(chunk)):
            if len(chunk := chunk + more) == _CHUNK:
                yield chunk
                chunk = b""
        yield chunk


class _FirstBytes(io.RawIOBase):
    """A stream that ends after the first `size` bytes of another."""

    def __init__(self, raw: IO[bytes], size: int) -> None:
        self._raw, self._left = raw, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._raw.read(min(len(buffer), self._left))
        buffer[: len(chunk)] = chunk
        self._left -= len(chunk)
        return len(chunk)
