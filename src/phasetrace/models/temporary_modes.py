"""Context managers that change how a model runs, and put everything back afterwards."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint


@contextmanager
def eval_mode(model: Any) -> Iterator[None]:
    """Put a model in evaluation mode, so that dropout is off, and restore each module's own mode afterwards."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def plain_inference(model: Any) -> Iterator[None]:
    """Run a model with no gradients, no dropout and no autocast."""
    with torch.no_grad(), eval_mode(model), torch.autocast(model.device.type, enabled=False):
        yield


@contextmanager
def restored_afterwards(model: Any) -> Iterator[None]:
    """Undo what is done to a model's modules inside the block, except changes to the values of its weights.

    A forward pass may fill a rotary table or count an expert's tokens, and a training would then go on differently.
    """
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    # These hold a module's weights, buffers and hooks, and any cache of its own.
    inner = [(value, dict(value)) for _, saved in attributes for value in saved.values() if isinstance(value, dict)]
    # A mixture of experts may collect its auxiliary losses in a list.
    lists = [
        (value, list(value)) for _, saved in attributes for value in saved.values() if isinstance(value, list | deque)
    ]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if type(buffer) is torch.Tensor]
    try:
        yield
    finally:
        for current, saved in [*attributes, *inner]:
            if current.keys() != saved.keys() or any(current[key] is not saved[key] for key in saved):
                current.clear()
                current.update(saved)
        for collection, items in lists:
            collection.clear()
            collection.extend(items)
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)


@contextmanager
def without_compilation() -> Iterator[None]:
    """Run compiled modules as they are written. A compiled graph would skip the hooks that read hidden states."""
    # Nothing is compiled unless torch's compiler has been imported, which takes seconds.
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


@contextmanager
def patch_forwards(forwards: dict[Any, Any]) -> Iterator[None]:
    """Replace the `forward` of each module in the dictionary with the function that it maps to."""
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


def checkpoint_activations(blocks: Sequence[Any]) -> AbstractContextManager[None]:
    """Recompute these blocks' activations in the backward pass instead of keeping them.

    transformers' own activation checkpointing works in training mode only, which would turn dropout on.
    """
    return patch_forwards({block: partial(checkpoint, block.forward, use_reentrant=False) for block in blocks})


@contextmanager
def restored_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global random generators of Python, NumPy and torch afterwards."""
    states = random.getstate(), np.random.get_state()
    try:
        with fork_random_state(device):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def fork_random_state(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Restore torch's random generators, on the CPU and on `device`, afterwards. With a `seed`, seed them first."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index or 0].manual_seed(seed)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
        yield
