"""A source of rollouts as batches: its files, the user's names for columns, and reference answers from another file."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from phasetrace.console import join_and
from phasetrace.data.folder_files import natural_order
from phasetrace.data.formats.file_kinds import DELIMITED
from phasetrace.data.records import ABSENT, DataFile, Record, cell_at, column_key, with_column_keys
from phasetrace.data.rollouts import columns
from phasetrace.data.rollouts.batches import RolloutBatch, read_batches
from phasetrace.data.rollouts.sources import Values, first_layout, plain_rows, rollout_values
from phasetrace.data.sources import name_of, names_to_find, of_one_split, records_of, source_files, source_records
from phasetrace.errors import InputError, warn
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.tasks.rows.answer_tables import normalize_answers
from phasetrace.tasks.rows.cells import ANSWER_COLUMNS
from phasetrace.tasks.rows.choices import CHOICES_COLUMNS

_KNOWN_COLUMNS = [*columns.ALL, *ANSWER_COLUMNS, *CHOICES_COLUMNS]


class RolloutSource:
    """A file, a folder, several of either, a DataFrame or a list of rows. It can be read more than once.

    Attributes:
        name: What messages call it.
        files: Its files, if it has any.
        skipped: The places of the rows that held no rollout, in the latest reading.
    """

    def __init__(self, source: Any, options: RolloutOptions) -> None:
        if hasattr(source, "to_dict") and hasattr(source, "columns"):
            source = source.astype(object).where(source.notna(), None).to_dict("records")
        self._source = list(source) if isinstance(source, Iterator) else source
        self._options, self.name, self.skipped = options, name_of(self._source), list[str]()
        self._renamed = {column_key(ours): column_key(theirs) for ours, theirs in (options.columns or {}).items()}
        self.wanted = names_to_find(_KNOWN_COLUMNS, options.columns)
        self.files = self._find_files()

    def batches(self) -> Iterator[RolloutBatch]:
        """Yield the rollouts, file by file."""
        self.skipped = []
        files: list[DataFile | None] = [*self.files] or [None]
        for file in files:
            source, skipped = file.source if file else self.name, list[str]()
            yield from read_batches(self._prepared(file), source, file, self._renamed, skipped)
            self.skipped += [(file.prefix if file else "") + place for place in skipped]

    def _find_files(self) -> list[DataFile]:
        names = [self._source] if isinstance(self._source, str | os.PathLike) else self._source
        is_paths = isinstance(names, list | tuple) and all(isinstance(name, str | os.PathLike) for name in names)
        if not (is_paths and any(Path(name).expanduser().exists() for name in names)):
            return source_files(self._source, self.wanted, "testing")
        self.name = join_and([os.fspath(name) for name in names])
        files = {file.path.resolve(): file for name in names for file in self._files_at(os.fspath(name))}
        return list(files.values())

    def _files_at(self, name: str) -> list[DataFile]:
        if not (folder := Path(name).expanduser()).is_dir():
            return source_files(name, self.wanted, "testing")
        archives = sorted(folder.rglob("*.eval"), key=lambda path: natural_order(str(path)))
        files = [DataFile(path, name, f"{path.relative_to(folder).as_posix()}, ") for path in archives]
        files = files or source_files(name, self.wanted, "testing")
        # A tool's results and requests lie beside its samples.
        kept = [file for file in files if self._renamed or first_layout(file, self.wanted).is_readable]
        if kept and (others := [file.prefix.rstrip(", ") for file in files if file not in kept]):
            warn(f"Not read in {name}, having no completions or scores: {join_and(others, 8)}.")
        return kept or files

    def _values(self, file: DataFile | None) -> Values:
        if file:
            return rollout_values(file, self.wanted)
        rows = ((record.place, record.value) for record in source_records(self._source, [], self.wanted))
        return plain_rows(rows, self.name)

    def _prepared(self, file: DataFile | None) -> Values:
        """Return a file's rows after the steps that it needs. Most need none, and are then not slowed by any."""
        values = self._values(file)
        first = list(islice(values, 1))
        row, values = with_column_keys(first[0][1]) if first else None, chain(first, values)
        steps: list[Callable[[Iterator[Record]], Iterable[Record]]] = []
        if isinstance(row, dict) and "split" in row:
            where: dict[str, Any] = {"source": self._source, "files": self.files, "wanted": self.wanted}
            steps.append(partial(of_one_split, **where, use="testing"))
        if self._renamed:
            steps.append(partial(map, self._with_users_columns))
        if file and file.path.suffix != ".eval" and file.kind == DELIMITED:
            options: dict[str, Any] = {
                "wanted": self.wanted,
                "columns": self._options.columns,
                "completions": columns.COMPLETION,
            }
            steps.append(partial(normalize_answers, **options))
        if self._options.answers is not None:
            steps.append(partial(map, self._with_answer))
        if not steps:
            return values
        records: Iterator[Record] = (
            file.record(place, row) if file else Record(self.name, place, with_column_keys(row))
            for place, row in values
        )
        for step in steps:
            records = iter(step(records))
        return ((record.place.removeprefix(file.prefix if file else ""), record.value) for record in records)

    def _with_users_columns(self, record: Record) -> Record:
        row = record.value if isinstance(record.value, dict) else {}
        cells = {ours: cell_at(row, theirs) for ours, theirs in self._renamed.items()}
        for ours in (ours for ours, cell in cells.items() if cell is ABSENT):
            if not (ours == "answer" and self._options.answers is not None):
                raise InputError(f"{record.where}: no column {self._renamed[ours]!r}.")
        return replace(record, value=row | {ours: cell for ours, cell in cells.items() if cell is not ABSENT})

    def _with_answer(self, record: Record) -> Record:
        row = record.value if isinstance(record.value, dict) else {}
        pairs = [(name, name) for name in self._answers] + list(
            product(self._answers.keys() & columns.QUESTION, columns.QUESTION)
        )
        if (pair := next((pair for pair in pairs if pair[1] in row), None)) is None:
            raise InputError(
                f"{record.where} shares no column of ids or questions with {name_of(self._options.answers)}."
            )
        found = self._answers[pair[0]].get(str(row[pair[1]]).strip(), {"answer": None})
        return replace(record, value=found | row | {name: found[name] for name in ANSWER_COLUMNS if name in found})

    @cached_property
    def _answers(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The rows of the file of answers, by each column that gives every row a value of its own."""
        named = {ours: theirs for ours, theirs in self._renamed.items() if ours == "answer"}
        records = records_of(self._options.answers, self.wanted, None, None, "testing")
        records = map(self._with_users_answer, records) if named else records
        rows = [record.value for record in normalize_answers(records, self.wanted, named)]
        rows = [row for row in rows if isinstance(row, dict)]
        by_column = {
            column: {str(row[column]).strip(): row for row in rows if row.get(column) is not None}
            for column in ("custom_id", *columns.PROBLEM, "request_id")
        }
        return {column: by_value for column, by_value in by_column.items() if len(by_value) == len(rows) > 0}

    def _with_users_answer(self, record: Record) -> Record:
        if (answer := cell_at(record.value, self._renamed["answer"])) is ABSENT:
            raise InputError(f"{record.where}: no column {self._renamed['answer']!r}.")
        return replace(record, value=record.value | {"answer": answer})
