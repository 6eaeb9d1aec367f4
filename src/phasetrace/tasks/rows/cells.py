"""Finding a question or an answer in a data set's row, under any of the names that its column usually has."""

import re
from collections.abc import Mapping
from typing import Any

from phasetrace.console import join_and
from phasetrace.data.formats.text_files import replace_surrogates
from phasetrace.data.records import Record
from phasetrace.errors import InputError

QUESTION_COLUMNS = ("question", "problem", "prompt")
# Columns whose names say that they hold the right answer, and not a model's.
RIGHT_ANSWER_COLUMNS = (
    *("correct_answer", "ground_truth", "gold", "gt", "gts", "expected", "golden_answers"),
    *(f"{word}_answer" for word in ("gold", "golden", "gt", "expected", "reference", "true", "right", "ground_truth")),
)
_MAYBE_RIGHT_COLUMNS = ("target", "reference", "final_answer", "label")
# In order of preference. `label` comes last, since it as often holds a topic or a verdict.
ANSWER_COLUMNS = ("answer", "answers", "answerkey", *RIGHT_ANSWER_COLUMNS, *_MAYBE_RIGHT_COLUMNS)
WHOLE_FLOAT = re.compile(r"-?\d+\.0+")


def row_of(record: Record) -> Mapping[str, Any]:
    """Return a record's cells by column, and refuse a record that is a bare value."""
    if not isinstance(record.value, Mapping):
        raise InputError(f"{record.where}: expected named columns. Use JSONL, JSON, CSV, Parquet or Arrow.")
    return record.value


def find_cell(record: Record, names: tuple[str, ...]) -> tuple[str, Any]:
    """Return the name and the value of the first of these columns that a record has. Having none is an error."""
    row = row_of(record)
    if name := next((name for name in names if name in row), None):
        return name, row[name]
    present = join_and([repr(key[:40]) for key in row], 12) or "no columns"
    raise InputError(
        f"{record.where}: no column {names[0]!r}. It has {present}. Name the right one with `columns` or --column."
    )


def cell_text(record: Record, name: str, value: Any) -> str:
    """Return the value of the column `name` as text, and refuse one that is empty, null, a list or an object."""
    if isinstance(value, str | int | float) and value == value and str(value).strip():
        return replace_surrogates(str(value))
    fault = "empty" if isinstance(value, str) else "not one value" if isinstance(value, list | Mapping) else "null"
    raise InputError(f"{record.where}: {name} is {fault}. Mend or remove it.")


def find_text(record: Record, names: tuple[str, ...]) -> str:
    """Return the text in the first of these columns that a record has."""
    return cell_text(record, *find_cell(record, names))
