"""Edit a model's hidden states during its forward pass: project them, rescale them, or add noise.

In the formulas, x is a hidden state of width d, and `mean` has shape (d,).
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phasetrace.models.features.hidden_states import find_blocks, hook_layer

# A function from hidden states of shape (..., d) to changed ones of the same shape.
Edit = Callable[[Tensor], Tensor]

# States that differ by 3% of their spread get unrelated noise, and those that differ by rounding get the same.
_NOISE_FREQUENCY = 100


def projection_edit(mean: NDArray[Any], directions: NDArray[Any], *, keep: bool) -> Edit:
    """Return an edit that keeps only the part of x - mean in the span of `directions`, or removes that part.

    `directions` has shape (d, k), with orthonormal columns.
    """

    def change(states: Tensor, origin: Tensor, columns: Tensor) -> Tensor:
        inside = (states - origin) @ columns @ columns.T
        return origin + inside if keep else states - inside

    return _make_edit(change, mean, directions)


def scaling_edit(mean: NDArray[Any], directions: NDArray[Any], into: NDArray[Any], factor: float) -> Edit:
    """Return the edit x + (factor - 1) (x - mean) U Vᵀ, where U is `directions` and V is `into`, both of shape (d, k).

    With V = U it scales the part of x - mean in their span. Another V makes a change of that size in other directions.
    """

    def change(states: Tensor, origin: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return states + (factor - 1) * ((states - origin) @ source) @ target.T

    return _make_edit(change, mean, directions, into)


def noise_edit(mean: NDArray[Any], spread: float, into: NDArray[Any], variance: float, seed: int) -> Edit:
    """Return an edit that adds noise of total variance `variance`, evenly over the columns of `into`, of shape (d, k).

    `spread` is the total variance of the states themselves. The noise is a high-frequency cosine of the state, and not
    a random draw, so that it does not depend on the batch.
    """
    generator, size = np.random.default_rng(seed), into.shape[1]
    waves = generator.normal(size=into.shape) * _NOISE_FREQUENCY / math.sqrt(spread)

    def change(states: Tensor, origin: Tensor, waves: Tensor, phases: Tensor, target: Tensor) -> Tensor:
        return states + math.sqrt(2 * variance / size) * torch.cos((states - origin) @ waves + phases) @ target.T

    return _make_edit(change, mean, waves, np.multiply(2 * math.pi, generator.random(size)), into)


def _make_edit(change: Callable[..., Tensor], *arrays: NDArray[Any]) -> Edit:
    """Return an edit that calls `change(states, *arrays)` in float32 at least, on the device of the states."""

    @cache
    def tensors(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [torch.tensor(array.copy(), dtype=dtype, device=device) for array in arrays]

    def edit(states: Tensor) -> Tensor:
        dtype = torch.promote_types(states.dtype, torch.float32)
        with torch.autocast(states.device.type, enabled=False):
            return change(states.to(dtype), *tensors(states.device, dtype)).to(states.dtype)

    return edit


def apply_edit(model: Any, layer: int, edit: Edit | None) -> AbstractContextManager[Any]:
    """Apply an edit to a layer's hidden states, at every position, for the length of a `with` block.

    Layers are numbered as in `FeatureSpec`. None changes nothing.
    """
    return nullcontext() if edit is None else hook_layer(model, find_blocks(model), layer, edit)
