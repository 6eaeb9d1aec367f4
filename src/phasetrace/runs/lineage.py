"""Trace a checkpoint back to the training that saved it, and a training to the one that it branched from."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint, Series
from phasetrace.runs.run import Run, every_series
from phasetrace.runs.storage.atomic_files import read_json
from phasetrace.runs.storage.manifest import is_run, read_entries, read_manifest, training_of
from phasetrace.runs.storage.step_log import AXES

# `train` saves this file with each checkpoint. It holds the stage, the counters, and the tasks trained on.
PROGRESS_FILE = "progress.json"


def training_that_saved(checkpoint: Checkpoint) -> Run | None:
    """Return the run of the training that saved this checkpoint, or None if it is not inside such a run."""
    folder = Path(checkpoint.source)
    if folder.is_absolute() and folder.parent.name == "checkpoints" and is_run(folder.parent.parent):
        with suppress(InputError):
            return run if training_of(run := Run.open(folder.parent.parent)) else None
    return None


def ancestor_trainings(checkpoints: Iterable[Checkpoint]) -> list[Run]:
    """Return the trainings that saved these checkpoints, then those that they branched from, nearest first."""
    folders = {Path(checkpoint.source).parent: checkpoint for checkpoint in checkpoints}
    trainings = [run for checkpoint in folders.values() if (run := training_that_saved(checkpoint))]
    # The list grows as it is walked, so parents' parents are reached too.
    for run in trainings:
        if (parent := parent_of(run, trainings)) and parent not in trainings:
            trainings.append(parent)
    return trainings


def tasks_trained_on(run: Run, sequences: int) -> list[dict[str, Any]]:
    """Return the tasks that a training and its ancestors were trained on, nearest first.

    They are saved with each checkpoint, so that it keeps its test split when it is copied out of its run.
    """
    task = (training_of(run).get("objective") or {}).get("task")
    tasks = [{"stage": training_of(run)["stage"], "sequences": sequences, "task": task}] if task else []
    start = (read_manifest(run).get("parent") or {}).get("checkpoint")
    return tasks + (_read_progress_tasks(Path(start)) if start else [])


def tasks_saved_with(checkpoints: Iterable[Checkpoint]) -> list[dict[str, Any]]:
    """Return the tasks that were saved with those of the checkpoints that are no longer inside their runs."""
    folders = [Path(checkpoint.source) for checkpoint in checkpoints if not training_that_saved(checkpoint)]
    return [task for folder in folders for task in _read_progress_tasks(folder)]


def _read_progress_tasks(folder: Path) -> list[dict[str, Any]]:
    with suppress(InputError, KeyError, TypeError):
        tasks = read_json(folder / PROGRESS_FILE)["tasks"]
        return [{key: task[key] for key in ("stage", "sequences", "task")} for task in tasks]
    return []


def series_in_training(run: Run) -> list[Series]:
    """Return the series that a training measured as it went, whatever was traced into its run since."""
    commands = [command for command in read_manifest(run)["commands"] if "from_step" in command["options"]]
    by_id = {series.id: series for series in every_series(run)}
    return [by_id[series] for series in commands[-1]["series"]] if commands else []


def parent_record(checkpoint: Checkpoint, child: Path) -> dict[str, Any]:
    """Return the manifest's `parent` for a training in the folder `child` that starts from this checkpoint.

    Its `before` counts all training up to the branch, including that of the parent's own ancestors.
    """
    record: dict[str, Any] = {"checkpoint": checkpoint.address, "run": None}
    owner = training_that_saved(checkpoint)
    entries = read_entries(owner) if owner else []
    entry = next((entry for entry in entries if entry.checkpoint.step == checkpoint.step), None)
    if owner is None or entry is None:
        return record
    counts = {"step": checkpoint.step or 0, "sequences": entry.sequences or 0, "tokens": entry.checkpoint.tokens or 0}
    return record | {
        "run": str(owner.path),
        "relative": os.path.relpath(owner.path, child.resolve()),
        "id": training_of(owner)["id"],
        "weights": entry.weights and entry.weights.fingerprint,
        "step": checkpoint.step,
        "before": {axis: counts[axis] + counts_at_branch(owner)[axis] for axis in AXES},
    }


def counts_at_branch(run: Run) -> dict[str, int]:
    """Return the steps, sequences and tokens that a training's ancestors had seen when it branched off."""
    return dict((read_manifest(run).get("parent") or {}).get("before") or dict.fromkeys(AXES, 0))


def parent_of(run: Run, known: list[Run]) -> Run | None:
    """Return the run that a training branched from, or None if that is gone or now holds another training.

    It is looked for among the `known` runs, then at its old path relative to this run, then at its old absolute path.
    """
    parent = read_manifest(run).get("parent") or {}
    if not parent.get("run"):
        return None
    for path in [*(other.path for other in known), (run.path / parent["relative"]).resolve(), Path(parent["run"])]:
        with suppress(InputError):
            candidate = Run.open(path)
            at_branch = [entry for entry in read_entries(candidate) if entry.checkpoint.step == parent["step"]]
            has_weights = any(entry.weights and entry.weights.fingerprint == parent["weights"] for entry in at_branch)
            is_that_training = training_of(candidate).get("id") == parent["id"]
            if is_that_training and has_weights and candidate.path.resolve() != run.path.resolve():
                return next((other for other in known if other.path.resolve() == path.resolve()), candidate)
    return None
