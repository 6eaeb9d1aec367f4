"""The reference model of DPO and of the KL term: the policy as it was at step 0 of this training."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from phasetrace.errors import InputError
from phasetrace.training.checkpoint_files import read_tensors, write_tensors


def trainable_weights(model: Any) -> dict[str, nn.Parameter]:
    """Return the model's weights that are not frozen, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class ReferenceModel:
    """A copy of the trainable weights at step 0, stored at `path` and swapped into the model when it is needed.

    With LoRA it is only the adapter, so no second model is held.
    """

    def __init__(self, model: Any, path: Path) -> None:
        self._weights, self._path = trainable_weights(model), path
        # Under FSDP a whole copy in every process would undo the sharding.
        self.may_stay_in_memory = True
        self._is_kept = self._in_memory = False
        self._cache: dict[str, Tensor] = {}

    def keep(self, *, in_memory: bool = True) -> None:
        """Ask for the copy to be made. Without `in_memory` it is read from its file each time, which suits rare use."""
        self._is_kept, self._in_memory = True, in_memory

    def save(self) -> None:
        """Write the model's present weights as the reference, if the objective has asked for one."""
        if self._is_kept:
            write_tensors(self._path, {name: weight.data for name, weight in self._weights.items()})

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the reference's weights inside this context, and its own again afterwards."""
        if not self._is_kept:
            raise InputError("The objective uses the reference model. Call context.reference.keep() in its start.")
        reference, current = self._cache or self._read(), {name: weight.data for name, weight in self._weights.items()}
        self._cache = reference if self._in_memory and self.may_stay_in_memory else {}
        try:
            self._assign(reference)
            yield
        finally:
            self._assign(current)

    def _read(self) -> dict[str, Tensor]:
        stored = read_tensors(self._path)
        return {name: stored[name].to(weight.device, copy=True) for name, weight in self._weights.items()}

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.data = values[name]
