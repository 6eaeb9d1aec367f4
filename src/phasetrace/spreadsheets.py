"""Escape text for CSV cells, so that a spreadsheet does not run it as a formula and it reads back unchanged."""

import re

_FORMULA = re.compile(r"'*\s*[=+\-@]")
# Tabs and line feeds are safe inside quotes. The escape is the one that Excel's own files use.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufeff\ud800-\udfff]|_(?=x[0-9A-F]{4})"
)
_ESCAPE = re.compile("_x([0-9A-F]{4})_")


def escape_cell(text: str) -> str:
    """Return the text with control characters spelled out, and a leading apostrophe if it looks like a formula."""
    text = _UNSAFE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    return "'" + text if _FORMULA.match(text) else text


def unescape_cell(cell: str) -> str:
    """Return the text that `escape_cell` made this cell from."""
    text = cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
