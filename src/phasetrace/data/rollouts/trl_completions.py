"""Read the tables that TRL's trainers save with `log_completions`, which have a column for each reward function."""

import re
from collections.abc import Iterable
from typing import Any

from phasetrace.data.formats.number_parsing import is_missing, looks_numeric, parse_number

_OF_CORRECTNESS = re.compile(r"correct|accura|(?<![a-z])acc(?![a-z])|answer|verif|exact", re.IGNORECASE)
_OF_FORM = re.compile(r"format|tag|xml|len|brief|repetition", re.IGNORECASE)
_NO_REWARD = re.compile(
    r"step|prompt|completion|advantage|answer|solution|gts?|ground_truth|target|level|idx|index|(\w+_)?id"
)


def matches(row: dict[str, Any]) -> bool:
    """Return whether a row has TRL's columns."""
    return {"step", "prompt", "completion", "advantage"} <= row.keys() and "reward" not in row


def flatten(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row with the sum of its rewards, and as `correct` that of those which check the answer.

    The table does not hold the rewards' weights, so each counts once.
    """
    rewards = {
        name: None if is_missing(cell) else parse_number(cell, "," if "," in str(cell) else ".")
        for name, cell in row.items()
        if not _NO_REWARD.fullmatch(name) and (is_missing(cell) or looks_numeric(str(cell)))
    }
    of_content = [name for name in rewards if not _OF_FORM.search(name)]
    checks = list(filter(_OF_CORRECTNESS.search, of_content)) or of_content

    def total(names: Iterable[str]) -> float | None:
        values = [value for name in names if (value := rewards[name]) is not None]
        return sum(values) if values else None

    return ({"correct": total(checks)} if checks else {}) | row | {"reward": total(rewards)}
