"""Read the tables that TRL's trainers save with `log_completions`, which have a column for each reward function."""

import re
from typing import Any

from phasetrace.data.formats.number_parsing import is_missing, looks_numeric, parse_number

_OF_CORRECTNESS = re.compile(r"correct|accura|(?<![a-z])acc(?![a-z])|answer|verif|exact", re.IGNORECASE)
_OF_FORM = re.compile(r"format|tag|len", re.IGNORECASE)


def matches(row: dict[str, Any]) -> bool:
    """Return whether a row has TRL's columns."""
    return {"step", "prompt", "completion", "advantage"} <= row.keys() and "reward" not in row


def flatten(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row with the sum of its rewards, and as `correct` the one whose name says that it checks the answer.

    The table does not hold the rewards' weights, so each counts once.
    """
    others = {name: cell for name, cell in row.items() if name not in ("step", "prompt", "completion", "advantage")}
    numbers = {
        name: cell
        for name, cell in others.items()
        if name not in ("answer", "solution") and (cell is None or isinstance(cell, float) or _is_number_text(cell))
    }
    rewards = [
        parse_number(cell, "," if "," in str(cell) else ".") for cell in numbers.values() if not is_missing(cell)
    ]
    checks = [name for name in numbers if _OF_CORRECTNESS.search(name) and not _OF_FORM.search(name)]
    correct = {"correct": numbers[checks[0]]} if len(checks) == 1 else {}
    return correct | row | {"reward": sum(rewards) if rewards else None}


def _is_number_text(cell: Any) -> bool:
    return isinstance(cell, str) and (looks_numeric(cell) or is_missing(cell))
