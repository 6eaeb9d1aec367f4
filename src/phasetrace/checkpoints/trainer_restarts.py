"""Tell apart the checkpoints of several trainings that a transformers Trainer saved into the same folder."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phasetrace.console import join_and
from phasetrace.data.logs.trainer_state import TRAINER_STATE
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.storage.atomic_files import read_json


@dataclass(frozen=True)
class _TrainerLog:
    """What a checkpoint's trainer_state.json says about its training.

    `losses` are the logged losses by step, `settings` the training's length and batch size, and `saved_at` the file's
    modification time.
    """

    losses: dict[Any, str]
    settings: tuple[Any, ...]
    saved_at: float

    def leads_to(self, later: "_TrainerLog") -> bool:
        """Return whether `later` can be a later checkpoint of the same training.

        A training that resumes keeps its log. With no logged step in common, the settings must match or the later step
        must not be an older file.
        """
        if shared := self.losses.keys() & later.losses.keys():
            return all(self.losses[step] == later.losses[step] for step in shared)
        return self.settings == later.settings or self.saved_at <= later.saved_at


def separate_restarts(series: list[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints, with those of each earlier training moved to a stage such as `sft-earlier`."""
    logs = {checkpoint: log for checkpoint in series if (log := _read_log(checkpoint))}
    # Each training's checkpoints, from its last step to its first.
    trainings: list[list[Checkpoint]] = []
    for checkpoint in sorted(logs, key=lambda checkpoint: -(checkpoint.step or 0)):
        for training in trainings:
            if training[0].stage == checkpoint.stage and logs[checkpoint].leads_to(logs[training[-1]]):
                training.append(checkpoint)
                break
        else:
            trainings.append([checkpoint])
    trainings.sort(key=lambda training: -max(logs[checkpoint].saved_at for checkpoint in training))
    stages: dict[Checkpoint, str] = {}
    for index, training in enumerate(trainings):
        if newer := sum(other[0].stage == training[0].stage for other in trainings[:index]):
            stage = f"{training[0].stage}-earlier" + (f"-{newer}" if newer > 1 else "")
            stages |= dict.fromkeys(training, stage)
            folders = [Path(checkpoint.source) for checkpoint in reversed(training)]
            warn(
                f"{folders[-1].parent} holds two trainings, whose logs differ. The earlier training's "
                f"{join_and([folder.name for folder in folders])} get a stage of their own, {stage}."
            )
    return [replace(checkpoint, stage=stages.get(checkpoint, checkpoint.stage)) for checkpoint in series]


def _read_log(checkpoint: Checkpoint) -> _TrainerLog | None:
    with suppress(InputError, OSError, AttributeError, TypeError):
        state = read_json(path := Path(checkpoint.source) / TRAINER_STATE)
        # As text, so that a NaN equals itself.
        losses = {entry.get("step"): str(entry["loss"]) for entry in state.get("log_history") or () if "loss" in entry}
        return _TrainerLog(losses, (state.get("max_steps"), state.get("train_batch_size")), path.stat().st_mtime)
    return None
