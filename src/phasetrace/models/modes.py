"""Modes that a model is put in for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Dropout off, and each module's mode as it was afterwards."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def restoring_model_state(model: Any) -> Iterator[None]:
    """With no gradients, no dropout and no autocast."""
    with torch.no_grad(), evaluating(model), torch.autocast(model.device.type, enabled=False):
        yield


@contextmanager
def replaced_forwards(forwards: dict[Any, Any]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, forward in own.items():
            if forward is None:
                del module.forward
            else:
                module.forward = forward


@contextmanager
def recomputing(blocks: Sequence[Any]) -> Iterator[None]:
    """Activation checkpointing. transformers' own works in training mode only, which would turn dropout on."""
    with replaced_forwards({block: partial(checkpoint, block.forward, use_reentrant=False) for block in blocks}):
        yield


@contextmanager
def own_random_state(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """What is drawn inside leaves torch's generators as they were."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index or 0].manual_seed(seed)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
        yield
