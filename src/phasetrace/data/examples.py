"""A set of training examples, held in memory."""

import copy
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from phasetrace.console import counted, listed
from phasetrace.data.builtin_texts import standard_library_prose
from phasetrace.data.column_use import ColumnUse
from phasetrace.data.large_sources import LargeSource
from phasetrace.data.probes import BUILTIN, TEXT_COLUMNS
from phasetrace.data.records import (
    ABSENT,
    DataFile,
    Record,
    cell_at,
    column_key,
    files_of,
    hub_records,
    is_hub_dataset,
    keyed,
    records_in,
    without_nulls,
)
from phasetrace.data.row_shapes import COLUMNS, SHAPES, Example, as_conversation, example_of
from phasetrace.data.sampling import is_long, rows_in_random_order, sample_of
from phasetrace.data.seeding import seed_of
from phasetrace.data.size_limits import check_size
from phasetrace.data.split_names import Use, split_named, splits_to_read
from phasetrace.errors import InputError, warn
from phasetrace.settings import Count, refuse_unknown

Source = str | os.PathLike[str] | Iterable[Any]

MAX_ROWS = 5_000_000
MAX_CHARACTERS = 2_000_000_000
_WANTED = [*COLUMNS, *TEXT_COLUMNS, "system", "context"]


class Examples:
    """Rows of text, messages, prompts with completions, preference pairs or Alpaca's instructions.

    `source` is a file, a folder, a hub data set, `builtin`, or the rows themselves. `columns` maps the names that
    phasetrace reads to those that the rows have, as in `{"prompt": "question"}`.
    """

    def __init__(self, source: Any, *, limit: Count | None = None, columns: Mapping[str, str] | None = None) -> None:
        self._read(source, limit, columns, "training")

    def _read(self, source: Any, limit: int | None, columns: Mapping[str, str] | None, use: Use) -> None:
        self.source, usage = name_of(source), ColumnUse(name_of(source), columns)
        self.rows: list[Example] = []
        characters = empty = 0
        for record in map(
            usage.noted, records_of(source, _WANTED, limit, columns, use, sample=use == "testing", usage=usage)
        ):
            usage.check(record, vars(example := example_of(record)))
            size = len(example.text()) or any(
                "tool_calls" in one for one in example.completion if isinstance(one, dict)
            )
            characters, empty = characters + size, empty + (not size)
            self.rows += [example] * bool(size)
            if characters > MAX_CHARACTERS:
                raise InputError(f"{self.source} has over {MAX_CHARACTERS:,} characters, the most held. Set a limit.")
        if any(row.plain_prompt for row in self.rows):
            # A system message in some rows makes turns of those, and one source keeps one format.
            self.rows = list(map(as_conversation, self.rows))
        self._unused = usage.unused
        usage.tell()
        if not self.rows:
            raise InputError(f"{self.source} has no rows with any text.")
        if silent := sum(row.completion == "" and row.rejected is None for row in self.rows):
            warn(f"{counted(silent, 'row')} in {self.source} with an empty completion, which teaches only to stop.")
        if empty:
            warn(f"{counted(empty, 'empty row')} in {self.source} left out.")

    @classmethod
    def _of(cls, rows: list[Example], source: str) -> "Examples":
        examples = cls.__new__(cls)
        examples.rows, examples.source, examples._unused = rows, source, []
        return examples

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, held_out: int) -> tuple["Examples", "Examples"]:
        """Rows to train on, and `held_out` others. Rows with one prompt stay together, so there may be a few more."""
        keys = [seed_of(row.prompt or row.completion) for row in self.rows]
        if not 0 < held_out < len(keys) or (last := sorted(keys)[held_out - 1]) == max(keys):
            raise InputError(
                f"{held_out} of the {counted(len(keys), 'row')} of {self.source} cannot be held out: "
                "both parts need rows with prompts of their own."
            )
        training, held = copy.copy(self), copy.copy(self)
        training.rows = [row for row, key in zip(self.rows, keys, strict=True) if key > last]
        held.rows = [row for row, key in zip(self.rows, keys, strict=True) if key <= last]
        return training, held

    def without(self, held_out: "Examples") -> "Examples":
        """The rows whose prompts are not among those of `held_out`."""
        taken = {repr(row.prompt or row.completion) for row in held_out.rows}
        return self._without(lambda row: repr(row.prompt or row.completion) in taken, held_out.source)

    def _without(self, is_held_out: Callable[[Example], bool], where: str) -> "Examples":
        rest = copy.copy(self)
        rest.rows = [row for row in self.rows if not is_held_out(row)]
        if not rest.rows:
            raise InputError(f"Every row of {self.source} is also in {where}, so none is left to train on.")
        if shared := len(self) - len(rest):
            warn(f"{counted(shared, 'row')} of {self.source} also in {where}, and left out of training.")
        return rest

    def _described(self) -> dict[str, Any]:
        return {"data": digest_of(self.rows), "rows": len(self), "source": self.source}

    def texts(self) -> list[str]:
        """Each row as plain text, with no chat template: a probe for `Geometry`."""
        return [row.text(indented=True) for row in self.rows]


def examples_of(data: Any) -> Examples:
    return data if isinstance(data, Examples) else Examples(data)


def held_out_examples(data: Any, limit: int | None = None, columns: Mapping[str, str] | None = None) -> Examples:
    """Rows to measure on: those of a folder's test split, and with a `limit` a seeded sample of them."""
    if isinstance(data, Examples):
        return data if limit is None else Examples._of(sample_of(data.rows, limit), data.source)
    examples = Examples.__new__(Examples)
    examples._read(data, limit, columns, "testing")
    return examples


def digest_of(rows: Iterable[Any]) -> str:
    """Of dataclasses with JSON values."""
    found = hashlib.sha256()
    for row in rows:
        # A problem's chat form follows from the rest, and options that a row lacks must not change its identity.
        own = {
            name: one for name, one in vars(row).items() if name != "chat_prompt" and (one or name != "template_kwargs")
        }
        found.update(json.dumps(own, sort_keys=True, default=str).encode())
    return found.hexdigest()[:16]


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else listed(_files(source)) or "the given rows"


def _files(source: Any) -> list[str]:
    """A list of paths is not a list of texts."""
    items = source if isinstance(source, list | tuple) else []
    paths = all(isinstance(one, os.PathLike) or (isinstance(one, str) and os.path.isfile(one)) for one in items)  # noqa: PTH113
    return [os.fspath(one) for one in items] if paths else []


def records_of(
    source: Source,
    wanted: list[str],
    limit: int | None,
    columns: Mapping[str, str] | None,
    use: Use,
    *,
    sample: bool = False,
    usage: ColumnUse | None = None,
) -> Iterator[Record]:
    """The first `limit` records, or with `sample` a seeded sample of that many, for a caller that holds them all."""
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be at least 1 row, not {limit}.")
    names, files = names_to_find(wanted, columns), source_files(source, wanted, use)
    if files and not (limit and limit <= MAX_ROWS):
        check_size(files, names, MAX_ROWS, "Set a limit.")
    records = _sample(source, files, names, limit) if sample and limit else source_records(source, files, names)
    records = of_one_split(records, source, files, names, use)
    records = map(usage.found, records) if usage else records
    for count, record in enumerate(with_columns(islice(records, limit), columns), 1):
        if count > MAX_ROWS:
            raise InputError(f"{record.source} has more rows than the limit of {MAX_ROWS:,}. Set a limit.")
        yield record


def of_one_split(
    records: Iterable[Record], source: Source, files: list[DataFile], wanted: list[str], use: Use
) -> Iterator[Record]:
    """Where rows name their split in a column, only those of the split that a folder would give for this use."""

    def split_in(record: Record) -> str | None:
        name = record.value.get("split") if isinstance(record.value, dict) else None
        return split_named(name) if isinstance(name, str) else None

    kept: set[str | None] | None = None
    for record in records:
        split = split_in(record)
        if kept is None and split and (files or isinstance(source, list | tuple)):
            counts = Counter(map(split_in, source_records(source, files, wanted)))
            kept = splits_to_read(counts, use) | {None}
            if others := [f"{count:,} of the {one} split" for one, count in counts.items() if one not in kept]:
                warn(f"Rows of {name_of(source)} left out by its column split: {listed(others)}.")
        if kept is None or split in kept:
            yield record


def names_to_find(wanted: list[str], columns: Mapping[str, str] | None) -> list[str]:
    """The columns that a reader takes, and those that the user has named for them."""
    refuse_unknown(list(map(column_key, columns or {})), wanted, "columns")
    return [*wanted, *map(column_key, (columns or {}).values())]


def with_columns(records: Iterable[Record], columns: Mapping[str, str] | None) -> Iterator[Record]:
    """The records, with the columns that the user has named under our names."""
    renamed = {column_key(ours): column_key(theirs) for ours, theirs in (columns or {}).items()}
    named = renamed.keys() - {"system", "context"}
    # A column that the user did not name must not outrank those that they did. A prompt alone suits two shapes.
    shape = next((one for one in SHAPES if named <= set(one) and named != {"prompt"} and named), COLUMNS)
    for record in records:
        if renamed:
            row = record.value if isinstance(record.value, dict) else {}
            cells = {ours: cell_at(row, theirs) for ours, theirs in renamed.items()}
            if absent := [renamed[ours] for ours, cell in cells.items() if cell is ABSENT]:
                raise InputError(f"{record.where}: no column {absent[0]!r}.")
            others = {key: cell for key, cell in row.items() if key not in COLUMNS or key in (*shape, "tools")}
            record = replace(record, value=others | cells)
        yield record


def _sample(source: Source, files: list[DataFile], wanted: list[str], limit: int) -> Iterable[Record]:
    """Records of which the first `limit` are the sample. A stream gives its own first, and `builtin` is shuffled."""
    records = source_records(source, files, wanted)
    if files:
        if not (large := LargeSource.of(files, wanted)):
            return sample_of(list(records), limit)
        # A first row with no column that is wanted fails in the caller, and not after a pass through all the rest.
        unusable = [
            one for one in islice(records, 1) if isinstance(one.value, dict) and one.value.keys().isdisjoint(wanted)
        ]
        return chain(unusable, large.in_random_order())
    if isinstance(source, str | os.PathLike):
        return records
    if is_long(source):
        return (
            Record(name_of(source), f"row {at}", keyed(without_nulls(row) if hasattr(source, "features") else row))
            for at, row in rows_in_random_order(source)
        )
    return sample_of(list(records), limit) if isinstance(source, Sized) else records


def source_files(source: Source, wanted: list[str], use: Use) -> list[DataFile]:
    """Empty for a hub data set, for `builtin`, and for rows in memory."""
    names = [os.fspath(source)] if isinstance(source, str | os.PathLike) else _files(source)
    local = [name for name in names if not (is_hub_dataset(name) or (name == BUILTIN and not Path(name).exists()))]
    needs_columns = use != "corpus" and "text" not in wanted
    return [file for name in local for file in files_of(name, use, needs_columns=needs_columns)]


def source_records(source: Source, files: list[DataFile], wanted: list[str]) -> Iterator[Record]:
    """`files` are those that `source_files` gave."""
    name = name_of(source)
    if files:
        return records_in(files, wanted)
    if isinstance(source, str | os.PathLike):
        return (Record(name, *item) for item in standard_library_prose()) if name == BUILTIN else hub_records(name)
    if isinstance(source, Mapping) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise InputError("Give a file, or the rows themselves: a list of dicts or texts, or one split of a data set.")
    rows = map(without_nulls, source) if hasattr(source, "features") else source
    return (Record(name, f"row {at}", keyed(row)) for at, row in enumerate(rows, 1))
