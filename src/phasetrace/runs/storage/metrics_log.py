"""Store the rows of measurements as JSON Lines, in a file for each writer, and merge them on reading.

A measurement counts as finished when all of its rows are there. Each row says how many that is. A line that says
there are none withdraws the measurement.
"""

import json
from pathlib import Path

from phasetrace.errors import warn
from phasetrace.runs.records import Row
from phasetrace.runs.storage.atomic_files import append_lines, unique_log_path


class MetricsLog:
    """A run's `metrics` folder, to which several processes may append at once.

    Attributes:
        finished_rows: What the last call of `finished` returned.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Path | None = None
        self._offsets: dict[Path, int] = {}
        self._partial: dict[tuple[Path, str], dict[int, Row]] = {}
        self.finished_rows: dict[str, list[Row]] = {}

    def append(self, key: str, rows: list[Row]) -> None:
        """Write all the rows of the measurement with this key."""
        # The time in the name keeps the earliest measurement of a key in force, should two writers both make it.
        self._file = self._file or unique_log_path(self._folder)
        lines = [{**row, "key": key, "row": [number, len(rows)]} for number, row in enumerate(rows, 1)]
        append_lines(self._file, lines)

    def withdraw(self, key: str) -> None:
        """Mark a measurement as unfinished again, so that a new one can take its place."""
        self._file = self._file or unique_log_path(self._folder)
        append_lines(self._file, [{"key": key, "row": [0, 0]}])

    def finished(self) -> dict[str, list[Row]]:
        """Return the rows of each finished measurement by key. A call reads only what is new since the last."""
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as stream:
                stream.seek(self._offsets.get(path, 0))
                for line in stream:
                    if not self._read_line(path, line) and not line.endswith(b"\n"):
                        break
                    self._offsets[path] = self._offsets.get(path, 0) + len(line)
        return self.finished_rows

    def _read_line(self, path: Path, line: bytes) -> bool:
        """Add a line's row to its measurement. Return False if the line is damaged or not yet complete."""
        try:
            row = json.loads(line)
            key, (number, count) = row.pop("key"), row.pop("row")
        except (ValueError, KeyError, TypeError, AttributeError):
            if line.endswith(b"\n") and line.strip():
                warn(f"{path} has a damaged line. Trace again to repeat the measurement that it belonged to.")
            return False
        if not count:
            self.finished_rows.pop(key, None)
            return True
        rows = self._partial.setdefault((path, key), {})
        rows[number] = row
        if len(rows) == count:
            self.finished_rows.setdefault(key, [rows[number] for number in sorted(rows)])
            del self._partial[path, key]
        return True
