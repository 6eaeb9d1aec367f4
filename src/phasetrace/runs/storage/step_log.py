"""Store a training's log, with one line of JSON for each step."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from phasetrace.runs.storage.atomic_files import append_lines, read_intact_lines, write_file

Step = dict[str, Any]

# The entries of a step that count progress. All others are metrics.
AXES = ("step", "sequences", "tokens")
_FILE, _EARLIER = "steps.jsonl", "earlier"


def append_steps(run: Path, steps: list[Step], *, durable: bool = True) -> None:
    """Add steps to the log in this run folder. `durable` is as in `append_lines`."""
    if steps:
        append_lines(run / _FILE, steps, durable=durable)


def read_steps(run: Path) -> list[Step]:
    """Return the steps in the log, or none if the run is no training."""
    return _steps_in(run / _FILE)


def read_new_steps(run: Path, offset: int) -> tuple[list[Step], int]:
    """Return the steps whose lines are whole from this byte of the log on, and the byte at which those end."""
    steps = []
    with suppress(FileNotFoundError), (run / _FILE).open("rb") as lines:
        lines.seek(offset)
        for line in takewhile(lambda line: line.endswith(b"\n"), lines):
            offset += len(line)
            with suppress(ValueError):
                steps.append(json.loads(line))
    return [step for step in steps if isinstance(step, dict) and "step" in step], offset


def log_identity(run: Path) -> tuple[int, int] | None:
    """Return what changes whenever the log is written anew. An offset into the log holds while this stays the same."""
    with suppress(FileNotFoundError):
        return (run / _FILE).stat().st_ino, len(list((run / _EARLIER).glob("steps-*.jsonl")))
    return None


def read_earlier_steps(run: Path) -> list[list[Step]]:
    """Return the steps that each call of `rewind_steps` took out of the log, oldest first."""
    return [_steps_in(path) for path in sorted((run / _EARLIER).glob("steps-*.jsonl"))]


def rewind_steps(run: Path, last: int) -> None:
    """Move the steps after `last` out of the log, to a file of their own."""
    if (run / _FILE).is_file():
        steps, earlier = read_steps(run), read_earlier_steps(run)
        # A kill between the two writes leaves them in both files.
        if (later := [step for step in steps if step["step"] > last]) and later not in earlier[-1:]:
            _write(run / _EARLIER / f"steps-{len(earlier) + 1:06}.jsonl", later)
        _write(run / _FILE, [step for step in steps if step["step"] <= last])


def _steps_in(path: Path) -> list[Step]:
    # A line that a kill tore is written again when the training resumes.
    steps = read_intact_lines(path) if path.is_file() else ()
    return [step for step in steps if isinstance(step, dict) and "step" in step]


def _write(path: Path, steps: list[Step]) -> None:
    write_file(path, "".join(json.dumps(step) + "\n" for step in steps).encode())


def means_of(steps: Sequence[Step]) -> dict[str, tuple[float, int]]:
    """Return for each logged metric its mean over these steps, and the number of steps that have it."""
    values: dict[str, list[float]] = {}
    for step in steps:
        for name, value in step.items():
            if name not in AXES and isinstance(value, int | float):
                values.setdefault(name, []).append(value)
    return {name: (sum(logged) / len(logged), len(logged)) for name, logged in values.items()}
