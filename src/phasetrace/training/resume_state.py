"""The file from which a training resumes exactly: its trainable weights, AdamW's moments, and its position."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from phasetrace.errors import InputError
from phasetrace.training.checkpoint_files import read_tensors, write_tensors
from phasetrace.training.optimizer import TrainingOptimizer

STATE_FILE = "resume/state.safetensors"
REFERENCE_FILE = "resume/reference.safetensors"


@dataclass(frozen=True)
class Position:
    """How far a training has come: its counts, and as `objective` the `state` of its last batch."""

    step: int = 0
    sequences: int = 0
    tokens: int = 0
    objective: dict[str, Any] = field(default_factory=dict)


def write_state(run: Path, optimizer: TrainingOptimizer, position: Position) -> None:
    """Write the state into the run's folder. Shards are gathered, so that any number of processes can resume it."""
    processes, tensors = optimizer.processes, dict[str, torch.Tensor]()
    processes.all_gather("the resume state", None)
    for name, weight in optimizer.weights.items():
        for part, shard in {"weight": weight.detach(), **optimizer.adamw.state.get(weight, {})}.items():
            tensor = optimizer.strategy.gather(shard)
            if processes.is_main:
                tensors[f"{part}/{name}"] = tensor.cpu()
    metadata = json.dumps({"position": asdict(position), "scaler": optimizer.scaler.state_dict()})
    tensors["json"] = torch.frombuffer(bytearray(metadata.encode()), dtype=torch.uint8)
    processes.on_main_process("writing the resume state", lambda: write_tensors(run / STATE_FILE, tensors))


def read_position(run: Path) -> Position:
    """Return the position at which the state in the run's folder was written."""
    return Position(**_metadata(read_tensors(run / STATE_FILE))["position"])


def restore(run: Path, optimizer: TrainingOptimizer) -> None:
    """Put the stored weights into the model, and the stored moments and loss scale into its optimizer."""
    stored, shard_like = read_tensors(run / STATE_FILE), optimizer.strategy.shard_like
    if {name.partition("/")[2] for name in stored if name.startswith("weight/")} != optimizer.weights.keys():
        raise InputError(f"{run} trained other weights than those that are trainable now. Name a new run.")
    for name, weight in optimizer.weights.items():
        weight.detach().copy_(shard_like(stored[f"weight/{name}"], weight))
        parts = [part for part in ("step", "exp_avg", "exp_avg_sq") if f"{part}/{name}" in stored]
        optimizer.adamw.state[weight] = {part: shard_like(stored[f"{part}/{name}"], weight) for part in parts}
    if optimizer.scaler.is_enabled():
        optimizer.scaler.load_state_dict(_metadata(stored)["scaler"])


def discard_first_attempt(run: Path) -> None:
    """Delete what a training that never took a step has left in the run's folder."""
    for folder in ("base", "checkpoints/step-0", "resume"):
        shutil.rmtree(run / folder, ignore_errors=True)


def _metadata(stored: dict[str, torch.Tensor]) -> Any:
    return json.loads(stored["json"].numpy().tobytes())
