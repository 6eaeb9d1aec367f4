"""Read JSON and JSON Lines under either extension, streaming the lines or the items of an outermost list."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from phasetrace.data.formats import text_files
from phasetrace.data.formats.text_files import checked_text, read_lines, read_text
from phasetrace.errors import InputError

MAX_DEPTH = 200
# Commas, colons and opening brackets. Parsed, each takes about 60 bytes, however little of the file it took.
MAX_MARKS = 16_000_000

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
_COMMA = re.compile(r"\s*,\s*(?=\S)")
_AHEAD = 2**16
_CONTAINERS = frozenset((dict, list))


def read_json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each outermost value, or each of its items if it is a list, after its place: `line 3` or `item 3`."""
    if not is_json_lines(path):
        yield from _JsonStream(path).values()
        return
    for number, line in enumerate(read_lines(path), 1):
        if not line.isspace():
            if type(value := json_value(path, place := f"line {number}", line)) is list:
                yield from ((place, item) for item in value)
            else:
                yield place, value


def is_json_lines(path: Path) -> bool:
    """Return whether a file's first line is a whole JSON value that is not a list."""
    if next((start for piece in read_text(path) if (start := piece.lstrip())), "").startswith("["):
        return False
    line = next((line for line in read_lines(path) if not line.isspace()), "null")
    _check_size(path, "line 1", line)
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def json_value(path: Path, place: str, line: str) -> Any:
    """Parse one line of JSON Lines. `path` and `place` are for messages."""
    if len(line) > MAX_MARKS:
        _check_size(path, place, line)
    try:
        # It is three times as fast as the standard parser, and stops at the same depth as `MAX_DEPTH`.
        return from_json(line, cache_strings="keys")
    except ValueError:
        # It refuses the raw tabs and the halves of surrogate pairs that models' texts do hold.
        return _lenient_value(path, place, line)


def _lenient_value(path: Path, place: str, line: str) -> Any:
    try:
        value = _DECODER.decode(line.strip())
    except (ValueError, RecursionError) as error:
        raise _invalid(path, place, error) from None
    if len(line) > 2 * MAX_DEPTH and is_too_deep(value):
        raise _invalid(path, place, RecursionError())
    return value


class _JsonStream:
    """Parses a JSON document one outermost value or list item at a time, holding only that one's text."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_text(path)
        self._text, self._offset, self._lines_before, self._has_ended = "", 0, 0, False

    def values(self) -> Iterator[tuple[str, Any]]:
        items = 0
        while mark := self._peek():
            if mark != "[":
                yield self._line(self._offset), self._value()
                continue
            self._offset += 1
            mark = "]" if self._peek() == "]" else ","
            self._offset += 1 if mark == "]" else 0
            while mark == ",":
                items += 1
                yield f"item {items}", self._value()
                if comma := _COMMA.match(self._text, self._offset):
                    self._offset = comma.end()
                    continue
                if (mark := self._peek()) not in (",", "]"):
                    raise _invalid(self._path, self._line(self._offset), ValueError("Expecting ',' or ']'"))
                self._offset += 1
                self._peek()

    def _peek(self) -> str:
        """Skip white space and return the next character, or an empty string at the end of the file."""
        while True:
            self._offset = _SPACE.match(self._text, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._text) or self._has_ended:
                return self._text[self._offset : self._offset + 1]
            self._read_more()

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._offset)
                # A number at the end of what has been read may go on.
                if self._has_ended or end < len(self._text) - 4:
                    break
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 12 or error.msg.startswith("Unterminated")
                if self._has_ended or not is_cut:
                    raise _invalid(self._path, self._line(error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self._path, self._line(self._offset), error) from None
            self._read_more()
        if end - self._offset > 2 * MAX_DEPTH and is_too_deep(value):
            raise _invalid(self._path, self._line(self._offset), RecursionError())
        self._offset = end
        return value

    def _read_more(self) -> None:
        """Hold up to four times as much text, so that a long value is not parsed many times."""
        place, held = self._line(self._offset), self._text[self._offset :]
        self._lines_before += self._text.count("\n", 0, self._offset)
        if len(held) > text_files.MAX_LINE:
            raise InputError(
                f"{self._path}, {place}: one JSON value is longer than the limit of {text_files.MAX_LINE:,} "
                "characters. Use JSON Lines, or a list of rows."
            )
        pieces, wanted = [held], min(3 * len(held), text_files.MAX_LINE - len(held)) + _AHEAD
        self._text, self._offset = "", 0
        for piece in chain(self._pieces, [None]):
            self._has_ended = piece is None
            pieces.append(piece or "")
            if (wanted := wanted - len(pieces[-1])) <= 0:
                break
        self._text = checked_text(self._path, f"{place} or after", "".join(pieces))
        _check_size(self._path, place, self._text)

    def _line(self, offset: int) -> str:
        return f"line {self._lines_before + self._text.count(chr(10), 0, offset) + 1}"


def _check_size(path: Path, place: str, text: str) -> None:
    if len(text) > MAX_MARKS and sum(map(text.count, ",:[{")) > MAX_MARKS:
        raise InputError(
            f"{path}, {place}: one JSON value has more than the limit of {MAX_MARKS:,} commas, colons and brackets. "
            "Use JSON Lines, or a list of rows."
        )


def is_too_deep(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Return whether lists and dicts are nested more than `depth` levels deep in a parsed value."""
    # Most rows are flat, and this is asked of every item of a list.
    if depth and type(value) is dict and _CONTAINERS.isdisjoint(map(type, value.values())):
        return False
    level = [value]
    for _ in range(depth + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True


def _invalid(path: Path, place: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{path}, {place}: JSON nested deeper than the limit of {MAX_DEPTH} levels.")
    return InputError(f"{path}, {place}: not valid JSON ({getattr(error, 'msg', error)}).")
