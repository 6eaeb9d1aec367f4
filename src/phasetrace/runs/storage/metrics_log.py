"""The measurement rows: JSON Lines, a file for each writer, merged on reading.

A measurement counts as finished when all of its rows are there. Each row says how many that is.
"""

import json
import time
import uuid
from pathlib import Path

from phasetrace.errors import warn
from phasetrace.runs.records import Row
from phasetrace.runs.storage.atomic_files import append_lines


class MetricsLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own: Path | None = None
        self._read_to: dict[Path, int] = {}
        self._partial: dict[tuple[Path, str], dict[int, Row]] = {}
        self.finished_rows: dict[str, list[Row]] = {}

    def append(self, key: str, rows: list[Row]) -> None:
        # The time in the name keeps the earliest measurement of a key in force, should two writers both make it.
        self._own = self._own or self._folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:6]}.jsonl"
        append_lines(self._own, [{**row, "key": key, "row": [at, len(rows)]} for at, row in enumerate(rows, 1)])

    def finished(self) -> dict[str, list[Row]]:
        """Rows by key. Each call reads only what was appended since the last."""
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as stream:
                stream.seek(self._read_to.get(path, 0))
                for line in stream:
                    if not self._take(path, line) and not line.endswith(b"\n"):
                        break
                    self._read_to[path] = self._read_to.get(path, 0) + len(line)
        return self.finished_rows

    def _take(self, path: Path, line: bytes) -> bool:
        try:
            row = json.loads(line)
            key, (at, count) = row.pop("key"), row.pop("row")
        except (ValueError, KeyError, TypeError, AttributeError):
            if line.endswith(b"\n") and line.strip():
                warn(f"{path} has a damaged line. Trace again to repeat the measurement that it belonged to.")
            return False
        rows = self._partial.setdefault((path, key), {})
        rows[at] = row
        if len(rows) == count:
            self.finished_rows.setdefault(key, [rows[at] for at in sorted(rows)])
            del self._partial[path, key]
        return True
