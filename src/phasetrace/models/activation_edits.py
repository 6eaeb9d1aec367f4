"""Changing a model's hidden states on their way through it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phasetrace.models.features.hidden_states import HEAD_INPUT, find_blocks
from phasetrace.models.generation.decoders import Decoder

Edit = Callable[[Tensor], Tensor]

# States that differ by 3% of the spread get unrelated noise, and those that differ by rounding the same.
_FREQUENCY = 100


def projection(mean: NDArray[Any], directions: NDArray[Any], *, keep: bool) -> Edit:
    """About `mean`, keep only the span of these orthonormal columns, or remove it."""

    def change(states: Tensor, origin: Tensor, columns: Tensor) -> Tensor:
        inside = (states - origin) @ columns @ columns.T
        return origin + inside if keep else states - inside

    return _edit(change, mean, directions)


def rescaling(mean: NDArray[Any], directions: NDArray[Any], into: NDArray[Any], factor: float) -> Edit:
    """About `mean`, scale the part in the span of `directions`. Other columns for `into` turn the change aside."""

    def change(states: Tensor, origin: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return states + (factor - 1) * ((states - origin) @ source) @ target.T

    return _edit(change, mean, directions, into)


def noising(mean: NDArray[Any], spread: float, into: NDArray[Any], variance: float, seed: int) -> Edit:
    """Noise of this total variance, evenly over the columns of `into`, for states whose total variance is `spread`.

    It is a fast wave in the state itself, and no generator's draw, so that it does not depend on the batch.
    """
    generator, size = np.random.default_rng(seed), into.shape[1]
    waves = generator.normal(size=into.shape) * _FREQUENCY / math.sqrt(spread)

    def change(states: Tensor, origin: Tensor, waves: Tensor, phases: Tensor, target: Tensor) -> Tensor:
        return states + math.sqrt(2 * variance / size) * torch.cos((states - origin) @ waves + phases) @ target.T

    return _edit(change, mean, waves, np.multiply(2 * math.pi, generator.random(size)), into)


def _edit(change: Callable[..., Tensor], *arrays: NDArray[Any]) -> Edit:
    """In float32 at least, with the arrays as tensors on the states' device."""

    @cache
    def held(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [torch.tensor(one.copy(), dtype=dtype, device=device) for one in arrays]

    def edit(states: Tensor) -> Tensor:
        dtype = torch.promote_types(states.dtype, torch.float32)
        with torch.autocast(states.device.type, enabled=False):
            return change(states.to(dtype), *held(states.device, dtype)).to(states.dtype)

    return edit


@contextmanager
def edited(model: Any, layer: int, edit: Edit | None) -> Iterator[None]:
    """At every position. Layers are numbered as in `View`."""
    if edit is None:
        yield
        return

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": edit(kwargs["hidden_states"])}

    def after(_: Any, __: Any, output: Any) -> Any:
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple | list) else edit(output)

    blocks: Any = find_blocks(model)
    if layer in (HEAD_INPUT, 0):
        hook = (blocks[0] if layer == 0 else model.get_output_embeddings()).register_forward_pre_hook(
            before, with_kwargs=True
        )
    else:
        hook = blocks[layer - 1].register_forward_hook(after)
    with hook:
        yield


class HeadInputs:
    """A decoder that gives the head's input in place of logits, so that rows with different edits share each pass."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self._head, self._decoder = model.get_output_embeddings(), decoder
        self.select = decoder.select

    def prefill(self, prompts: Sequence[list[int]], room: int) -> Tensor:
        return self._caught(lambda: self._decoder.prefill(prompts, room))

    def step(self, tokens: Tensor) -> Tensor:
        return self._caught(lambda: self._decoder.step(tokens))

    def _caught(self, run: Callable[[], Tensor]) -> Tensor:
        found: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, args: found.append(args[0][:, -1])):
            run()
        return torch.cat(found)
