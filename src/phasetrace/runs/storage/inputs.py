"""Copies of what a run's measures read, so that the run does not depend on the originals."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from phasetrace.runs.lineage import series_in_training, tasks_carried, trainings_behind
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run, edit_manifest, read_manifest, training_of
from phasetrace.runs.storage.atomic_files import write_file


class NotStreamed(Exception):
    """An input would have to be streamed from the hub, which a dry run does not do."""


class Inputs:
    """Stored under the request that produced them. `run` is None where there is none yet, as in a first dry run.

    `trainings` are those that led to the models at hand. What the run lacks is taken from the first that has it.
    """

    def __init__(self, run: Run | None, trainings: Sequence[Run] = (), *, may_stream: bool = True) -> None:
        self.trainings = list(trainings)
        # The record of the task that this very command trains on, if it does.
        self.task_in_training: Mapping[str, Any] | None = None
        # What checkpoints that were copied out of their runs say of the tasks that they were trained on.
        self.tasks_carried: list[dict[str, Any]] = []
        # Whether the training at hand, or else the nearest one behind it, put its problems in the chat template.
        self.chat = any(training_of(one).get("chat") for one in self.trainings[:1])
        self.may_stream = may_stream
        self.measure = ""
        self._run = run
        self._pending: dict[str, tuple[bytes, Mapping[str, Any]]] = {}
        self._waiting: list[Callable[[Run], object]] = []

    @classmethod
    def behind(cls, run: Run | None, checkpoints: Sequence[Checkpoint], *, may_stream: bool = True) -> "Inputs":
        """With all that is known of the trainings that led to these checkpoints."""
        inputs = cls(run, trainings_behind(checkpoints), may_stream=may_stream)
        inputs.tasks_carried = tasks_carried(checkpoints)
        return inputs

    def of(self, measure: str) -> "Inputs":
        """The same store, for the measure that has this name in the run."""
        view = copy.copy(self)
        view.measure = measure
        return view

    def get(self, request: str) -> tuple[bytes, dict[str, Any]] | None:
        if request in self._pending:
            return self._pending[request][0], dict(self._pending[request][1])
        if self._run and (found := _read(self._run, read_manifest(self._run)["inputs"].get(request))):
            return found
        for training in self.trainings:
            if found := _read(training, _read_in_training(training).get(request)):
                return found
        return None

    def in_trainings(self, request: str) -> list[bytes]:
        """From each training that has it, and from this command if it is a training itself."""
        found = [_read(training, _read_in_training(training).get(request)) for training in self.trainings]
        return [content for content, _ in filter(None, [*found, self._pending.get(request)])]

    def settings_in_training(self) -> Mapping[str, Any]:
        """This measure's settings in the training whose probe it has. Empty if its probe is from no training."""
        request = f"{self.measure} probe"
        own = read_manifest(self._run)["inputs"].get(request) if self._run else None
        for training in self.trainings:
            probe = _read_in_training(training).get(request)
            if probe and (own or probe)["file"] == probe["file"]:
                return next((one.settings for one in series_in_training(training) if one.measure == self.measure), {})
        return {}

    def put(self, request: str, content: bytes, about: Mapping[str, Any]) -> None:
        """Nothing is written until `save`, so that a call that turns out wrong leaves no trace."""
        self._pending[request] = content, about

    def once_saved(self, work: Callable[[Run], object]) -> None:
        """Work that needs a run to keep its results in. It is done before any model is measured."""
        self._waiting.append(work)

    def save(self, run: Run) -> None:
        with edit_manifest(run) as stored:
            for request, (content, about) in self._pending.items():
                name = _file_name(content)
                if not (run.path / name).is_file() or (run.path / name).read_bytes() != content:
                    write_file(run.path / name, content)
                stored["inputs"][request] = {**about, "file": name}
        while self._waiting:
            self._waiting.pop(0)(run)


def _read_in_training(run: Run) -> Mapping[str, Any]:
    """A later command may have given the run another probe, so a training notes those that it began with."""
    return dict(training_of(run).get("inputs", read_manifest(run)["inputs"]))


def _read(run: Run, about: dict[str, Any] | None) -> tuple[bytes, dict[str, Any]] | None:
    if about is None or not (path := run.path / about["file"]).is_file():
        return None
    content = path.read_bytes()
    return (content, about) if _file_name(content) == about["file"] else None


def _file_name(content: bytes) -> str:
    return f"inputs/{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
