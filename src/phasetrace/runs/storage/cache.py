"""Answers that were slow to get, kept in a run as they arrive."""

import json
import shutil
import time
import uuid
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from phasetrace.runs.storage.atomic_files import append_lines


class Cache:
    """Without a folder, it lasts as long as the object. Each writer has its own file; a torn line is skipped.

    A later value takes the place of an earlier one. With `only`, just those keys are read.
    """

    def __init__(self, folder: Path | None = None, only: Container[str] | None = None) -> None:
        self._file = folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:6]}.jsonl" if folder else None
        self._values: dict[str, Any] = {}
        for path in sorted(folder.glob("*.jsonl")) if folder else []:
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, TypeError):
                        key, value = json.loads(line)
                        if only is None or key in only:
                            self._values[key] = value

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def put(self, key: str, value: Any) -> None:
        self.put_all({key: value})

    def put_all(self, values: Mapping[str, Any]) -> None:
        self._values |= values
        if self._file and values:
            append_lines(self._file, list(values.items()))

    def discard(self) -> None:
        """Once what was made of the answers is stored."""
        self._values = {}
        if self._file:
            shutil.rmtree(self._file.parent, ignore_errors=True)
