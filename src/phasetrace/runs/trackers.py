"""Write curves to TensorBoard and to Weights & Biases."""

import re
import time
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from phasetrace.errors import InputError
from phasetrace.folder_kinds import refuse_protected_path
from phasetrace.runs.records import digest
from phasetrace.runs.storage.atomic_files import explain_write_errors


class TrackerPoint(NamedTuple):
    """One value of the curve named `tag`, at one step of a stage."""

    stage: str
    step: int
    tag: str
    value: float


class Tracker(Protocol):
    """An experiment tracker that curves can be written to.

    Attributes:
        in_order: Whether points must arrive in order, because an earlier one makes it drop a curve's later points.
    """

    in_order: bool

    def start(self) -> None:
        """Begin anew, with no points."""

    def write(self, points: Sequence[TrackerPoint]) -> None:
        """Add points, which are sorted by stage and step."""

    def close(self) -> None:
        """Finish writing. It does nothing if nothing is open."""


def make_tracker(name: str, run: Path) -> Tracker:
    """Return the tracker that a name such as `wandb:PROJECT` stands for, to hold the curves of this run."""
    kind, _, place = name.partition(":") if isinstance(name, str) else ("", "", "")
    if kind not in ("tensorboard", "wandb"):
        raise InputError(f"A tracker is tensorboard, tensorboard:DIR, wandb or wandb:PROJECT; not {name!r:.60}.")
    if not find_spec(kind):
        raise InputError(f"{kind} is not installed. Run: pip install {kind}")
    if kind == "wandb":
        return _WeightsAndBiases(run, place or None)
    if place:
        refuse_protected_path(Path(place).expanduser())
    return _TensorBoard(Path(place).expanduser() / run.resolve().name if place else run / "tensorboard", run)


class _TensorBoard:
    """Writes event files, in a folder for each stage, since each stage counts its steps anew."""

    in_order = True

    def __init__(self, folder: Path, run: Path) -> None:
        self._folder, self._suffix = folder, f".phasetrace-{digest(str(run.resolve()))}"
        self._writers: dict[str, Any] = {}

    def __str__(self) -> str:
        return str(self._folder)

    def start(self) -> None:
        for file in self._folder.glob(f"*/events.out.tfevents.*{self._suffix}"):
            file.unlink()

    def write(self, points: Sequence[TrackerPoint]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        with explain_write_errors(self._folder):
            for (stage, step), step_points in groupby(points, key=lambda point: point[:2]):
                if stage not in self._writers:
                    name = re.sub(r"[^\w@=+.-]|^\.", "_", stage)[:80]
                    folder = self._folder / (name if name == stage else f"{name}-{digest(stage)[:4]}")
                    folder.mkdir(parents=True, exist_ok=True)
                    self._writers[stage] = EventFileWriter(str(folder), filename_suffix=self._suffix)
                values = [Summary.Value(tag=point.tag, simple_value=point.value) for point in step_points]
                self._writers[stage].add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
            for writer in self._writers.values():
                writer.flush()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


class _WeightsAndBiases:
    """Logs to a new W&B run at each start, since nothing can be taken out of one. They share a group."""

    in_order = False

    def __init__(self, run: Path, project: str | None) -> None:
        self._run, self._project = run, project
        self._wandb_run: Any = None

    def __str__(self) -> str:
        return "Weights & Biases"

    def start(self) -> None:
        import wandb

        name = self._run.resolve().name
        self._wandb_run = wandb.init(project=self._project, name=name, group=name, dir=self._run, reinit="create_new")
        self._stages: set[str] = set()

    def write(self, points: Sequence[TrackerPoint]) -> None:
        for (stage, step), step_points in groupby(points, key=lambda point: point[:2]):
            name = stage.replace("*", "_").replace("/", "_")
            if stage not in self._stages:
                self._stages.add(stage)
                self._wandb_run.define_metric(f"{name}/*", step_metric=f"step/{name}")
            self._wandb_run.log({f"step/{name}": step, **{f"{name}/{point.tag}": point.value for point in step_points}})

    def close(self) -> None:
        if self._wandb_run:
            self._wandb_run, closing = None, self._wandb_run
            closing.finish()
