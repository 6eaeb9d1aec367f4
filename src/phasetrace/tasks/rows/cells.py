"""The cells of a benchmark's row, under the names that they usually have."""

import re
from collections.abc import Mapping
from typing import Any

from phasetrace.console import listed
from phasetrace.data.probes import whole_characters
from phasetrace.data.records import Record
from phasetrace.errors import InputError

QUESTIONS = ("question", "problem", "prompt")
SAID_TO_BE_RIGHT = (
    *("correct_answer", "ground_truth", "gold", "gt", "expected", "golden_answers"),
    *(f"{word}_answer" for word in ("gold", "golden", "gt", "expected", "reference", "true", "right", "ground_truth")),
)
# `label` comes last, since it as often holds a topic or a verdict.
ANSWERS = ("answer", "answers", "answerkey", *SAID_TO_BE_RIGHT, "target", "reference", "final_answer", "label")
WHOLE_FLOAT = re.compile(r"-?\d+\.0+")


def row_of(record: Record) -> Mapping[str, Any]:
    if not isinstance(record.value, Mapping):
        raise InputError(f"{record.where}: expected named columns. Use JSONL, JSON, CSV, Parquet or Arrow.")
    return record.value


def cell_of(record: Record, names: tuple[str, ...]) -> tuple[str, Any]:
    row = row_of(record)
    if name := next((name for name in names if name in row), None):
        return name, row[name]
    found = listed([repr(key[:40]) for key in row], 12) or "no columns"
    raise InputError(
        f"{record.where}: no column {names[0]!r}. It has {found}. Name the right one with `columns` or --column."
    )


def scalar(record: Record, name: str, value: Any) -> str:
    if isinstance(value, str | int | float) and value == value and str(value).strip():
        return whole_characters(str(value))
    shown = "empty" if isinstance(value, str) else "not one value" if isinstance(value, list | Mapping) else "null"
    raise InputError(f"{record.where}: {name} is {shown}. Mend or remove it.")
