"""Where a training started: the run and step that it branched from."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint, Series
from phasetrace.runs.run import Run, every_series, is_run, read_entries, read_manifest, training_of
from phasetrace.runs.storage.atomic_files import read_json
from phasetrace.runs.storage.step_log import AXES

# Beside each checkpoint that `train` saves: its stage, how much it has seen, and of which tasks.
PROGRESS_FILE = "progress.json"


def owner_of(checkpoint: Checkpoint) -> Run | None:
    """The training that saved this checkpoint, if it still lies there."""
    folder = Path(checkpoint.source)
    if folder.is_absolute() and folder.parent.name == "checkpoints" and is_run(folder.parent.parent):
        with suppress(InputError):
            return run if training_of(run := Run.open(folder.parent.parent)) else None
    return None


def trainings_behind(checkpoints: Iterable[Checkpoint]) -> list[Run]:
    """The trainings that saved these checkpoints, and then those that they branched from, nearest first."""
    folders = {Path(checkpoint.source).parent: checkpoint for checkpoint in checkpoints}
    found = [run for checkpoint in folders.values() if (run := owner_of(checkpoint))]
    # The list grows as it is walked, so parents' parents are reached too.
    for run in found:
        if (parent := parent_of(run, found)) and parent not in found:
            found.append(parent)
    return found


def tasks_trained_on(run: Run, sequences: int) -> list[dict[str, Any]]:
    """For a checkpoint to carry, so that it keeps its test split when it is copied out of its run. Nearest first."""
    task = (training_of(run).get("objective") or {}).get("task")
    own = [{"stage": training_of(run)["stage"], "sequences": sequences, "task": task}] if task else []
    start = (read_manifest(run).get("parent") or {}).get("checkpoint")
    return own + (_tasks_carried_by(Path(start)) if start else [])


def tasks_carried(checkpoints: Iterable[Checkpoint]) -> list[dict[str, Any]]:
    """The same, from the checkpoints that no longer lie in their runs."""
    return [task for one in checkpoints if not owner_of(one) for task in _tasks_carried_by(Path(one.source))]


def _tasks_carried_by(folder: Path) -> list[dict[str, Any]]:
    with suppress(InputError, KeyError, TypeError):
        return [
            {key: one[key] for key in ("stage", "sequences", "task")}
            for one in read_json(folder / PROGRESS_FILE)["tasks"]
        ]
    return []


def series_in_training(run: Run) -> list[Series]:
    """What a training measured as it went, whatever has been traced into its run since."""
    commands = [command for command in read_manifest(run)["commands"] if "from_step" in command["options"]]
    by_id = {series.id: series for series in every_series(run)}
    return [by_id[series] for series in commands[-1]["series"]] if commands else []


def parent_record(checkpoint: Checkpoint, child: Path) -> dict[str, Any]:
    """`before` counts all training up to the branch, that of the parent's own parents included."""
    record: dict[str, Any] = {"checkpoint": checkpoint.address, "run": None}
    owner = owner_of(checkpoint)
    entry = (
        next((one for one in read_entries(owner) if one.checkpoint.step == checkpoint.step), None) if owner else None
    )
    if owner is None or entry is None:
        return record
    own = {"step": checkpoint.step or 0, "sequences": entry.sequences or 0, "tokens": entry.checkpoint.tokens or 0}
    return record | {
        "run": str(owner.path),
        "relative": os.path.relpath(owner.path, child.resolve()),
        "id": training_of(owner)["id"],
        "weights": entry.weights and entry.weights.fingerprint,
        "step": checkpoint.step,
        "before": {axis: own[axis] + before_start(owner)[axis] for axis in AXES},
    }


def before_start(run: Run) -> dict[str, int]:
    return dict((read_manifest(run).get("parent") or {}).get("before") or dict.fromkeys(AXES, 0))


def parent_of(run: Run, known: list[Run]) -> Run | None:
    """Among `known`, or beside the run as it was then, or where it was then; and only if it is still that training."""
    parent = read_manifest(run).get("parent") or {}
    if not parent.get("run"):
        return None
    for path in [*(one.path for one in known), (run.path / parent["relative"]).resolve(), Path(parent["run"])]:
        with suppress(InputError):
            found = Run.open(path)
            held = [
                one.weights.fingerprint
                for one in read_entries(found)
                if one.weights and one.checkpoint.step == parent["step"]
            ]
            if (
                training_of(found).get("id") == parent["id"]
                and parent["weights"] in held
                and found.path.resolve() != run.path.resolve()
            ):
                return next((one for one in known if one.path.resolve() == path.resolve()), found)
    return None
