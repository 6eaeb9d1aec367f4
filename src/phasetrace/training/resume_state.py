"""All that an exact resumption needs, in one file: trainable weights, the optimizer's moments, and the position."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from phasetrace.errors import InputError
from phasetrace.training.checkpoint_files import read_tensors, write_tensors
from phasetrace.training.objectives.base import State
from phasetrace.training.optimizer import Updater

STATE_FILE = "resume/state.safetensors"
REFERENCE_FILE = "resume/reference.safetensors"


@dataclass(frozen=True)
class Position:
    step: int = 0
    sequences: int = 0
    tokens: int = 0
    objective: State = field(default_factory=dict)


def write_state(run: Path, updater: Updater, position: Position) -> None:
    """Whole, so that any number of processes can go on from it."""
    processes, tensors = updater.parallel.team, dict[str, torch.Tensor]()
    processes.all_gather("the resume state", None)
    for name, weight in updater.weights.items():
        for part, value in {"weight": weight.detach(), **updater.optimizer.state.get(weight, {})}.items():
            whole = updater.parallel.gathered(value)
            tensors |= {f"{part}/{name}": whole.cpu()} if processes.is_main else {}
    about = json.dumps({"position": asdict(position), "scaler": updater.scaler.state_dict()})
    tensors["json"] = torch.frombuffer(bytearray(about.encode()), dtype=torch.uint8)
    processes.on_main_process("writing the resume state", lambda: write_tensors(run / STATE_FILE, tensors))


def read_position(run: Path) -> Position:
    return Position(**_about(read_tensors(run / STATE_FILE))["position"])


def restore(run: Path, updater: Updater) -> None:
    stored = read_tensors(run / STATE_FILE)
    if {name.partition("/")[2] for name in stored if name.startswith("weight/")} != updater.weights.keys():
        raise InputError(f"{run} trained other weights than those that are trainable now. Name a new run.")
    for name, weight in updater.weights.items():
        weight.detach().copy_(updater.parallel.part_of(stored[f"weight/{name}"], weight))
        parts = [part for part in ("step", "exp_avg", "exp_avg_sq") if f"{part}/{name}" in stored]
        updater.optimizer.state[weight] = {
            part: updater.parallel.part_of(stored[f"{part}/{name}"], weight) for part in parts
        }
    if updater.scaler.is_enabled():
        updater.scaler.load_state_dict(_about(stored)["scaler"])


def forget_start(run: Path) -> None:
    """Clear a training that never took a step."""
    for folder in ("base", "checkpoints/step-0", "resume"):
        shutil.rmtree(run / folder, ignore_errors=True)


def _about(stored: dict[str, torch.Tensor]) -> Any:
    return json.loads(stored["json"].numpy().tobytes())
