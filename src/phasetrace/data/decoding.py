"""Bytes on disk to lines of text, whatever compression, encoding and line endings they came with."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from pathlib import Path
from typing import IO, cast

from phasetrace.errors import InputError, first_line, warn

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE = 256 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


class ReadingMeter:
    """How far the reading of some files, one after another, has come."""

    def __init__(self, files: Sequence[Path]) -> None:
        sizes = [file.stat().st_size for file in files]
        self._starts = dict(zip(files, accumulate(sizes, initial=0), strict=False))
        self._total, self._start = sum(sizes), 0
        self._stream: IO[bytes] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _meter.set(self)
        try:
            yield
        finally:
            _meter.reset(token)

    def opened(self, path: Path, stream: IO[bytes]) -> None:
        if path in self._starts:
            self._start, self._stream = self._starts[path], stream

    def share(self) -> float | None:
        """None where the size of the whole is unknown."""
        if not (self._total and self._stream):
            return None
        return 1.0 if self._stream.closed else min(1.0, (self._start + self._stream.tell()) / self._total)


_meter: ContextVar[ReadingMeter | None] = ContextVar("meter", default=None)


def file_format(path: Path) -> str:
    """The extension, in lower case and without that of a compression."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, through gzip or Zstandard if its content says so. A failure becomes an error that names it."""
    try:
        with path.open("rb") as raw:
            if meter := _meter.get():
                meter.opened(path, raw)
            if raw.peek(2).startswith(b"\x1f\x8b"):
                yield cast(IO[bytes], gzip.GzipFile(fileobj=raw))
            else:
                yield cast(IO[bytes], zstd.ZstdFile(raw)) if raw.peek(4).startswith(b"\x28\xb5\x2f\xfd") else raw
    except (OSError, EOFError, zlib.error, zstd.ZstdError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or first_line(error)}.") from None


def read_lines(path: Path) -> Iterator[str]:
    """Lines with their `\\n`. Only CR and LF end one: U+2028 and U+0085 are text."""
    with open_bytes(path) as stream:
        encoding = _encoding(stream.read(4096))
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape" if encoding == "utf-8" else "strict")
        seen_utf8 = seen_legacy = False
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), start=1):
            if len(line) > MAX_LINE:
                raise InputError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters.")
            if "\x00" in line:
                raise InputError(f"{path}, line {number}: holds a NUL byte, so this is not a text file.")
            line = line.removeprefix("\ufeff")
            if not line.isascii():
                legacy = bool(_UNDECODED.search(line))
                seen_utf8 = seen_utf8 or not _UNDECODED.sub("", line).isascii()
                if seen_utf8 and (legacy or seen_legacy):
                    raise InputError(f"{path}, line {number}: mixes UTF-8 with other bytes. Save it as UTF-8.")
                if legacy:
                    if not seen_legacy:
                        warn(f"{path} is not UTF-8 (line {number}), so it is read as Windows-1252.")
                    seen_legacy = True
                    line = line.encode("utf-8", "surrogateescape").decode("cp1252")
            yield line


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
