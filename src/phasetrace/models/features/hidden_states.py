"""Read a model's hidden states with hooks, in a forward pass that stops at the deepest layer that is wanted."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phasetrace.data.training_rows import common_length
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.device_memory import to_device
from phasetrace.models.features.trimmed_block import TrimmedBlock
from phasetrace.models.private_apis import without_mask_syncs
from phasetrace.models.tokenization.truncation import length_under

POOLINGS = ("last", "mean", "tokens")
# The layer number of the output head's input, which comes after the final norm.
HEAD_INPUT = -1


@dataclass(frozen=True)
class FeatureSpec:
    """Which hidden states to read.

    Attributes:
        layer: 0 is the first block's input, i is the output of block i, and `HEAD_INPUT` is the output head's input.
        cut: Read each text as if it ended after this many tokens. None reads all of it.
    """

    layer: int = HEAD_INPUT
    cut: int | None = None


# The features of one text or one batch, for each way of reading them.
Features = dict[FeatureSpec, Tensor]


class StopForward(Exception):
    """Raised by a hook to end the forward pass, once all that is wanted has been read."""


def check_pooling(pooling: str) -> None:
    """Raise an `InputError` unless this is the name of a pooling."""
    if pooling not in POOLINGS:
        raise InputError(f"There is no pooling {pooling!r}. Choose one of: {', '.join(POOLINGS)}.")


def find_blocks(model: Any) -> nn.ModuleList | None:
    """Return the model's list of transformer blocks, or None if no list is as long as the config says.

    Of several such lists it takes the one nearest to the token embeddings, and then the largest. A vision tower may be
    as deep as the text model, and larger.
    """
    # A `PlainModel` has found its own.
    if hasattr(model, "plain_blocks"):
        return model.plain_blocks  # type: ignore[no-any-return]
    depth, modules = getattr(model.config.get_text_config(), "num_hidden_layers", None), dict(model.named_modules())
    embeddings = next((name for name, module in modules.items() if module is model.get_input_embeddings()), "")

    def priority(name: str) -> tuple[int, int]:
        size = sum(weight.numel() for weight in modules[name].parameters())
        return common_length(name.split("."), embeddings.split(".")), size

    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList) and len(module) == depth]
    return modules[max(lists, key=priority)] if lists else None


def hook_layer(
    model: Any, blocks: Any, layer: int, hook: Callable[[Tensor], Tensor | None]
) -> AbstractContextManager[Any]:
    """Call `hook` with a layer's hidden states, for the length of a `with` block. A tensor from it replaces them.

    Layers are numbered as in `FeatureSpec`. `blocks` comes from `find_blocks`, and is not needed for `HEAD_INPUT`.
    """

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (states := hook(args[0] if args else kwargs["hidden_states"])) is None:
            return None
        return ((states, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": states})

    def after(_: nn.Module, __: Any, output: Any) -> Any:
        if not isinstance(output, tuple | list):
            return hook(output)
        return None if (states := hook(output[0])) is None else (states, *output[1:])

    module: nn.Module = model.get_output_embeddings() if layer == HEAD_INPUT else blocks[max(0, layer - 1)]
    if layer in (HEAD_INPUT, 0):
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)


@dataclass
class _RunningBatch:
    """What the hooks need to know about the batch that is going through the model, and what they have read so far.

    Attributes:
        shape: The number of rows, and their padded length.
        lengths: For each cut, how many tokens of each row are read.
        last_indices: For each cut, the index of each row's last token, in the padded rows laid end to end.
        trimming: The mode in which the deepest block runs, if it is trimmed.
        in_deepest_block: Holds that mode while the block runs.
        features: What has been read.
        buffers: Where each spec's vectors go.
    """

    shape: tuple[int, int]
    lengths: dict[int | None, list[int]]
    last_indices: dict[int | None, Tensor]
    trimming: TrimmedBlock | None
    in_deepest_block: ExitStack = field(default_factory=ExitStack)
    features: Features = field(default_factory=dict)
    buffers: Features = field(default_factory=dict)

    def pool(self, states: Tensor, cut: int | None, pooling: str) -> Tensor:
        """Pool states of shape (rows, tokens, width) into vectors, in float32 at least, on the model's main device."""
        dtype, last_indices = torch.promote_types(states.dtype, torch.float32), self.last_indices[cut]
        if pooling == "last":
            return states.flatten(0, 1).index_select(0, last_indices.to(states.device)).to(last_indices.device, dtype)
        rows = [row[:length] for row, length in zip(states, self.lengths[cut], strict=True)]
        vectors = torch.stack([row.mean(dim=0, dtype=dtype) for row in rows]) if pooling == "mean" else torch.cat(rows)
        return vectors.to(last_indices.device, dtype)

    def keep(self, spec: FeatureSpec, vectors: Tensor, specs: Sequence[FeatureSpec]) -> None:
        """Keep one spec's vectors, in memory that is allocated at once for all the `specs` of that cut.

        A tensor for each layer would lodge among the freed activations and fragment the heap.
        """
        buffer = self.buffers.get(spec)
        if buffer is None or (buffer.shape, buffer.dtype) != (vectors.shape, vectors.dtype):
            unread = {spec, *(other for other in specs if other.cut == spec.cut and other not in self.features)}
            self.buffers |= zip(unread, vectors.new_empty(len(unread), *vectors.shape), strict=True)
        self.features[spec] = self.buffers[spec].copy_(vectors)


class HiddenStateReader:
    """Reads pooled hidden states from batches. Several threads may read at once, and other callers see no change."""

    def __init__(self, model: Any, blocks: nn.ModuleList | None, specs: Sequence[FeatureSpec], pooling: str) -> None:
        self._model, self._blocks, self._specs, self._pooling = model, blocks, specs, pooling
        self._layers = {spec.layer for spec in specs}
        self._deepest = HEAD_INPUT if HEAD_INPUT in self._layers else max(self._layers)
        self._trimmable = None
        if pooling == "last" and blocks is not None and self._deepest != 0:
            self._trimmable = blocks[-1 if self._deepest == HEAD_INPUT else self._deepest - 1]
        self._running: dict[int, _RunningBatch] = {}

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Keep the hooks that `read` needs on the model, for the length of a `with` block."""
        with ExitStack() as hooks:
            if self._trimmable is not None:
                hooks.enter_context(self._trimmable.register_forward_pre_hook(self._start_trimming))
                hooks.enter_context(self._trimmable.register_forward_hook(self._stop_trimming))
            for layer in self._layers:
                hooks.enter_context(hook_layer(self._model, self._blocks, layer, partial(self._pool_layer, layer)))
            yield

    def read(self, texts: Sequence[list[int]], *, trim: bool) -> Features:
        """Run one batch, and return for each spec the texts' vectors one under another, on the model's device.

        Padding goes on the right. A causal model's real tokens never see it, so they need no mask and start at 0.
        With `trim`, the deepest block computes only the positions that are read.
        """
        device, width = self._model.get_input_embeddings().weight.device, max(map(len, texts))
        ids = to_device(device, [text + text[-1:] * (width - len(text)) for text in texts])
        lengths = {cut: [length_under(text, cut) for text in texts] for cut in {spec.cut for spec in self._specs}}
        last_indices = {
            cut: to_device(device, [row * width + length - 1 for row, length in enumerate(lengths[cut])])
            for cut in lengths
        }
        shape, trimming = (len(texts), width), None
        if trim and self._trimmable is not None:
            block_device = next((part.device for part in self._trimmable.parameters() if not part.is_meta), device)
            positions = to_device(block_device, sorted(set(map(tuple, lengths.values())))).T - 1
            trimming = TrimmedBlock(self._trimmable, positions, width)
        batch = self._running[threading.get_ident()] = _RunningBatch(shape, lengths, last_indices, trimming)
        try:
            with torch.no_grad(), without_mask_syncs(device), batch.in_deepest_block, suppress(StopForward):
                self._model(input_ids=ids, use_cache=False)
        finally:
            del self._running[threading.get_ident()]
        if len(batch.features) < len(set(self._specs)):
            raise CheckpointError("Its forward pass skips its output head or a block, so its features cannot be read.")
        return batch.features

    def _start_trimming(self, *_: Any) -> None:
        if (batch := self._running.get(threading.get_ident())) and batch.trimming:
            batch.in_deepest_block.enter_context(batch.trimming)

    def _stop_trimming(self, *_: Any) -> None:
        if batch := self._running.get(threading.get_ident()):
            batch.in_deepest_block.close()

    def _pool_layer(self, layer: int, states: Tensor) -> None:
        if (batch := self._running.get(threading.get_ident())) is None:
            return
        if states.ndim != 3 or states.shape[:2] != batch.shape:
            raise CheckpointError(f"Its hidden states have the shape {tuple(states.shape)}, not one vector a token.")
        for spec in self._specs:
            if spec.layer == layer:
                batch.keep(spec, batch.pool(states, spec.cut, self._pooling), self._specs)
        if layer == self._deepest:
            raise StopForward
