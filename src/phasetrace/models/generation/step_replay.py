"""Decoding for tiny models, whose steps spend more time in Python than in arithmetic.

One step's calls to torch are recorded, and later steps repeat those calls alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from phasetrace.models.generation.decoders import Preallocated, Rows

# Those that `Scratch` builds, and their kin: no branch of theirs depends on the data or on the length so far.
_STRAIGHT = ("gpt2", "gpt_neox", "llama", "mistral")
_MOST_WEIGHTS = 5_000_000
# Recording pays only if the rows stay as they are for a while.
_CALM_STEPS, _FEWEST_STEPS_LEFT = 2, 6


def can_replay(model: Any) -> bool:
    config = model.config
    rotary = {str(getattr(module, "rope_type", "default")) for module in model.modules()}
    return (
        type(model).__module__.startswith("transformers.")
        and config.model_type in _STRAIGHT
        and config._attn_implementation == "sdpa"
        and not getattr(config, "sliding_window", None)
        and rotary == {"default"}
        and all(weight.is_cpu for weight in model.parameters())
        and sum(weight.numel() for weight in model.parameters()) <= _MOST_WEIGHTS
    )


class Replaying(Preallocated):
    """Each recording is checked against the model's own next step before it is used."""

    def prefill(self, prompts: Sequence[list[int]], room: int) -> Tensor:
        logits = super().prefill(prompts, room)
        # A hook may do things that a recording does not hold.
        hooked = any(module._forward_hooks or module._forward_pre_hooks for module in self._model.modules())
        self._usable = self._mask is None and not hooked
        return logits

    def select(self, rows: Rows) -> None:
        super().select(rows)
        self._recording: _Recording | None = None
        self._calm, self._checked = 0, False

    def step(self, tokens: Tensor) -> Tensor:
        self._calm += 1
        steps_left = self._positions.shape[1] - self._length
        if self._recording is None and not (
            self._usable and self._calm > _CALM_STEPS and steps_left > _FEWEST_STEPS_LEFT
        ):
            return super().step(tokens)
        self._length += 1
        inputs = tokens[:, None], self._positions[:, self._length - 1 : self._length]
        if self._recording is None:
            with (recording := _Recording(inputs)):
                logits = self._run(*inputs)
            self._recording = recording.until(logits)
            return logits
        replayed = self._recording.replay(inputs)
        if self._checked:
            return replayed
        for layer in self._cache.layers:
            layer.undo()
        logits = self._run(*inputs)
        self._usable = self._checked = torch.equal(replayed, logits)
        self._recording = self._recording if self._usable else None
        return logits


@dataclass(frozen=True, slots=True)
class _Slot:
    at: int


class _Recording(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        # The tensors are held, or a later one could take an earlier one's id.
        self._tensors = list(inputs)
        self._slots = {id(tensor): _Slot(at) for at, tensor in enumerate(inputs)}
        self._calls: list[tuple[Callable[..., Any], list[Any], dict[str, Any], list[tuple[Any, Any]]]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = result if isinstance(result, tuple) else (result,)
        if made and isinstance(made[0], Tensor):
            marked = [(place, self._marked(one)) for place, one in [*enumerate(args), *(kwargs or {}).items()]]
            self._calls.append((func, list(args), dict(kwargs or {}), [pair for pair in marked if pair[1] is not None]))
            for tensor in made:
                self._slots[id(tensor)] = _Slot(len(self._tensors))
                self._tensors.append(tensor)
        return result

    def until(self, result: Tensor) -> "_Recording":
        self._result = self._slots[id(result)].at
        return self

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        tensors = list(inputs)
        for func, args, kwargs, varying in self._calls:
            for place, slot in varying:
                value = tensors[slot.at] if type(slot) is _Slot else [tensors[one.at] for one in slot]
                (args if type(place) is int else kwargs)[place] = value
            result = func(*args, **kwargs)
            tensors += result if isinstance(result, tuple) else (result,)
        return tensors[self._result]

    def _marked(self, value: Any) -> Any:
        """The slot, or list of slots, that an argument comes from; None for a weight or a constant."""
        if isinstance(value, list | tuple):
            slots = [self._slots.get(id(one)) for one in value]
            return slots if slots and all(slots) else None
        return self._slots.get(id(value))
