"""Read records from any source: a file, a folder, a hub data set, `builtin`, or rows in memory.

This applies what is common to all of them: limits, the choice of a split, and the user's names for columns.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from phasetrace.console import join_and
from phasetrace.data import records as reader
from phasetrace.data.dataset_splits import Use, split_named, splits_to_read
from phasetrace.data.formats.parquet_arrow import without_nulls
from phasetrace.data.large_file_sampling import LargeSource
from phasetrace.data.probes.builtin_texts import BUILTIN, standard_library_prose
from phasetrace.data.records import ABSENT, DataFile, Record, cell_at, column_key, with_column_keys
from phasetrace.data.seeded_random import is_long, rows_in_random_order, sample_of
from phasetrace.data.size_limits import check_size
from phasetrace.data.training_rows import COLUMNS, SHAPES
from phasetrace.data.unused_columns import ColumnUse
from phasetrace.errors import InputError, warn
from phasetrace.settings import refuse_unknown

Source = str | os.PathLike[str] | Iterable[Any]

MAX_ROWS = 5_000_000


def name_of(source: Source) -> str:
    """Return how messages and runs name a source."""
    return (
        os.fspath(source) if isinstance(source, str | os.PathLike) else join_and(_paths_in(source)) or "the given rows"
    )


def _paths_in(source: Any) -> list[str]:
    """Return the paths in a list of files, or nothing for a list of texts or any other source."""
    items = source if isinstance(source, list | tuple) else []
    is_path = (isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item)) for item in items)  # noqa: PTH113
    return list(map(os.fspath, items)) if all(is_path) else []


def source_files(source: Source, wanted: list[str], use: Use) -> list[DataFile]:
    """Return the files of a source. There are none for a hub data set, `builtin`, or rows in memory."""
    names = [os.fspath(source)] if isinstance(source, str | os.PathLike) else _paths_in(source)
    local = [name for name in names if (Path(name).exists() if name == BUILTIN else not reader.is_hub_dataset(name))]
    needs_columns = use != "corpus" and "text" not in wanted
    return [file for name in local for file in reader.files_of(name, use, needs_columns=needs_columns)]


def source_records(source: Source, files: list[DataFile], wanted: list[str]) -> Iterator[Record]:
    """Return all the records of a source, in its own order. `files` are those that `source_files` returned."""
    if files:
        return reader.records_in(files, wanted)
    if isinstance(source, str | os.PathLike):
        if (name := name_of(source)) == BUILTIN:
            return (Record(name, place, text) for place, text in standard_library_prose())
        return reader.hub_records(name)
    if isinstance(source, Mapping) or hasattr(source, "columns") or not isinstance(source, Iterable):
        raise InputError("Give a file, or the rows themselves: a list of dicts or texts, or one split of a data set.")
    return _memory_records(source, enumerate(source, 1))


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
    """Yield the first `limit` records, or with `sample` a seeded sample of them, for a caller that holds them all.

    `wanted` are the columns that the caller reads, and `columns` maps those to the user's names for them. `use` chooses
    the split. `usage` is shown each record before its columns are renamed.
    """
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be at least 1 row, not {limit}.")
    names, files = names_to_find(wanted, columns), source_files(source, wanted, use)
    if files and not (limit and limit <= MAX_ROWS):
        check_size(files, names, MAX_ROWS, "Set a limit.")
    records = _sample(source, files, names, limit) if sample and limit else source_records(source, files, names)
    records = of_one_split(records, source, files, names, use)
    records = map(usage.register, records) if usage else records
    for count, record in enumerate(with_columns(islice(records, limit), columns), 1):
        if count > MAX_ROWS:
            raise InputError(f"{record.source} has more rows than the limit of {MAX_ROWS:,}. Set a limit.")
        yield record


def _sample(source: Source, files: list[DataFile], wanted: list[str], limit: int) -> Iterable[Record]:
    """Return records of which the first `limit` are a seeded sample. A stream or `builtin` gives its first."""
    records = source_records(source, files, wanted)
    if files and (large := LargeSource.of(files, wanted)):
        # A first row with no column that is wanted fails in the caller, and not after a pass through all the rest.
        first = [record for record in islice(records, 1) if isinstance(record.value, dict)]
        return chain(first if first and first[0].value.keys().isdisjoint(wanted) else [], large.in_random_order())
    if not files and isinstance(source, str | os.PathLike):
        return records
    if not files and is_long(source):
        return _memory_records(source, rows_in_random_order(source))
    return sample_of(list(records), limit) if files or isinstance(source, Sized) else records


def _memory_records(source: Source, numbered_rows: Iterable[tuple[int, Any]]) -> Iterator[Record]:
    name, is_arrow = name_of(source), hasattr(source, "features")
    for number, row in numbered_rows:
        yield Record(name, f"row {number}", with_column_keys(without_nulls(row) if is_arrow else row))


def of_one_split(
    records: Iterable[Record], source: Source, files: list[DataFile], wanted: list[str], use: Use
) -> Iterator[Record]:
    """Yield the records. If they have a column `split`, keep only those of the split that `use` calls for."""

    def split_in(record: Record) -> str | None:
        name = record.value.get("split") if isinstance(record.value, dict) else None
        return split_named(name) if isinstance(name, str) else None

    kept: set[str | None] | None = None
    for record in records:
        split = split_in(record)
        if kept is None and split and (files or isinstance(source, list | tuple)):
            counts = Counter(map(split_in, source_records(source, files, wanted)))
            kept = splits_to_read(counts, use) | {None}
            if others := [f"{count:,} of the {name} split" for name, count in counts.items() if name not in kept]:
                warn(f"Rows of {name_of(source)} left out by its column split: {join_and(others)}.")
        if kept is None or split in kept:
            yield record


def names_to_find(wanted: list[str], columns: Mapping[str, str] | None) -> list[str]:
    """Return the `wanted` columns and the user's names for them, refusing a name for a column that is not wanted."""
    refuse_unknown(list(map(column_key, columns or {})), wanted, "columns")
    return [*wanted, *map(column_key, (columns or {}).values())]


def with_columns(records: Iterable[Record], columns: Mapping[str, str] | None) -> Iterator[Record]:
    """Yield the records, with each column that the user has named under the name that phasetrace reads."""
    renamed = {column_key(ours): column_key(theirs) for ours, theirs in (columns or {}).items()}
    named = renamed.keys() - {"system", "context"}
    # A column that the user did not name must not outrank those that they did. A prompt alone suits two shapes.
    shape = next((keys for keys in SHAPES if named <= set(keys) and named != {"prompt"} and named), COLUMNS)
    for record in records:
        if renamed:
            row = record.value if isinstance(record.value, dict) else {}
            cells = {ours: cell_at(row, theirs) for ours, theirs in renamed.items()}
            if absent := [renamed[ours] for ours, cell in cells.items() if cell is ABSENT]:
                raise InputError(f"{record.where}: no column {absent[0]!r}.")
            others = {key: cell for key, cell in row.items() if key not in COLUMNS or key in (*shape, "tools")}
            record = replace(record, value=others | cells)
        yield record
