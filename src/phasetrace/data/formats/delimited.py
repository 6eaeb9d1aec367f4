"""CSV and its relatives, as spreadsheets write them."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from phasetrace.data.formats.text_files import read_lines
from phasetrace.errors import InputError

MAX_CELL = MAX_CELLS = 16_000_000
# In the order of preference: a comma beside semicolons is a decimal comma.
_DELIMITERS = "\t;,|"
# A file of one column has no delimiter, and its commas are text.
_NO_DELIMITER = "\x1f"
_LINES_ABOVE_TABLE = 50
_LONGEST_HEADER = 2**20
_SNIFFED = 2**11

Row = tuple[int, list[str]]


def read_rows(path: Path, starts_table: Callable[[list[str]], bool], *, with_titles: bool = False) -> Iterator[Row]:
    """Line numbers and cells, from the first row that `starts_table` accepts. Blank rows are passed over.

    With `with_titles`, or where it accepts none, the rows start at the top of the file.
    """
    skipped, delimiter, padded = find_table(path, starts_table, headed=not with_titles)
    skipped = 0 if with_titles else skipped

    def lines() -> Iterator[str]:
        for at, line in enumerate(islice(read_lines(path), skipped, None), skipped + 1):
            if len(line) > MAX_CELLS and line.count(delimiter) > MAX_CELLS:
                raise InputError(f"{path}, line {at}: more cells than the limit of {MAX_CELLS:,}.")
            yield line.rstrip(" \n") + "\n" if padded else line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, [cell.strip() for cell in cells] if padded else cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise InputError(
                f"{path}, line {number}: a cell is longer than the limit of {MAX_CELL:,} characters. Is a quote open?"
            ) from None
        raise InputError(
            f"{path}, line {number}: broken quoting ({error}). Close the quote, and double any inside a cell."
        ) from None


def find_table(path: Path, starts_table: Callable[[list[str]], bool], *, headed: bool = True) -> tuple[int, str, bool]:
    """The number of lines above the table, its delimiter, and whether spaces follow that."""
    csv.field_size_limit(MAX_CELL)
    top = [line[:_LONGEST_HEADER] for line in islice(read_lines(path), _LINES_ABOVE_TABLE)]
    candidates = [at for at, line in enumerate(top) if line.strip() and not line.lower().startswith("sep=")]
    first = candidates[0] if candidates else len(top)
    for at in candidates:
        cells = _split(top[at], delimiter := _delimiter_of(top[at]))
        if starts_table(cells):
            is_data = headed and at and _is_data(cells, _split(top[at - 1], delimiter), starts_table)
            first = first if is_data else at
            break
    header = "".join(top[first : first + 1])
    return first, (delimiter := _delimiter_of(header)), f"{delimiter} " in header


def _is_data(cells: list[str], above: list[str], starts_table: Callable[[list[str]], bool]) -> bool:
    """Under a row just as full, a row with only one column's name is data that happens to hold that word."""
    names = sum(starts_table([cell]) for cell in cells)
    return sum(map(bool, above)) == sum(map(bool, cells)) > 1 and names < 2


def _delimiter_of(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff(line[:_SNIFFED], _DELIMITERS).delimiter
    except csv.Error:
        return _NO_DELIMITER


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
