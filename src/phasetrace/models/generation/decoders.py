"""Decoders give a batch's next-token logits: first for the prompts (the prefill), and then one token at a time.

They differ in their KV cache. Rows are copied after the prefill, so that a prompt is read once however many samples it
gets, and are dropped as they finish.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from phasetrace.models.device_memory import to_device


class Decoder(Protocol):
    """The state of one batch that is being decoded. All logits have the shape (rows, vocabulary)."""

    def prefill(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Tensor:
        """Read the prompts, and return the logits that follow each."""

    def select(self, rows: NDArray[Any]) -> None:
        """Go on with these rows, in this order. The first call may repeat rows; later ones only drop some."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return the logits that follow it."""


class NoCacheDecoder:
    """Reads each whole text again at every step. That is slow, but suits any model."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def prefill(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Tensor:
        self._texts = prompts
        rows = (torch.tensor([text], device=self._model.device) for text in prompts)
        return torch.stack([self._model(input_ids=ids, use_cache=False).logits[0, -1].clone() for ids in rows])

    def select(self, rows: NDArray[Any]) -> None:
        self._texts = [self._texts[row] for row in rows.tolist()]

    def step(self, tokens: Tensor) -> Tensor:
        return self.prefill([[*text, token] for text, token in zip(self._texts, tokens.tolist(), strict=True)], 0)


class ModelCacheDecoder:
    """Uses the model's own kind of cache. Prompts are padded on the left, and each one's positions start at 0."""

    def __init__(self, model: Any) -> None:
        self._model = model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        accepted = inspect.signature(type(base).forward).parameters
        self._cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._takes_positions = "position_ids" in accepted

    def prefill(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Tensor:
        device, self._length = self._model.device, max(map(len, prompts))
        padding = to_device(device, [self._length - len(prompt) for prompt in prompts])
        columns = torch.arange(self._length + max_new_tokens, device=device)
        self._positions = (columns - padding[:, None]).clamp(min=0)
        self._mask = (columns >= padding[:, None]).long() if min(map(len, prompts)) < self._length else None
        self._cache = self._new_cache(max_new_tokens)
        ids = [prompt[:1] * (self._length - len(prompt)) + prompt for prompt in prompts]
        return self._forward(to_device(device, ids), self._positions[:, : self._length])

    def select(self, rows: NDArray[Any]) -> None:
        indices = to_device(self._model.device, rows)
        self._positions = self._positions[indices]
        self._mask = None if self._mask is None else self._mask[indices]
        self._select_in_cache(rows)

    def step(self, tokens: Tensor) -> Tensor:
        self._length += 1
        return self._forward(tokens[:, None], self._positions[:, self._length - 1 : self._length])

    def _new_cache(self, max_new_tokens: int) -> Any:
        return None

    def _select_in_cache(self, rows: NDArray[Any]) -> None:
        self._cache.reorder_cache(to_device(self._model.device, rows))

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {self._cache_name: self._cache, **self._options}
        if self._takes_positions:
            inputs["position_ids"] = positions
        if self._mask is not None:
            inputs["attention_mask"] = self._mask[:, : self._length]
        output = self._model(input_ids=ids, use_cache=True, **inputs)
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits


class PreallocatedDecoder(ModelCacheDecoder):
    """Writes into a KV cache that is allocated once. transformers' usual cache is copied whole at every step."""

    def _new_cache(self, max_new_tokens: int) -> Any:
        depth = self._model.config.get_text_config().num_hidden_layers
        return Cache(layers=[_PreallocatedLayer(max_new_tokens) for _ in range(depth)])

    def _select_in_cache(self, rows: NDArray[Any]) -> None:
        changed = np.flatnonzero(rows != np.arange(len(rows)))
        indices = [to_device(self._model.device, values) for values in (rows, changed, rows[changed])]
        for layer in self._cache.layers:
            if layer.is_initialized:
                layer.select(*indices)


class LongRopeDecoder:
    """Wraps a decoder, and repeats the prefill as the texts pass `switch` tokens.

    A LongRoPE model changes its rotary table at that length, and the keys in the KV cache no longer fit it.
    """

    def __init__(self, decoder: Decoder, switch: int, device: torch.device) -> None:
        self._decoder, self._switch, self._device = decoder, switch, device

    def prefill(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Tensor:
        length = max(map(len, prompts))
        self._final_length = length + max_new_tokens
        # The texts are kept only if they can pass the switch, and such texts are all of one length.
        self._texts = to_device(self._device, prompts) if length <= self._switch < self._final_length else None
        return self._decoder.prefill(prompts, max_new_tokens)

    def select(self, rows: NDArray[Any]) -> None:
        self._texts = None if self._texts is None else self._texts[to_device(self._device, rows)]
        self._decoder.select(rows)

    def step(self, tokens: Tensor) -> Tensor:
        if self._texts is not None:
            self._texts = torch.cat([self._texts, tokens[:, None]], dim=1)
        if self._texts is None or self._texts.shape[1] <= self._switch:
            return self._decoder.step(tokens)
        logits = self.prefill(self._texts.tolist(), self._final_length - self._texts.shape[1])
        self._decoder.select(np.arange(len(tokens)))
        return logits


class HeadInputDecoder:
    """Wraps a decoder to return the output head's input instead of logits, so that each row can get its own edit."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self._head, self._decoder = model.get_output_embeddings(), decoder
        self.select = decoder.select

    def prefill(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Tensor:
        return self._head_input(lambda: self._decoder.prefill(prompts, max_new_tokens))

    def step(self, tokens: Tensor) -> Tensor:
        return self._head_input(lambda: self._decoder.step(tokens))

    def _head_input(self, forward: Callable[[], Tensor]) -> Tensor:
        states: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, args: states.append(args[0][:, -1])):
            forward()
        return torch.cat(states)


class _PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """One layer's KV cache. `keys` and `values`, of shape (rows, heads, tokens, width), are views of larger buffers."""

    def __init__(self, max_new_tokens: int) -> None:
        super().__init__()
        self._max_new_tokens = max_new_tokens
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._buffers:
            used, (all_keys, all_values) = self.keys.shape[2], self._buffers
            all_keys.narrow(2, used, 1).copy_(keys)
            all_values.narrow(2, used, 1).copy_(values)
            keys, values = all_keys.narrow(2, 0, used + 1), all_values.narrow(2, 0, used + 1)
        self.keys: Tensor = keys
        self.values: Tensor = values
        self.is_initialized = True
        return keys, values

    def select(self, rows: Tensor, changed: Tensor, sources: Tensor) -> None:
        """Keep these rows. The first call allocates the buffers, and later ones only copy `sources` to `changed`."""
        used, is_allocated = self.keys.shape[2], bool(self._buffers)
        for cached in (self.keys, self.values):
            if is_allocated:
                cached[changed.to(cached.device)] = cached[sources.to(cached.device)]
            else:
                shape = (len(rows), cached.shape[1], used + self._max_new_tokens, cached.shape[3])
                self._buffers.append(cached.new_empty(shape))
                self._buffers[-1][:, :, :used] = cached[rows.to(cached.device)]
        self._buffers = [buffer[: len(rows)] for buffer in self._buffers]
        self.keys, self.values = (buffer[:, :, :used] for buffer in self._buffers)
