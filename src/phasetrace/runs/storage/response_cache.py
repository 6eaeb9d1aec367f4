"""Cache answers that were slow to get, such as those of a server, a judge or a web API."""

import shutil
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from phasetrace.runs.storage.atomic_files import append_lines, read_intact_lines, unique_log_path


class ResponseCache:
    """JSON values by key, appended to a file as they arrive, so that they survive a kill.

    Each writer has a file of its own, and a torn line is skipped. A later value replaces an earlier one.

    Args:
        folder: Where the files are. Without one, the cache lasts only as long as this object.
        only: If given, just these keys are read from the folder.
    """

    def __init__(self, folder: Path | None = None, only: Container[str] | None = None) -> None:
        self._file = unique_log_path(folder) if folder else None
        self._values: dict[str, Any] = {}
        for path in sorted(folder.glob("*.jsonl")) if folder else []:
            pairs = (pair for pair in read_intact_lines(path) if isinstance(pair, list) and len(pair) == 2)
            self._values |= {key: value for key, value in pairs if only is None or key in only}

    def get(self, key: str) -> Any:
        """Return the value of a key, or None if there is none."""
        return self._values.get(key)

    def put_all(self, values: Mapping[str, Any]) -> None:
        """Store several values with one write."""
        self._values |= values
        if self._file and values:
            append_lines(self._file, list(values.items()))

    def discard(self) -> None:
        """Forget every value and delete the folder. Call it once what was made of the answers is stored."""
        self._values = {}
        if self._file:
            shutil.rmtree(self._file.parent, ignore_errors=True)
