"""Read scores over training that another program logged: a table, or a transformers Trainer's state."""

import math
from dataclasses import dataclass
from pathlib import Path

from phasetrace.console import join_and
from phasetrace.data.formats.json_values import read_json_values
from phasetrace.data.formats.number_parsing import (
    decimal_mark,
    is_missing,
    looks_numeric,
    mark_beside_grouping,
    parse_number,
)
from phasetrace.data.records import Record, files_of, quoted_columns, records_in
from phasetrace.data.size_limits import check_size
from phasetrace.errors import InputError, warn

MAX_ROWS = 2_000_000
TRAINER_STATE = "trainer_state.json"

_SPELLINGS = {
    "step": ("step", "steps", "global_step", "_step", "train/global_step", "training_step", "iteration"),
    "tokens": ("tokens", "tokens_seen", "num_tokens", "num_input_tokens_seen", "training_tokens"),
    "rankme": ("rankme", "rank_me"),
    "alpha": ("alpha", "alpha_req", "alphareq", "α", "α_req"),
}
_ALIASES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_AXES = ("step", "tokens")
BOOKKEEPING = ("epoch", "learning_rate", "runtime", "per_second", "total_flos", "train_loss", "_time")


@dataclass(frozen=True)
class ScoreRow:
    """The scores at one step or token count, by name. `place` is where the row is in its file."""

    place: str
    stage: str | None
    step: float | None
    tokens: float | None
    values: dict[str, float]


def read_table(path: Path, *, required: tuple[str, ...] = ()) -> list[ScoreRow]:
    """Read a table with a step or tokens column, the `required` columns, and any other numeric ones.

    Empty cells are left out of each row's `values`.
    """
    records = _records(path)
    columns = list(dict.fromkeys(key for record in records for key in record.value))
    if not any(axis in columns for axis in _AXES) or any(name not in columns for name in required):
        needs = join_and(["a step or tokens column", *(f"a {name} column" for name in required)])
        raise InputError(f"{path} needs {needs}. It has {quoted_columns(columns) or 'no rows'}.")
    numeric = [key for key in columns if key in _SPELLINGS or (key != "stage" and _mostly_numbers(records, key))]
    if "rankme" in required:
        numeric = [key for key in numeric if key in _SPELLINGS]
    shared = decimal_mark(record.value.get(key) for record in records for key in numeric)
    shared = shared or mark_beside_grouping(record.value.get("step") for record in records)
    marks = {key: decimal_mark(record.value.get(key) for record in records) or shared for key in numeric}
    rows = [row for record in records if (row := _row(record, marks))]
    if not rows:
        raise InputError(f"{path} has no row with a step or a token count.")
    return rows


def read_trainer_state(path: Path) -> list[ScoreRow]:
    """Read the losses and scores in a Trainer's trainer_state.json, without its timings and schedule."""
    state = next((value for _, value in read_json_values(path)), None)
    history = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(history, list):
        raise InputError(f"{path} has no log_history, so it is not a Trainer's state.")
    rows = []
    for number, entry in enumerate(history, 1):
        values = {
            _ALIASES.get(str(key), str(key)): float(value)
            for key, value in (entry.items() if isinstance(entry, dict) else ())
            if type(value) in (int, float) and math.isfinite(value) and not key.endswith(BOOKKEEPING)
        }
        if "step" in values:
            rows.append(ScoreRow(f"entry {number}", None, values.pop("step"), values.pop("tokens", 0) or None, values))
    if history and not rows:
        raise InputError(f"{path}: no entry of its log_history has a number for its step.")
    return rows


def read_scores(path: Path) -> list[ScoreRow]:
    """Read a Trainer's state or a table of scores, according to the file's name."""
    return read_trainer_state(path) if "trainer_state" in path.name else read_table(path)


def _records(path: Path) -> list[Record]:
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    records: list[Record] = []
    files = files_of(str(path), "corpus", needs_columns=True)
    check_size(files, _ALIASES, MAX_ROWS, "Keep fewer steps.")
    for record in records_in(files, _ALIASES):
        if not isinstance(record.value, dict):
            raise InputError(f"{record.where}: expected named columns. Use CSV, JSON, JSONL or Parquet.")
        row = {_ALIASES.get(key, key): record.value.get(_ALIASES.get(key), cell) for key, cell in record.value.items()}
        records.append(Record(record.source, record.place, row))
    return records


def _mostly_numbers(records: list[Record], key: str) -> bool:
    cells = [record.value[key] for record in records[:1000] if not is_missing(record.value.get(key))]
    return 2 * sum(looks_numeric(str(cell).removesuffix("%")) for cell in cells) >= len(cells)


def _row(record: Record, marks: dict[str, str | None]) -> ScoreRow | None:
    """Parse the columns in `marks`, each with its decimal mark. Return None, with a warning, if there is no step."""
    cells = {key: record.value[key] for key in marks if not is_missing(record.value.get(key))}
    position = "".join(str(cells.get(axis, "")) for axis in _AXES)
    if not any(character.isdigit() for character in position) or (len(cells) == 1 and not looks_numeric(position)):
        warn(f"{record.where}: no step or token count, so the row is left out.")
        return None
    values = {}
    for key, cell in cells.items():
        try:
            values[key] = parse_number(cell, marks[key], count=key in _AXES)
            if not math.isfinite(values[key]) or (key in _AXES and values[key] < 0):
                raise ValueError(f"{cell!r} is out of range")
        except (ValueError, OverflowError) as error:
            raise InputError(f"{record.where}, column {key}: {error}.") from None
    stage = None if is_missing(record.value.get("stage")) else str(record.value["stage"]).strip()
    return ScoreRow(record.place, stage, values.pop("step", None), values.pop("tokens", None), values)
