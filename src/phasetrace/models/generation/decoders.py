"""Next-token logits for a batch whose rows are copied after the prefill and dropped as they finish."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from transformers.cache_utils import Cache, DynamicLayer

from phasetrace.models.device_memory import sent_to

Rows = NDArray[Any]


class Decoder(Protocol):
    def prefill(self, prompts: Sequence[list[int]], room: int) -> Tensor:
        """The logits after each prompt. At most `room` tokens will follow."""

    def select(self, rows: Rows) -> None:
        """Go on with these rows, in this order. The first call may repeat rows; later ones only drop some."""

    def step(self, tokens: Tensor) -> Tensor: ...


class Recomputing:
    """No cache, which suits any model: each step reads the whole text again."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def prefill(self, prompts: Sequence[list[int]], room: int) -> Tensor:
        self._texts = [list(prompt) for prompt in prompts]
        return self._logits()

    def select(self, rows: Rows) -> None:
        self._texts = [self._texts[row] for row in rows.tolist()]

    def step(self, tokens: Tensor) -> Tensor:
        self._texts = [[*text, token] for text, token in zip(self._texts, tokens.tolist(), strict=True)]
        return self._logits()

    def _logits(self) -> Tensor:
        rows = (torch.tensor([text], device=self._model.device) for text in self._texts)
        return torch.stack([self._model(input_ids=ids, use_cache=False).logits[0, -1].clone() for ids in rows])


class Caching:
    """The model's own kind of cache. Prompts are padded on the left, and positions start at each one's first token."""

    def __init__(self, model: Any) -> None:
        self._model = model
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        accepted = inspect.signature(type(inner).forward).parameters
        self._cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._takes_positions = "position_ids" in accepted

    def prefill(self, prompts: Sequence[list[int]], room: int) -> Tensor:
        device, self._length = self._model.device, max(map(len, prompts))
        padding = sent_to(device, [self._length - len(prompt) for prompt in prompts])
        slots = torch.arange(self._length + room, device=device)
        self._positions = (slots - padding[:, None]).clamp(min=0)
        self._mask = (slots >= padding[:, None]).long() if min(map(len, prompts)) < self._length else None
        self._cache = self._new_cache(room)
        ids = [prompt[:1] * (self._length - len(prompt)) + prompt for prompt in prompts]
        return self._forward(sent_to(device, ids))

    def select(self, rows: Rows) -> None:
        there = sent_to(self._model.device, rows)
        self._positions = self._positions[there]
        self._mask = None if self._mask is None else self._mask[there]
        self._select_cache(rows)

    def step(self, tokens: Tensor) -> Tensor:
        self._length += 1
        return self._forward(tokens[:, None])

    def _new_cache(self, room: int) -> Any:
        return None

    def _select_cache(self, rows: Rows) -> None:
        self._cache.reorder_cache(sent_to(self._model.device, rows))

    def _forward(self, ids: Tensor) -> Tensor:
        return self._run(ids, self._positions[:, self._length - ids.shape[1] : self._length])

    def _run(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {self._cache_name: self._cache, **self._options}
        if self._takes_positions:
            inputs["position_ids"] = positions
        if self._mask is not None:
            inputs["attention_mask"] = self._mask[:, : self._length]
        output = self._model(input_ids=ids, use_cache=True, **inputs)
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits


class Preallocated(Caching):
    """Keys and values are written in place, where the usual cache copies all of them at every step."""

    def _new_cache(self, room: int) -> Any:
        depth = self._model.config.get_text_config().num_hidden_layers
        self._copied = False
        return Cache(layers=[_Layer(room) for _ in range(depth)])

    def _select_cache(self, rows: Rows) -> None:
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        every, holes, fillers = (sent_to(self._model.device, one) for one in (rows, moved, rows[moved]))
        for layer in self._cache.layers:
            if layer.is_initialized:
                layer.drop(len(rows), holes, fillers) if self._copied else layer.copy(every)
        self._copied = True


class Refilling:
    """Reads the texts again as they pass `switch` tokens, where the cached keys no longer fit the rotary table."""

    def __init__(self, decoder: Decoder, switch: int, device: torch.device) -> None:
        self._decoder, self._switch, self._device = decoder, switch, device

    def prefill(self, prompts: Sequence[list[int]], room: int) -> Tensor:
        self._length, self._room = max(map(len, prompts)), room
        # Rows that can pass the switch are all of one length.
        self._texts = [sent_to(self._device, prompts)] if self._length <= self._switch < self._length + room else []
        return self._decoder.prefill(prompts, room)

    def select(self, rows: Rows) -> None:
        self._texts = [torch.cat(self._texts, dim=1)[sent_to(self._device, rows)]] if self._texts else []
        self._decoder.select(rows)

    def step(self, tokens: Tensor) -> Tensor:
        self._length, self._room = self._length + 1, self._room - 1
        self._texts += [tokens[:, None]] * bool(self._texts)
        if not self._texts or self._length <= self._switch:
            return self._decoder.step(tokens)
        logits = self.prefill(torch.cat(self._texts, dim=1).tolist(), self._room)
        self._decoder.select(np.arange(len(tokens)))
        return logits


class _Layer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are the filled part of two larger stores."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room
        self._stores: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # So that a recording holds the update as one call, and not the places that it wrote to this time.
        if has_torch_function((keys,)):
            return handle_torch_function(self.update, (keys,), keys, values)
        if self._stores:
            used, (all_keys, all_values) = self.keys.shape[2], self._stores
            all_keys.narrow(2, used, 1).copy_(keys)
            all_values.narrow(2, used, 1).copy_(values)
            keys, values = all_keys.narrow(2, 0, used + 1), all_values.narrow(2, 0, used + 1)
        self.keys: Tensor = keys
        self.values: Tensor = values
        self.is_initialized = True
        return keys, values

    def undo(self) -> None:
        self.keys, self.values = self.keys[:, :, :-1], self.values[:, :, :-1]

    def copy(self, rows: Tensor) -> None:
        used = self.keys.shape[2]
        for filled in (self.keys, self.values):
            self._stores.append(filled.new_empty(len(rows), filled.shape[1], used + self._room, filled.shape[3]))
            self._stores[-1][:, :, :used] = filled[rows.to(filled.device)]
        self.keys, self.values = (store[:, :, :used] for store in self._stores)

    def drop(self, count: int, holes: Tensor, fillers: Tensor) -> None:
        for filled in (self.keys, self.values):
            filled[holes.to(filled.device)] = filled[fillers.to(filled.device)]
        self._stores = [store[:count] for store in self._stores]
        self.keys, self.values = self.keys[:count], self.values[:count]
