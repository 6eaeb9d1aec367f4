"""Read the rows of a CSV or TSV file, finding its delimiter and skipping any titles above its header."""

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
_MAX_TITLE_LINES = 50
_LONGEST_HEADER = 2**20
_SNIFFED = 2**11

CsvRow = tuple[int, list[str]]


def read_rows(path: Path, starts_table: Callable[[list[str]], bool], *, with_titles: bool = False) -> Iterator[CsvRow]:
    """Yield the line number and cells of each row that is not blank, from the first that `starts_table` accepts.

    With `with_titles`, or if it accepts none, the rows start at the top of the file.
    """
    skipped, delimiter, padded = find_table(path, starts_table, headed=not with_titles)
    skipped = 0 if with_titles else skipped

    def lines() -> Iterator[str]:
        for line_number, line in enumerate(islice(read_lines(path), skipped, None), skipped + 1):
            if len(line) > MAX_CELLS and line.count(delimiter) > MAX_CELLS:
                raise InputError(f"{path}, line {line_number}: more cells than the limit of {MAX_CELLS:,}.")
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
    """Return the number of lines above the table, its delimiter, and whether a space follows each delimiter."""
    csv.field_size_limit(MAX_CELL)
    top = [line[:_LONGEST_HEADER] for line in islice(read_lines(path), _MAX_TITLE_LINES)]
    candidates = [index for index, line in enumerate(top) if line.strip() and not line.lower().startswith("sep=")]
    first = candidates[0] if candidates else len(top)
    for index in candidates:
        cells = _split(top[index], delimiter := _delimiter_of(top[index]))
        if starts_table(cells):
            is_data = headed and index and _is_data(cells, _split(top[index - 1], delimiter), starts_table)
            first = first if is_data else index
            break
    header = "".join(top[first : first + 1])
    return first, (delimiter := _delimiter_of(header)), f"{delimiter} " in header


def _is_data(cells: list[str], above: list[str], starts_table: Callable[[list[str]], bool]) -> bool:
    """Return whether a row that seems a header is data: it has just one known name, and the row above is as full."""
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
