"""Write rows as CSV, JSON, JSON Lines or Parquet."""

import codecs
import csv
import json
import os
import textwrap
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

from phasetrace.data.formats.file_kinds import output_table_kind
from phasetrace.errors import InputError, first_line
from phasetrace.outputs.output_file import OutputFile
from phasetrace.runs.records import COLUMNS, Row, number_types
from phasetrace.spreadsheets import escape_cell

FORMATS = ("csv", "json", "jsonl", "parquet")
_ROWS_AT_ONCE = 10_000


def export_rows(
    rows: Sequence[Row], out: str | os.PathLike[str], *, format: str | None = None, force: bool = False
) -> Path:
    """Write rows to a file, which may replace an earlier export but never a part of a run, a model or an index.

    Args:
        rows: Dictionaries with the same keys, such as those of `run.rows()`.
        out: The file to write.
        format: `csv`, `json`, `jsonl` or `parquet`. By default it is the file's extension, or `csv` if there is none.
        force: Whether to replace a file that is not an earlier, unedited export.

    Returns:
        The path of the file.
    """
    return write_table(rows, OutputFile(out, "rows", force=force), format)


def table_format(path: Path, format: str | None = None) -> str:
    """Return the format to write: the given one, or else the file's extension, or else `csv`."""
    if (format := format or path.suffix.lower().lstrip(".") or "csv") not in FORMATS:
        raise InputError(f"There is no export format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    return format


def write_table(rows: Sequence[Row], target: OutputFile, format: str | None = None) -> Path:
    """Write rows to an output file, and return its path."""
    format = table_format(target.path, format)
    with target.open_for_writing() as stream:
        write_rows(rows, stream, format)
    return target.path


def write_rows(rows: Sequence[Row], stream: IO[bytes], format: str) -> None:
    """Write rows to a binary stream. The first row's keys are the columns."""
    columns, text = list(rows[0] if rows else COLUMNS), codecs.getwriter("utf-8")(stream)
    if format == "parquet":
        _write_parquet(rows, columns, stream)
    elif format == "csv":
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(_csv_cell, columns))
        writer.writerows([_csv_cell(row[column]) for column in columns] for row in rows)
    elif format == "jsonl":
        for row in rows:
            text.write(json.dumps(row) + "\n")
    else:
        for index, row in enumerate(rows):
            text.write((",\n" if index else "[\n") + textwrap.indent(json.dumps(row, indent=1), " "))
        text.write("\n]\n" if rows else "[]\n")


def _csv_cell(value: Any) -> Any:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return escape_cell(text) if isinstance(text, str) else text


def _write_parquet(rows: Sequence[Row], columns: list[str], stream: IO[bytes]) -> None:
    import pyarrow.parquet

    # Rows that are in memory already go in one piece, so that every value has a say in its column's type.
    remaining, size = iter(rows), len(rows) if isinstance(rows, list) else _ROWS_AT_ONCE
    try:
        batch = list(islice(remaining, size))
        types = {name: pyarrow.array([row.get(name) for row in batch]).type for name in columns}
        # Verdicts carry their user's own columns, whose `step` or `value` may be anything.
        known = {} if output_table_kind(columns) == "verdicts" else number_types(batch) | {"stale": "bool"}
        schema = pyarrow.schema(
            (name, known.get(name, "string") if kind == "null" or name in known else kind)
            for name, kind in types.items()
        )
        with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
            while batch:
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))
                batch = list(islice(remaining, size))
    except UnicodeError:
        raise InputError("A text holds half of a character, which Parquet cannot store. Write JSON instead.") from None
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError, OverflowError) as error:
        raise InputError(
            f"A column has values that Parquet cannot store together ({first_line(error)}). Write JSON instead."
        ) from None
