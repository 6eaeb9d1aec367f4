"""The policy at the start of the stage, for DPO and the KL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from phasetrace.training.checkpoint_files import read_tensors, write_tensors


def trainable(model: Any) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class Reference:
    """The trainable weights alone, swapped into the model when needed: with LoRA, no second model is held."""

    def __init__(self, model: Any, path: Path) -> None:
        self._weights, self._path = trainable(model), path
        # Under FSDP a whole copy in every process would undo the sharding.
        self.may_stay = True
        self._wanted = self._resident = False
        self._held: dict[str, Tensor] = {}

    def want(self, *, every_step: bool) -> None:
        """A reference that is seldom needed is read from its file each time."""
        self._wanted, self._resident = True, every_step

    def save(self) -> None:
        if self._wanted:
            write_tensors(self._path, {name: weight.data for name, weight in self._weights.items()})

    @contextmanager
    def in_place(self) -> Iterator[None]:
        start = self._held
        if not start:
            stored = read_tensors(self._path)
            start = {name: stored[name].to(weight.device, copy=True) for name, weight in self._weights.items()}
            del stored
        self._held = start if self._resident and self.may_stay else {}
        current = {name: weight.data for name, weight in self._weights.items()}
        try:
            for name, weight in self._weights.items():
                weight.data = start[name]
            yield
        finally:
            for name, weight in self._weights.items():
                weight.data = current[name]
