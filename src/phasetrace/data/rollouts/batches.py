"""Turn rows of rollouts into columns, a few hundred at a time, since a million must take little longer than parsing."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import join_and
from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.formats.number_parsing import decimal_mark, is_missing, parse_number
from phasetrace.data.records import DataFile, Record, column_key, with_column_keys
from phasetrace.data.rollouts import columns
from phasetrace.data.rollouts.cells import FIELDS_OF_A_ROLLOUT, are_plain, rollouts_in_row
from phasetrace.data.rollouts.columns import Layout
from phasetrace.data.rollouts.sources import Values
from phasetrace.errors import InputError

_ROLLOUTS_AT_ONCE = 512
_NUMBER_TYPES = {int, float, bool, type(None)}
_WORDS = dict.fromkeys(("true", "yes", "correct", "right", "pass", "passed", "wahr", "vrai", "verdadero"), 1.0)
_WORDS |= dict.fromkeys(("false", "no", "incorrect", "wrong", "fail", "failed", "falsch", "faux", "falso"), 0.0)
_TOTALS = re.compile(
    r"\W*(grand |sub-?)?(totals?|sum|summary|average|avg|mean|overall|all( problems| questions)?)\W*", re.IGNORECASE
)


@dataclass
class RolloutBatch:
    """Rollouts from rows that have the same columns.

    Attributes:
        places: Where each row is in its source.
        owners: For each rollout, the index of its row.
        cells: For each of `FIELDS_OF_A_ROLLOUT` that the rows have, the value of each rollout.
    """

    source: str
    file: DataFile | None
    layout: Layout
    places: Sequence[str]
    rows: Sequence[dict[Any, Any]]
    owners: NDArray[np.intp]
    cells: dict[str, list[Any]]

    def record(self, row: int) -> Record:
        """Return one of the rows as a record."""
        prefix = self.file.prefix if self.file else ""
        return Record(self.source, prefix + self.places[row], with_column_keys(self.rows[row]), self.file)

    def column(self, name: object) -> list[Any]:
        """Return a column's value in each row."""
        return list(map(itemgetter(name), self.rows))

    def first_filled(self, names: Sequence[str]) -> list[str | None]:
        """Return for each row the stripped text of the first of these columns that is not empty in it, or None."""
        found: list[Any] = [None] * len(self.rows)
        for rank, name in enumerate(self.layout.among(names)):
            cells = self.column(name)
            as_text = str if set(map(type, cells)) <= {str, int} else _as_key
            cells = list(map(str.strip, map(as_text, cells)))
            found = [old or new for old, new in zip(found, cells, strict=True)] if rank else cells
            if all(found):
                return found
        return [cell or None for cell in found]

    def totals_rows(self, keys: Sequence[str | None]) -> NDArray[np.bool_]:
        """Return which rows sum up the others. Such a row has no completion, and no problem or one named `Total`."""
        has_text = np.zeros(len(self.rows), bool)
        if "completion" in self.cells:
            has_text[self.owners[np.fromiter(map(bool, self.cells["completion"]), bool)]] = True
        if "problem_id" in self.layout.fields:
            for row in np.flatnonzero(~has_text).tolist():
                has_text[row] = (key := keys[row]) is not None and not (len(key) < 20 and _TOTALS.fullmatch(key))
        return ~has_text & ("problem_id" in self.layout.fields)

    def numbers(self, field: str) -> NDArray[np.float64]:
        """Return a field of each rollout as a number, with NaN for none. Raises `InputError` for any other text."""
        cells = self.cells.get(field) or [None] * len(self.owners)
        if set(map(type, cells)) <= _NUMBER_TYPES:
            values = np.array(cells, float)
        else:
            values, mark = np.empty(len(cells)), decimal_mark(cells)
            for index, cell in enumerate(cells):
                try:
                    word = _WORDS.get(str(cell).strip(" .").lower())
                    values[index] = np.nan if is_missing(cell) else parse_number(cell, mark) if word is None else word
                except ValueError as error:
                    name = self.layout.fields.get(field, field)
                    raise InputError(f"{self.record(self.owners[index]).where}, column {name}: {error}.") from None
        return np.where(np.isinf(values), np.nan, values)

    def users_cells(self, rollout: int) -> dict[str, Any]:
        """Return the row of a rollout, in which each list with an item for every rollout is cut down to its own."""
        row = self.owners[rollout]
        start, end = np.searchsorted(self.owners, [row, row + 1])
        texts = self.layout.fields.get("completion")
        is_listed = texts is not None and self.rows[row][texts] is not self.cells["completion"][rollout]
        inputs = self.layout.among((*columns.QUESTION, "answer", "answers", "choices", "options", "messages"))
        return {
            str(name): cell[rollout - start]
            if is_listed and isinstance(cell, list) and len(cell) == end - start and name not in inputs
            else cell
            for name, cell in self.rows[row].items()
        }


def read_batches(
    values: Values, source: str, file: DataFile | None, chosen: Collection[str], skipped: list[str]
) -> Iterator[RolloutBatch]:
    """Yield a source's rollouts. The place of a row that holds none is added to `skipped`, unless it is the first.

    `chosen` are the fields for which the user has named a column.
    """
    usual = None
    for names, group in groupby(values, _column_names):
        first = next(group)
        where = f"{source}, {file.prefix if file else ''}{first[0]}"
        if names is None:
            raise InputError(f"{where}: expected named columns. Use JSONL, JSON, CSV, Parquet or Arrow.")
        layout = _layout(names, tuple(chosen))
        if usual is None and not layout.is_readable:
            raise InputError(
                f"{where}: no column 'completion', 'reward' or 'correct'. It has "
                f"{join_and([repr(str(name)[:40]) for name in names], 12) or 'no columns'}. "
                "Name the right one with `columns` or --column."
            )
        usual = usual or layout
        lacks = usual.fields.keys() - layout.fields.keys()
        if not layout.is_readable or ("completion" in lacks and "problem_id" not in layout.fields):
            skipped += [place for place, _ in chain([first], group)]
            continue
        rows, size = chain([first], group), 1  # noqa: B031
        while chunk := list(islice(rows, size)):
            yield (batch := _batch(source, file, layout, *zip(*chunk, strict=True)))
            size = max(1, _ROLLOUTS_AT_ONCE * len(chunk) // max(len(chunk), len(batch.owners)))


def _column_names(value: tuple[str, Any]) -> tuple[Any, ...] | None:
    return tuple(value[1]) if isinstance(value[1], dict) else None


@lru_cache(maxsize=256)
def _layout(names: tuple[Any, ...], chosen: tuple[str, ...]) -> Layout:
    return Layout(names, chosen)


def _batch(
    source: str, file: DataFile | None, layout: Layout, places: Sequence[str], rows: Sequence[dict[Any, Any]]
) -> RolloutBatch:
    batch = RolloutBatch(source, file, layout, places, rows, np.arange(len(rows)), {})
    names = {field: layout.fields[field] for field in (*FIELDS_OF_A_ROLLOUT, "samples") if field in layout.fields}
    names |= {field: layout.spelling[field] for field in ("finished", "cut_by") if field in layout.spelling}
    cells = {field: batch.column(name) for field, name in names.items()}
    if column_key(str(names.get("completion"))).endswith("s"):
        cells["completion"] = [parsed_cell(cell) if str(cell)[:1] == "[" else cell for cell in cells["completion"]]
    if column_key(str(names.get("correct"))) in columns.COUNTS and not names.keys() & {"samples", "completion"}:
        raise InputError(
            f"{batch.record(0).where}: {names['correct']} of how many? Name that column with --column samples=NAME."
        )
    if are_plain(cells):
        batch.cells = cells
        return batch
    score = column_key(str(names.get("correct", names.get("reward"))))
    is_share = score in columns.SHARES
    parts: list[Mapping[str, list[Any]]] = []
    for index in range(len(rows)):
        try:
            parts.append(rollouts_in_row({field: values[index] for field, values in cells.items()}, is_share=is_share))
        except ValueError as error:
            raise InputError(f"{batch.record(index).where}: {error}.") from None
    counts = [len(next(iter(part.values()))) for part in parts]
    batch.owners = np.repeat(batch.owners, counts)
    for field in dict.fromkeys(chain.from_iterable(parts)):
        lists = (part.get(field) or repeat(None, count) for part, count in zip(parts, counts, strict=True))
        batch.cells[field] = list(chain.from_iterable(lists))
    return batch


def _as_key(cell: Any) -> str:
    # pandas writes the id 7 as 7.0 if its column has a gap.
    return (
        ""
        if cell is None or cell != cell
        else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    )
