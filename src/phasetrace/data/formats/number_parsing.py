"""Parse numbers as people and spreadsheets write them, with decimal commas, digit grouping or suffixes."""

import re
from collections.abc import Iterable

_MISSING = {"", "-", "--", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_GROUPING_SPACE = re.compile(r"(?<=\d)[ '’_\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_OTHER = {".": ",", ",": "."}


def is_missing(cell: object) -> bool:
    """Return whether a cell is empty, NaN, or a placeholder such as `n/a`."""
    return cell is None or cell != cell or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def looks_numeric(cell: str) -> bool:
    """Return whether a cell is a number with either a decimal point or a decimal comma."""
    text = _tidy(cell)
    return _parse_with_mark(text, ".") is not None or _parse_with_mark(text, ",") is not None


def possible_marks(cell: str) -> str:
    """Return the decimal marks, of `.` and `,`, with which the cell is a number."""
    return "".join(mark for mark in ".," if _parse_with_mark(_tidy(cell), mark) is not None)


def decimal_mark(cells: Iterable[object]) -> str | None:
    """Return the decimal mark that the cells prove, or None. `0,5` and `1,234.5` prove one, and `1,234` does not."""
    texts = (cell for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell))
    marks = set(map(possible_marks, texts)) & {".", ","}
    return marks.pop() if len(marks) == 1 else None


def mark_beside_grouping(counts: Iterable[object]) -> str | None:
    """Return the decimal mark that grouped whole numbers imply, or None. `3.000` steps imply a decimal comma."""
    texts = [_tidy(cell) for cell in counts if isinstance(cell, str)]
    return next((_OTHER[mark] for mark in ".," if any(map(_GROUPED[mark].fullmatch, texts))), None)


def parse_number(cell: object, mark: str | None, *, count: bool = False) -> float:
    """Return the number in a cell whose decimal mark is `mark`, or raise `ValueError` with the reason.

    With `count`, it is a whole number such as a step, and may end in k, M, B or T.
    """
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return float(cell)
    text, scale = _tidy(str(cell)), 1.0
    if count and text[-1:] in _SUFFIXES:
        text, scale = text[:-1].rstrip(), _SUFFIXES[text[-1]]
    elif text.endswith("%"):
        text, scale = text[:-1].rstrip(), 0.01
    point, comma = _parse_with_mark(text, "."), _parse_with_mark(text, ",")
    if point is None or comma is None or point == comma:
        value = comma if point is None else point
    elif count and scale == 1 and (mark is None or mark not in text):
        value = max(point, comma, key=abs)
    elif mark is None and "," in text:
        raise ValueError(f"{cell!r} could be {comma:g} or {point:g}; write it with a decimal point and no grouping")
    else:
        value = comma if mark == "," else point
    if value is None:
        raise ValueError(f"{str(cell)[:40]!r} is not a number")
    return value * scale


def without_spaces(number: str) -> str:
    """Remove the spaces and apostrophes that group digits, as in `70 000` and `70'000`."""
    return _GROUPING_SPACE.sub("", number)


def _tidy(cell: str) -> str:
    text = cell.strip().lower().replace("\u2212", "-").removeprefix("'")
    return without_spaces(text.removeprefix('="').removesuffix('"'))


def _parse_with_mark(text: str, mark: str) -> float | None:
    whole, point, fraction = text.partition(mark)
    if _GROUPED[_OTHER[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER[mark], "")
    if _OTHER[mark] in whole + fraction:
        return None
    plain = whole + "." * len(point) + fraction
    return float(plain) if _PLAIN.fullmatch(plain) else None
