"""Copies of what a run's measures read, so that the run does not depend on the originals."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from phasetrace.runs.files import write_file
from phasetrace.runs.run import Run, editing, manifest


class NotStreamed(Exception):
    """An input would have to be streamed from the hub, which a dry run does not do."""


class Inputs:
    """Stored under the request that produced them. `run` is None where there is none yet, as in a first dry run."""

    def __init__(self, run: Run | None, *, may_stream: bool = True) -> None:
        self.may_stream = may_stream
        self.measure = ""
        self._run = run
        self._pending: dict[str, tuple[bytes, Mapping[str, Any]]] = {}
        self._waiting: list[Callable[[Run], object]] = []

    def of(self, measure: str) -> "Inputs":
        """The same store, for the measure that has this name in the run."""
        view = copy.copy(self)
        view.measure = measure
        return view

    def get(self, request: str) -> tuple[bytes, dict[str, Any]] | None:
        about = manifest(self._run)["inputs"].get(request) if self._run else None
        if self._run is None or about is None or not (path := self._run.path / about["file"]).is_file():
            return None
        content = path.read_bytes()
        return (content, about) if _file_name(content) == about["file"] else None

    def put(self, request: str, content: bytes, about: Mapping[str, Any]) -> None:
        """Nothing is written until `save`, so that a call that turns out wrong leaves no trace."""
        self._pending[request] = content, about

    def once_saved(self, work: Callable[[Run], object]) -> None:
        """Work that needs a run to keep its results in. It is done before any model is measured."""
        self._waiting.append(work)

    def save(self, run: Run) -> None:
        with editing(run) as stored:
            for request, (content, about) in self._pending.items():
                name = _file_name(content)
                if not (run.path / name).is_file() or (run.path / name).read_bytes() != content:
                    write_file(run.path / name, content)
                stored["inputs"][request] = {**about, "file": name}
        while self._waiting:
            self._waiting.pop(0)(run)


def _file_name(content: bytes) -> str:
    return f"inputs/{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
