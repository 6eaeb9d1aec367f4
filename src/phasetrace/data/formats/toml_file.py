"""A TOML file of settings, with changes from the command line."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from phasetrace.data.formats.text_files import read_lines
from phasetrace.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20


def read_toml(path: Path, changes: Sequence[str] = ()) -> dict[str, Any]:
    """A change is `key=value` or `table.key=value`. An empty value removes the key."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. The project's examples folder has some to start from.")
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise InputError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters for settings.")
    try:
        table = tomllib.loads("".join(lines))
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid TOML: {reason}.") from None
    changed(table, changes)
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        holders = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [inner for holder in holders for inner in holder]
    if level:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep.")
    return table


def changed(table: dict[str, Any], changes: Sequence[str]) -> dict[str, Any]:
    for change in changes:
        _apply(table, change)
    return table


def _apply(table: dict[str, Any], change: str) -> None:
    key, equals, text = change.partition("=")
    *parents, name = (part.strip() for part in key.split("."))
    if not equals or not all([*parents, name]):
        raise InputError(f"--set takes key=value, as in objective.p_long=0.05; not {change!r:.80}.")
    for parent in parents:
        if not isinstance(table.get(parent, {}), dict | bool):
            raise InputError(f"--set {key}: {parent} is a single value, not a table.")
        table[parent] = table[parent] if isinstance(table.get(parent), dict) else {}
        table = table[parent]
    if not text.strip():
        if table.pop(name, None) is None:
            raise InputError(f"--set {change} would remove {key}, which is not set.")
        return
    try:
        table[name] = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell has already taken the quotes off a string.
        table[name] = text
