"""Store copies of what a run's measures read, so that the run does not depend on the originals."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from phasetrace.runs.lineage import ancestor_trainings, series_in_training, tasks_saved_with
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import write_file
from phasetrace.runs.storage.manifest import edit_manifest, read_manifest, training_of


class NotStreamed(Exception):
    """An input would have to be streamed from the hub, which a dry run does not do."""


class Inputs:
    """The stored inputs of a run, such as its probes, which a measure's `prepare` reads and adds to.

    Each input is kept under a request, a string that says what it is for. What the run lacks is taken from the first of
    the trainings that has it.

    Args:
        run: The run, or None if there is none yet, as in a first dry run.
        trainings: The trainings that led to the models at hand, nearest first.
        may_stream: Whether an input may be streamed from the hub.

    Attributes:
        measure: The name in the run of the measure that is being prepared.
        measures: All the measures that are being prepared, by their name.
        chat: Whether the training at hand, or else the nearest one behind it, put its problems in the chat template.
        task_in_training: The description of the task that this very command trains on, if it does.
        tasks_carried: The tasks that were saved with checkpoints which have been copied out of their runs.
    """

    def __init__(self, run: Run | None, trainings: Sequence[Run] = (), *, may_stream: bool = True) -> None:
        self.trainings = list(trainings)
        self.task_in_training: Mapping[str, Any] | None = None
        self.tasks_carried: list[dict[str, Any]] = []
        self.chat = any(training_of(training).get("chat") for training in self.trainings[:1])
        self.may_stream = may_stream
        self.measure = ""
        self.measures: dict[str, Any] = {}
        self._run = run
        self._pending: dict[str, tuple[bytes, Mapping[str, Any]]] = {}
        self._callbacks: list[Callable[[Run], object]] = []

    @classmethod
    def for_checkpoints(cls, run: Run | None, checkpoints: Sequence[Checkpoint], *, may_stream: bool = True) -> Self:
        """Return a run's inputs, with all that is known of the trainings that led to these checkpoints."""
        inputs = cls(run, ancestor_trainings(checkpoints), may_stream=may_stream)
        inputs.tasks_carried = tasks_saved_with(checkpoints)
        return inputs

    def of(self, measure: str) -> Self:
        """Return a view of the same inputs for the measure that has this name in the run."""
        view = copy.copy(self)
        view.measure = measure
        return view

    def get(self, request: str) -> tuple[bytes, dict[str, Any]] | None:
        """Return the content and the description of the input under this request, or None if there is none."""
        if request in self._pending:
            return self._pending[request][0], dict(self._pending[request][1])
        if self._run and (stored := _read(self._run, read_manifest(self._run)["inputs"].get(request))):
            return stored
        for training in self.trainings:
            if stored := _read(training, _inputs_in_training(training).get(request)):
                return stored
        return None

    def get_from_trainings(self, request: str) -> list[bytes]:
        """Return an input's content from each training that has it, and from this command if it trains."""
        stored = [_read(training, _inputs_in_training(training).get(request)) for training in self.trainings]
        return [content for content, _ in filter(None, [*stored, self._pending.get(request)])]

    def settings_in_training(self) -> Mapping[str, Any]:
        """Return this measure's settings in the training that its probe is from, or none otherwise."""
        request = f"{self.measure} probe"
        current = read_manifest(self._run)["inputs"].get(request) if self._run else None
        for training in self.trainings:
            probe = _inputs_in_training(training).get(request)
            if probe and (current or probe)["file"] == probe["file"]:
                by_measure = {series.measure: series.settings for series in series_in_training(training)}
                return by_measure.get(self.measure, {})
        return {}

    def put(self, request: str, content: bytes, about: Mapping[str, Any]) -> None:
        """Add an input with its description. Only `save` writes it, so that a call that fails leaves no trace."""
        self._pending[request] = content, about

    def after_save(self, work: Callable[[Run], object]) -> None:
        """Register work that needs a run to keep its results in. `save` calls it, before any model is measured."""
        self._callbacks.append(work)

    def save(self, run: Run) -> None:
        """Write the inputs that were added to the run, then call the work that `after_save` registered."""
        with edit_manifest(run) as manifest:
            for request, (content, about) in self._pending.items():
                name = _file_name(content)
                if not (run.path / name).is_file() or (run.path / name).read_bytes() != content:
                    write_file(run.path / name, content)
                manifest["inputs"][request] = {**about, "file": name}
        while self._callbacks:
            self._callbacks.pop(0)(run)


def _inputs_in_training(run: Run) -> Mapping[str, Any]:
    """Return the descriptions of the inputs that a training began with, by request.

    A later command may have given its run another probe.
    """
    return dict(training_of(run).get("inputs", read_manifest(run)["inputs"]))


def _read(run: Run, about: dict[str, Any] | None) -> tuple[bytes, dict[str, Any]] | None:
    """Return an input's content with its description, or None if its file is missing or has been changed."""
    if about is None or not (path := run.path / about["file"]).is_file():
        return None
    content = path.read_bytes()
    return (content, about) if _file_name(content) == about["file"] else None


def _file_name(content: bytes) -> str:
    return f"inputs/{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
