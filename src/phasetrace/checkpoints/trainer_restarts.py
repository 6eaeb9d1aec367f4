"""Telling apart the checkpoints of trainings that a Trainer saved into one folder."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phasetrace.console import listed
from phasetrace.data.formats.score_tables import TRAINER_STATE
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.storage.atomic_files import read_json


@dataclass(frozen=True)
class _State:
    """`losses` are the logged ones by step, `plan` the length and batch size, and `saved` the file's time."""

    losses: dict[Any, str]
    plan: tuple[Any, ...]
    saved: float

    def leads_to(self, later: "_State") -> bool:
        """A training that resumes keeps its log. With none to compare, a later step must not be an older file."""
        if shared := self.losses.keys() & later.losses.keys():
            return all(self.losses[step] == later.losses[step] for step in shared)
        return self.plan == later.plan or self.saved <= later.saved


def apart_by_training(series: list[Checkpoint]) -> list[Checkpoint]:
    """The series, with a stage of its own for each training but the one that saved last."""
    states = {one: state for one in series if (state := _state_of(one))}
    trainings: list[list[Checkpoint]] = []
    for one in sorted(states, key=lambda one: -(one.step or 0)):
        alike = (own for own in trainings if own[0].stage == one.stage and states[one].leads_to(states[own[-1]]))
        if (own := next(alike, None)) is None:
            trainings.append(own := [])
        own.append(one)
    trainings.sort(key=lambda own: -max(states[one].saved for one in own))
    stages: dict[Checkpoint, str] = {}
    for at, own in enumerate(trainings):
        if newer := sum(other[0].stage == own[0].stage for other in trainings[:at]):
            stages |= dict.fromkeys(own, name := f"{own[0].stage}-earlier" + f"-{newer}" * (newer > 1))
            warn(
                f"{Path(own[0].source).parent} holds two trainings, whose logs differ. The earlier training's "
                f"{listed([Path(one.source).name for one in reversed(own)])} get a stage of their own, {name}."
            )
    return [replace(one, stage=stages.get(one, one.stage)) for one in series]


def _state_of(checkpoint: Checkpoint) -> _State | None:
    with suppress(InputError, OSError, AttributeError, TypeError):
        state = read_json(path := Path(checkpoint.source) / TRAINER_STATE)
        # As text, so that a NaN equals itself.
        losses = {entry.get("step"): str(entry["loss"]) for entry in state.get("log_history") or () if "loss" in entry}
        return _State(losses, (state.get("max_steps"), state.get("train_batch_size")), path.stat().st_mtime)
    return None
