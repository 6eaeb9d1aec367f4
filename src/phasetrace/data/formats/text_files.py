"""Read a file as text, whatever its compression, encoding and line endings."""

import codecs
import io
import lzma
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, cast

import chardet
import xopen

from phasetrace.errors import InputError, first_line, warn

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE = 256 * 2**20
# Chinese, Japanese and Thai put no spaces between words, so each of these characters counts as a word.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"

# Those that editors and spreadsheets save in. With rare ones among them, short files are often misjudged.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949)),
    *("gb18030", "big5hkscs", "mac-roman"),
)
_BLOCK, _EVIDENCE = 2**13, 2**16
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNDECODED = re.compile("[\udc80-\udcff]")
# xopen picks one of these for gzip, by what is installed.
_GZIP_ERRORS = tuple(getattr(module, "error") for module in map(sys.modules.get, ("zlib", "isal.isal_zlib")) if module)  # noqa: B009


class ReadingMeter:
    """Tracks how much of some files has been read, for a progress line. They must be read in the order given."""

    def __init__(self, files: Sequence[Path]) -> None:
        sizes = [file.stat().st_size for file in files]
        self._starts = dict(zip(files, accumulate(sizes, initial=0), strict=False))
        self._total, self._start = sum(sizes), 0
        self._stream: IO[bytes] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside the block, watch the files that `open_bytes` opens."""
        token = _meter.set(self)
        try:
            yield
        finally:
            _meter.reset(token)

    def opened(self, path: Path, stream: IO[bytes]) -> None:
        """Note that `path` is now being read through `stream`."""
        if path in self._starts:
            self._start, self._stream = self._starts[path], stream

    def share(self) -> float | None:
        """Return the fraction of the bytes that has been read, or None if that is unknown."""
        if not (self._total and self._stream):
            return None
        return 1.0 if self._stream.closed else min(1.0, (self._start + self._stream.tell()) / self._total)


_meter: ContextVar[ReadingMeter | None] = ContextVar("meter", default=None)


class _SmallReads(io.BufferedReader):
    """Limits each read. A decompressor would otherwise read half a megabyte ahead for a file's first line."""

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: 2**14])


def file_format(path: Path) -> str:
    """Return a file's extension in lower case, ignoring that of a compression: `.jsonl` for `a.JSONL.gz`."""
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or decompress inside the block into an `InputError` that names the file."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zstd.ZstdError, *_GZIP_ERRORS) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or first_line(error)}.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, through gzip, bzip2, xz or Zstandard if its content says so."""
    # By its descriptor, so that xopen goes by the content: a browser may unpack a download and leave its name.
    with reading(path), path.open("rb") as named, _SmallReads(io.FileIO(named.fileno(), closefd=False)) as raw:
        if meter := _meter.get():
            meter.opened(path, raw)
        yield decompressed(raw)


def decompressed(raw: io.BufferedReader) -> IO[bytes]:
    """Return a stream that decompresses `raw`, or `raw` itself if its content is not compressed."""
    return cast(IO[bytes], xopen.xopen(raw, "rb", threads=0))


def is_compressed(path: Path) -> bool:
    """Return whether a file's content is compressed, whatever its name says."""
    with open_bytes(path) as stream:
        return not isinstance(stream, _SmallReads)


def start_of(path: Path, size: int = _EVIDENCE) -> bytes:
    """Return a file's first bytes after decompression. This does not count as progress for a `ReadingMeter`."""
    with ReadingMeter([]).running(), open_bytes(path) as stream:
        return stream.read(size)


def encoding_of(content: bytes) -> str | None:
    """Return the encoding that chardet finds for some bytes, or None if they are not text."""
    return chardet.detect(content, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


def has_plain_lines(path: Path) -> bool:
    """Return whether lines can be read from any byte offset: the file is uncompressed, and starts as UTF-8."""
    start = start_of(path)
    return not is_compressed(path) and (_is_ascii(start) or encoding_of(start) in ("utf-8", "utf-8-sig"))


def read_text(path: Path) -> Iterator[str]:
    """Yield a file's text in pieces, with LF for every line ending. `checked_text` finds any undecodable bytes."""
    endings = io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(path) as stream:
        # ASCII reads the same in every encoding, so it cannot tell chardet which one a file is in.
        while (block := stream.read(_BLOCK)) and _is_ascii(block):
            yield endings.decode(block.decode())
        block += stream.read(_EVIDENCE)
        decoder = codecs.getincrementaldecoder(_choose_encoding(path, block))("surrogateescape")
        while block:
            yield endings.decode(decoder.decode(block))
            block = stream.read(_EVIDENCE)
        yield endings.decode(decoder.decode(b"", final=True), final=True)


def read_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines, with their line feeds. Only CR and LF end a line; U+2028 and U+0085 are text."""
    number, unfinished, size = 1, list[str](), 0
    for piece in read_text(path):
        *ended, rest = piece.split("\n")
        if (size := size + len(ended[0] if ended else rest)) > MAX_LINE:
            raise InputError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters.")
        if ended:
            ended[0], unfinished, size = "".join([*unfinished, ended[0]]), [], len(rest)
        unfinished.append(rest)
        for line in ended:
            yield (line if line.isascii() and "\x00" not in line else checked_text(path, f"line {number}", line)) + "\n"
            number += 1
    if size:
        yield checked_text(path, f"line {number}", "".join(unfinished))


def checked_text(path: Path, place: str, text: str) -> str:
    """Refuse text with a NUL or undecodable bytes, and return it without a byte-order mark at its start.

    Joining two files leaves such a mark at the start of a line.
    """
    if "\x00" in text:
        raise InputError(f"{path}, {place}: holds a NUL byte, so this is not a text file.")
    if not text.isascii() and _UNDECODED.search(text):
        raise InputError(f"{path}, {place}: is not in the encoding of the rest. Save the whole file as UTF-8.")
    return text.removeprefix("\ufeff")


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which a careless cut leaves in JSON and tokenizers reject, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _is_ascii(block: bytes) -> bool:
    return block.isascii() and b"\x00" not in block


def _choose_encoding(path: Path, evidence: bytes) -> str:
    """Return the encoding of a file from some of its bytes, with a warning if it is a code page, which is a guess."""
    if b"\x00" not in evidence:
        # A few words of Russian would count for nothing among pages of ASCII.
        evidence = b"".join(line for line in evidence.splitlines(keepends=True) if not line.isascii())
    if (encoding := encoding_of(evidence)) is None:
        raise InputError(f"{path} is not a text file. Use text, JSONL, JSON, CSV, TSV, Parquet or Arrow.")
    if encoding.startswith("utf"):
        return encoding
    as_utf8 = evidence.decode(errors="surrogateescape")
    # chardet rules UTF-8 out for one stray byte, and any other encoding would garble all the rest.
    if len(re.findall("[^\x00-\x7f]", as_utf8)) > 3 * len(_UNDECODED.findall(as_utf8)):
        raise InputError(f"{path} mixes UTF-8 with other bytes. Save the whole file as UTF-8.")
    example = re.search(r"\S{0,20}[^\x00-\x7f]\S{0,20}", evidence.decode(encoding, "replace"))
    if example:
        warn(f"{path} is read as {encoding}, giving words like {example[0]!r}. If that is wrong, save it as UTF-8.")
    return encoding
