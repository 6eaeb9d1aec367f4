"""Read a TOML file of settings, and apply the `--set` overrides from the command line."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from phasetrace.data.formats.json_values import is_too_deep
from phasetrace.data.formats.text_files import read_lines
from phasetrace.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20


def read_toml(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the table in a TOML file, after `apply_overrides`."""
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
    if is_too_deep(apply_overrides(table, overrides), MAX_DEPTH):
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep.")
    return table


def apply_overrides(table: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Change `table` in place and return it. An override is `key=value` or `table.key=value`; `key=` removes a key."""
    for override in overrides:
        _apply(table, override)
    return table


def _apply(table: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *parents, name = (part.strip() for part in key.split("."))
    if not equals or not all([*parents, name]):
        raise InputError(f"--set takes key=value, as in objective.p_long=0.05; not {override!r:.80}.")
    for parent in parents:
        if not isinstance(table.get(parent, {}), dict | bool):
            raise InputError(f"--set {key}: {parent} is a single value, not a table.")
        table[parent] = table[parent] if isinstance(table.get(parent), dict) else {}
        table = table[parent]
    if not text.strip():
        if table.pop(name, None) is None:
            raise InputError(f"--set {override} would remove {key}, which is not set.")
        return
    try:
        table[name] = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell has already taken the quotes off a string.
        table[name] = text
