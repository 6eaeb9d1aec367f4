"""Speed up decoding for tiny models, whose steps spend more time in Python than in arithmetic.

One step's calls to torch are recorded, and later steps repeat only those calls, much as a CUDA graph does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from phasetrace.models.generation.decoders import PreallocatedDecoder
from phasetrace.models.private_apis import attention_implementation, has_forward_hooks

# Those that `Scratch` builds, and Llama. No branch in their code depends on the data or on the length so far.
_MODEL_TYPES = ("gpt2", "gpt_neox", "llama", "mistral")
_MAX_PARAMETERS = 5_000_000
# Recording pays only if the rows stay as they are for a while.
_STEPS_BEFORE_RECORDING, _MIN_STEPS_LEFT = 2, 6


def can_replay(model: Any) -> bool:
    """Return whether a model is tiny, on a CPU, and known to make the same calls at every step."""
    return (
        type(model).__module__.startswith("transformers.")
        and model.config.model_type in _MODEL_TYPES
        and attention_implementation(model.config) == "sdpa"
        and not getattr(model.config, "sliding_window", None)
        and all(getattr(module, "rope_type", "default") == "default" for module in model.modules())
        and all(weight.is_cpu for weight in model.parameters())
        and sum(weight.numel() for weight in model.parameters()) <= _MAX_PARAMETERS
    )


class ReplayDecoder(PreallocatedDecoder):
    """Records a step and replays it. Each recording is checked against the model's own next step before it is used."""

    def prefill(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Tensor:
        self._may_record = False
        self._recording: _RecordedStep | None = None
        logits = super().prefill(prompts, max_new_tokens)
        # A hook may do things that a recording does not hold.
        self._may_record = self._mask is None and not has_forward_hooks(self._model)
        return logits

    def select(self, rows: NDArray[Any]) -> None:
        super().select(rows)
        self._recording, self._is_checked = None, False
        self._record_after = self._length + _STEPS_BEFORE_RECORDING

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        if self._recording is None:
            last_chance = self._positions.shape[1] - _MIN_STEPS_LEFT
            if not (self._may_record and self._record_after < self._length <= last_chance):
                return super()._forward(ids, positions)
            self._recording = _RecordedStep()
            return self._recording.record(super()._forward, ids, positions)
        replayed = self._recording.replay(ids, positions)
        if self._is_checked:
            return replayed
        for layer in self._cache.layers:
            layer.undo_step()
        logits = super()._forward(ids, positions)
        self._may_record = self._is_checked = torch.equal(replayed, logits)
        self._recording = self._recording if self._is_checked else None
        return logits


@dataclass(frozen=True, slots=True)
class _Slot:
    """Stands for a tensor that differs from step to step, by its index among the step's inputs and results."""

    index: int


class _RecordedStep(TorchFunctionMode):
    """The calls to torch that one step makes, which can be made again on other inputs."""

    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Call `forward` on the inputs, record what it does, and return its result."""
        # The tensors are held, or a later one could take an earlier one's id.
        self._tensors = list(inputs)
        self._slots = {id(tensor): _Slot(index) for index, tensor in enumerate(inputs)}
        self._calls: list[tuple[Callable[..., Any], list[Any], dict[str, Any], list[tuple[Any, Any]]]] = []
        with self:
            result = forward(*inputs)
        self._result = self._slots[id(result)]
        return result

    def replay(self, *inputs: Tensor) -> Tensor:
        """Make the recorded calls on these inputs, and return the result."""
        tensors = list(inputs)
        for func, args, kwargs, slots in self._calls:
            for key, slot in slots:
                value = tensors[slot.index] if type(slot) is _Slot else [tensors[item.index] for item in slot]
                (args if type(key) is int else kwargs)[key] = value
            result = func(*args, **kwargs)
            tensors += result if isinstance(result, tuple) else (result,)
        return tensors[self._result.index]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        outputs = result if isinstance(result, tuple) else (result,)
        if outputs and isinstance(outputs[0], Tensor):
            arguments = [*enumerate(args), *kwargs.items()]
            slots = [(key, slot) for key, value in arguments if (slot := self._slot_of(value))]
            self._calls.append((func, list(args), dict(kwargs), slots))
            for tensor in outputs:
                self._slots[id(tensor)] = _Slot(len(self._tensors))
                self._tensors.append(tensor)
        return result

    def _slot_of(self, value: Any) -> Any:
        """Return the slot, or list of slots, that an argument comes from, or None for a weight or a constant."""
        if isinstance(value, list | tuple):
            slots = [self._slots.get(id(item)) for item in value]
            return slots if slots and all(slots) else None
        return self._slots.get(id(value))
