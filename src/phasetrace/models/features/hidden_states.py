"""One forward pass that reads hidden states on its way, and stops at the deepest one."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from phasetrace.data.row_shapes import common_length
from phasetrace.errors import CheckpointError
from phasetrace.models.attention_masks import without_looking
from phasetrace.models.device_memory import sent_to
from phasetrace.models.features.skipped_positions import CausalStrips, Trimmed
from phasetrace.models.tokenization.truncation import end_of

POOLINGS = ("last", "mean", "tokens")
HEAD_INPUT = -1


@dataclass(frozen=True)
class FeatureSpec:
    """Layer 0 is the first block's input, layer i block i's output. `cut` reads each text as if it ended there."""

    layer: int = HEAD_INPUT
    cut: int | None = None


Batch = dict[FeatureSpec, Tensor]


class _Finished(Exception):
    """Unwinds the model's forward pass once the last state has been read."""


def find_blocks(model: Any) -> nn.ModuleList | None:
    """The list of transformer blocks: as long as the config says, nearest to the token embeddings, and the largest.

    A vision tower may be as deep as the text model, and larger.
    """
    depth, named = getattr(model.config.get_text_config(), "num_hidden_layers", None), dict(model.named_modules())
    home = next((name for name, module in named.items() if module is model.get_input_embeddings()), "").split(".")

    def rank(name: str) -> tuple[int, int]:
        return common_length(name.split("."), home), sum(weight.numel() for weight in named[name].parameters())

    lists = [name for name, module in named.items() if isinstance(module, nn.ModuleList) and len(module) == depth]
    return named[max(lists, key=rank)] if lists else None


@dataclass
class _Pass:
    """One batch on its way through the model."""

    shape: tuple[int, int]
    ends: dict[FeatureSpec, list[int]]
    last_places: dict[int | None, Tensor]
    trimmed: Trimmed | None
    in_deepest_block: ExitStack
    found: Batch = field(default_factory=dict)


class HiddenStateReader:
    """While entered, holds hooks on the model. Several threads may read at once, and other callers see no change."""

    def __init__(self, model: Any, blocks: nn.ModuleList | None, views: Sequence[FeatureSpec], pooling: str) -> None:
        self._model, self._blocks, self._views, self._pooling = model, blocks, views, pooling
        self._layers = {view.layer for view in views}
        self._deepest = HEAD_INPUT if HEAD_INPUT in self._layers else max(self._layers)
        self._trimmable = None
        if pooling == "last" and blocks is not None and self._deepest != 0:
            self._trimmable = blocks[-1 if self._deepest == HEAD_INPUT else self._deepest - 1]
        self._thread = threading.local()
        self._hooks = ExitStack()

    def __enter__(self) -> "HiddenStateReader":
        if self._trimmable is not None:
            self._hooks.enter_context(self._trimmable.register_forward_pre_hook(self._start_trimming))
            self._hooks.enter_context(self._trimmable.register_forward_hook(self._stop_trimming))
        for layer in self._layers:
            self._hooks.enter_context(self._hook(layer))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def read(self, texts: Sequence[list[int]], *, trim: bool) -> Batch:
        """For each view, the texts' vectors one under another, on the model's device.

        Padding goes on the right. A causal model's real tokens never see it, so they need no mask and start at 0.
        """
        device = self._model.get_input_embeddings().weight.device
        length = max(map(len, texts))
        ids = sent_to(device, [text + text[-1:] * (length - len(text)) for text in texts])
        by_cut = {cut: [end_of(text, cut) for text in texts] for cut in {view.cut for view in self._views}}
        ends = {view: by_cut[view.cut] for view in self._views}
        last_places = {
            cut: sent_to(device, [row * length + end - 1 for row, end in enumerate(own)]) for cut, own in by_cut.items()
        }
        trimmed = None
        if trim and self._trimmable is not None:
            there = next((one.device for one in self._trimmable.parameters() if not one.is_meta), device)
            positions = sent_to(there, sorted({tuple(end) for end in by_cut.values()})).T - 1
            trimmed = Trimmed(self._trimmable, positions, length)
        current = self._thread.current = _Pass((len(texts), length), ends, last_places, trimmed, ExitStack())
        strips = CausalStrips() if trim and device.type == "cpu" else without_looking(device)
        try:
            with torch.no_grad(), strips, current.in_deepest_block, suppress(_Finished):
                self._model(input_ids=ids, use_cache=False)
        finally:
            del self._thread.current
        if len(current.found) < len(ends):
            raise CheckpointError("Its forward pass skips its output head or a block, so its features cannot be read.")
        return current.found

    def _current(self) -> _Pass | None:
        return getattr(self._thread, "current", None)

    def _start_trimming(self, *_: Any) -> None:
        if (current := self._current()) and current.trimmed:
            current.in_deepest_block.enter_context(current.trimmed)

    def _stop_trimming(self, *_: Any) -> None:
        if current := self._current():
            current.in_deepest_block.close()

    def _hook(self, layer: int) -> Any:
        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._take(layer, args[0] if args else kwargs["hidden_states"])

        if layer == HEAD_INPUT:
            return self._model.get_output_embeddings().register_forward_pre_hook(before, with_kwargs=True)
        assert self._blocks is not None
        if layer == 0:
            return self._blocks[0].register_forward_pre_hook(before, with_kwargs=True)
        return self._blocks[layer - 1].register_forward_hook(lambda _, __, output: self._take(layer, output))

    def _take(self, layer: int, states: Any) -> None:
        if (current := self._current()) is None:
            return
        states = states[0] if isinstance(states, tuple | list) else states
        if states.ndim != 3 or states.shape[:2] != current.shape:
            raise CheckpointError(f"Its hidden states have the shape {tuple(states.shape)}, not one vector a token.")
        for view, ends in current.ends.items():
            if view.layer == layer:
                current.found[view] = _pooled(states, ends, current.last_places[view.cut], self._pooling)
        if layer == self._deepest:
            raise _Finished


def _pooled(states: Tensor, ends: list[int], last_places: Tensor, pooling: str) -> Tensor:
    """`last_places` count through the rows, and are on the main device. The result goes there too."""
    dtype = torch.promote_types(states.dtype, torch.float32)
    if pooling == "tokens":
        vectors = torch.cat([row[:end] for row, end in zip(states, ends, strict=True)])
    elif pooling == "mean":
        vectors = torch.stack([row[:end].mean(dim=0, dtype=dtype) for row, end in zip(states, ends, strict=True)])
    else:
        vectors = states.flatten(0, 1).index_select(0, last_places.to(states.device))
    return vectors.to(last_places.device, dtype)
